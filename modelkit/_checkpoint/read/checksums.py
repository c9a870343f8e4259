"""Check the CRCs in the zip archive that `torch.save` writes. torch's own reader does not."""

import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

_CHUNK = 2**18
_MAX_THREADS = 8


def damaged_record(path: Path, addresses: Collection[int] | None) -> str | None:
    """The name of a record whose bytes have changed since they were saved, if there is one.

    `addresses` are those of the storages to check, in a mapping of the file. None means all.
    """
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if is_compressed(archive):
            return archive.testzip()
        records = {_start_of_data(file, record): record for record in archive.infolist()}
    storages = {start for start, record in records.items() if "/data/" in record.filename}
    unused = storages - _starts_of(addresses, storages)
    # With torch.serialization.set_crc32_options(False), every CRC is saved as zero.
    starts = [start for start, record in records.items() if record.CRC and start not in unused]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        crcs = pool.map(lambda start: _crc(path, start, records[start].file_size), starts)
        for start, crc in zip(starts, crcs, strict=True):
            if crc != records[start].CRC:
                return records[start].filename
    return None


def is_compressed(archive: zipfile.ZipFile) -> bool:
    """torch compresses nothing, but reads an archive that someone has packed again."""
    return any(record.compress_type != zipfile.ZIP_STORED for record in archive.infolist())


def _start_of_data(file: BinaryIO, record: zipfile.ZipInfo) -> int:
    # A record's header has 30 bytes. The last four are the lengths of two fields that follow it.
    file.seek(record.header_offset + 26)
    return record.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _starts_of(addresses: Collection[int] | None, starts: set[int]) -> set[int]:
    """Where in the file the storages at `addresses` begin. All `starts`, if that is not known."""
    if not addresses:
        return starts if addresses is None else set()
    # torch does not say where its mapping begins. That is on a page boundary, and so that each
    # address is the start of a record. If several places fit, the records of each are checked.
    lowest = min(addresses)
    bases = [lowest - start for start in starts if (lowest - start) % mmap.PAGESIZE == 0]
    bases = [base for base in bases if all(address - base in starts for address in addresses)]
    return {address - base for base in bases for address in addresses} or starts


def _crc(path: Path, start: int, size: int) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        for done in range(0, size, _CHUNK):
            crc = zlib.crc32(file.read(min(_CHUNK, size - done)), crc)
    return crc
