"""Read a file's bytes through one open handle, and notice if the file changes meanwhile.

No file is mapped into memory. A mapped file that is saved again changes the values that were
already checked, or kills the process.
"""

import ctypes
import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from modelkit._checkpoint.memory import Deferred
from modelkit._checkpoint.report import CheckpointError

# Small enough to be in the processor's cache still when its checksum is taken.
_CHUNK = 2**18
_MAX_THREADS = 8


class FormatError(Exception):
    """A file cannot be read. The message says why, and follows "Cannot read <path>: "."""


class FileChangedError(CheckpointError):
    """A file was saved again during the load."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class Region(NamedTuple):
    """Some consecutive bytes of a file."""

    start: int
    size: int
    crc: int = 0
    """The checksum that they were saved with, or 0 if they have none."""


class Handle:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("rb")
        self._opened = os.fstat(self.file.fileno())
        self.size = self._opened.st_size
        self._position = threading.Lock()

    def check_unchanged(self) -> None:
        """Raise if the file was written to since it was opened."""
        now = os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns):
            raise self._changed()

    def check_not_replaced(self) -> None:
        """Raise if another file now has its path. The handle would still read the old one."""
        if self.path.exists() and not os.path.samestat(self.path.stat(), self._opened):
            raise self._changed()

    def read_all(self, regions: Sequence[Region]) -> list[UntypedStorage]:
        if sum(region.size for region in regions) > self.size:
            raise EOFError("its parts are larger than the file")
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            return list(pool.map(self.read, regions))

    def read(self, region: Region) -> UntypedStorage:
        storage = self.allocate(region.size)
        self.read_into(storage, region)
        return storage

    def allocate(self, size: int) -> UntypedStorage:
        if not 0 <= size <= self.size:
            raise EOFError("a tensor is larger than the file")
        # A slice cannot be resized. Otherwise torch would grow it, with uninitialised memory, for
        # a tensor that claims more bytes than the file has for it.
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        storage: UntypedStorage = memory.untyped_storage()[:]
        return storage

    def read_into(self, storage: UntypedStorage, region: Region) -> None:
        memory = memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        done = crc = 0
        while done < region.size:
            count = self._read_at(region.start + done, memory[done : done + _CHUNK])
            if not count:
                raise EOFError("the file ends too soon")
            crc = zlib.crc32(memory[done : done + count], crc) if region.crc else 0
            done += count
        if crc != region.crc:
            raise FormatError(
                "it is damaged: some of its bytes do not have the checksum that they were saved "
                "with. Copy or download the file again."
            )

    def deferred(self, start: int, blank: Tensor) -> Deferred:
        """The tensor whose first element lies at byte `start`, laid out as the meta tensor is."""
        steps = zip(blank.shape, blank.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in steps) if blank.numel() else 0

        def read() -> Tensor:
            try:
                return view_of(self.read(Region(start, elements * blank.itemsize)), blank)
            finally:
                self.check_unchanged()

        return Deferred(blank, read)

    def _read_at(self, position: int, memory: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [memory], position)
        # On Windows the threads share the file's position, and have to take turns.
        with self._position:
            self.file.seek(position)
            return self.file.readinto(memory)

    def _changed(self) -> FileChangedError:
        return FileChangedError(
            f"{self.path} changed while it was being read. The model is as it was. Load again "
            "when the save has finished.",
            self.path,
        )


def view_of(storage: UntypedStorage, blank: Tensor) -> Tensor:
    """A tensor in `storage`, with the dtype, shape and strides of `blank`."""
    empty = torch.empty(0, dtype=blank.dtype, device="cpu")
    return empty.set_(storage, 0, blank.shape, blank.stride())
