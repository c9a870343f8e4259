"""Read what `torch.save` writes: a pickle, and the bytes of the storages that it refers to.

Since torch 1.6 they are the records of a zip archive, with checksums that `torch.load` ignores.
Before, they followed each other in the file.
"""

import ctypes
import io
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.serialization import MAGIC_NUMBER

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.memory import is_dense
from modelkit._checkpoint.read.handle import FormatError, Handle, Region
from modelkit._checkpoint.read.stand_ins import unpickle_leaving_out
from modelkit._torch.unpickling import validate_sparse_tensors

SAVE_WEIGHTS_ALONE = "Save the weights alone, with torch.save(modelkit.state_dict(model), path)."
_ZIP = b"PK\x03\x04"
# The address of a storage in memory -> where its bytes begin in the file.
_Starts = dict[int, int]


def begins(start: bytes) -> bool:
    """Whether `torch.save` wrote the file with these first bytes."""
    if start.startswith(_ZIP):
        return b"/data.pkl" in start
    spellings = MAGIC_NUMBER.to_bytes(10, "little"), str(MAGIC_NUMBER).encode()
    return any(magic in start[:64] for magic in spellings)


def read(handle: Handle, start: bytes, *, defer: bool) -> Any:
    """Read a file that `torch.save` wrote. `start` has its first bytes.

    With `defer`, the whole file is still read and checked. Its ordinary tensors are then freed, and
    replaced by `Deferred` values that read them again when needed.
    """
    # zipfile.is_zipfile would search the end of the file, where the old format has a tensor.
    if start.startswith(_ZIP):
        content, starts = _read_archive(handle)
    elif begins(start):
        content, starts = _read_old_format(handle)
    else:
        raise ValueError("its first bytes are of neither format")
    validate_sparse_tensors()
    if defer:
        _defer_tensors(content, handle, starts)
    return content


def _read_archive(handle: Handle) -> tuple[Any, _Starts]:
    with zipfile.ZipFile(handle.file) as archive:
        # All records lie in one folder, whose name may be any.
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        if "constants.pkl" in records:
            raise FormatError(
                "it is a TorchScript archive. Pass torch.jit.load(path).state_dict() instead."
            )
        regions = {
            name: _region(handle, record)
            for name, record in records.items()
            if record.compress_type == zipfile.ZIP_STORED
        }
        data = dict(zip(regions, handle.read_all([*regions.values()]), strict=True))
        # torch compresses nothing, but reads an archive that someone has packed again.
        for name in records.keys() - regions.keys():
            raw = archive.read(records[name])
            data[name] = UntypedStorage.from_buffer(raw, "native", dtype=torch.uint8)[:]
    if "byteorder" in data and _as_bytes(data["byteorder"]) != sys.byteorder.encode():
        raise FormatError(
            "it was saved on a machine with another byte order. Pass torch.load(path) instead."
        )

    def storage_for(key: str, size: int) -> UntypedStorage:
        if (storage := data[f"data/{key}"]).nbytes() != size:
            raise ValueError(f"the record data/{key} has the wrong size")
        return storage

    content = _unpickle(io.BytesIO(_as_bytes(data["data.pkl"])), storage_for)
    return content, {data[name].data_ptr(): region.start for name, region in regions.items()}


def _region(handle: Handle, record: zipfile.ZipInfo) -> Region:
    # A record's header has 30 bytes. The last four are the lengths of two fields that follow it.
    handle.file.seek(record.header_offset + 26)
    lengths = [int.from_bytes(handle.file.read(2), "little") for _ in range(2)]
    return Region(record.header_offset + 30 + sum(lengths), record.file_size, record.CRC)


def _as_bytes(storage: UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _read_old_format(handle: Handle) -> tuple[Any, _Starts]:
    storages: dict[str, UntypedStorage] = {}

    def storage_for(key: str, size: int) -> UntypedStorage:
        if key not in storages:
            storages[key] = handle.allocate(size)
        return storages[key]

    # The first three pickles have a magic number, the format's version and the machine's sizes.
    *_, content, keys = (_unpickle(handle.file, storage_for) for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise ValueError("the list of its storages is not whole")
    starts, position = {}, handle.file.tell()
    for storage in map(storages.__getitem__, keys):
        # Eight bytes with the number of elements come before each storage.
        starts[storage.data_ptr()] = position = position + 8
        handle.read_into(storage, Region(position, storage.nbytes()))
        position += storage.nbytes()
    return content, starts


def _unpickle(stream: IO[bytes], storage_for: Callable[[str, int], UntypedStorage]) -> Any:
    # Reading past the protocol's number also spares the user torch's warning about protocol 3.
    opcode, protocol = stream.read(2)
    if opcode != pickle.PROTO[0] or protocol > 3:
        written = protocol if opcode == pickle.PROTO[0] else "0 or 1"
        raise FormatError(
            f"it was saved with pickle_protocol={written}, which torch's safe reader does not "
            "support. Save it again without that argument."
        )
    try:
        return unpickle_leaving_out(stream, storage_for)
    except pickle.UnpicklingError as error:
        raise FormatError(_why_refused(str(error))) from None


def _why_refused(message: str) -> str:
    """Turn an error message of torch's safe unpickler into an explanation for the user.

    The file is refused whatever torch's message says. tests/torch_internals fails if the wording
    that is matched here changes.
    """
    if blocked := re.search(r"GLOBAL (\S+) whose module", message):
        return (
            f"it names {blocked[1]}, which could run code, and torch's safe reader takes no file "
            f"that does. {SAVE_WEIGHTS_ALONE}"
        )
    if "persistent_load of storage" in message:
        return (
            "it holds a pickled module in the format from before torch 1.6, which torch's safe "
            f"reader cannot skip. {SAVE_WEIGHTS_ALONE}"
        )
    return f"torch's safe reader stopped: {message}. {SAVE_WEIGHTS_ALONE}"


def _defer_tensors(content: Any, handle: Handle, starts: _Starts) -> None:
    """Replace each ordinary tensor in nested dicts by one that is read again when it is needed."""
    stack, seen = [content], {id(content)}
    while stack:
        mapping = stack.pop()
        for key, value in mapping.items() if isinstance(mapping, dict) else ():
            if is_extra_state(key) or id(value) in seen:
                continue
            if isinstance(value, dict):
                seen.add(id(value))
                stack.append(value)
            elif _is_ordinary(value) and (start := starts.get(value.untyped_storage().data_ptr())):
                blank = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device="meta"
                )
                offset = int(value.storage_offset()) * value.itemsize
                mapping[key] = handle.deferred(start + offset, blank)


def _is_ordinary(value: Any) -> bool:
    """Whether a tensor's bytes, dtype, shape and strides are all that there is to it."""
    is_plain = type(value) in (Tensor, nn.Parameter) and is_dense(value) and not value.is_meta
    return is_plain and not (value.is_conj() or value.is_neg())
