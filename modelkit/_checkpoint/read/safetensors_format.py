"""Read a safetensors file: eight bytes with the length of a JSON header, that header, the data.

The safetensors package can only map a file by its path, or copy it from one string of bytes.
"""

import json
from typing import Any

import torch
from torch import Tensor

from modelkit._checkpoint.read.handle import FormatError, Handle, Region, view_of

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def begins(start: bytes) -> bool:
    """Whether a file with these first bytes has this format. The header may begin with spaces."""
    is_length = any(start[:4]) and start[4:8] == bytes(4)
    return is_length and start[8:].lstrip(b" \t\r\n")[:1] in (b"{", b"")


def read(handle: Handle, *, defer: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors, and the notes that the header has beside them."""
    length = int.from_bytes(handle.file.read(8), "little")
    header = json.loads(handle.file.read(min(length, handle.size)))
    notes = dict(header.pop("__metadata__", None) or {})
    blanks, regions, end = {}, [], 0
    for key, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        blanks[key] = blank = _blank(key, tensor["dtype"], tensor["shape"])
        if tensor["data_offsets"] != [end, end + blank.nbytes]:
            raise ValueError(f"the header's offsets for {key} do not fit its shape")
        regions.append(Region(8 + length + end, blank.nbytes))
        end += blank.nbytes
    if 8 + length + end != handle.size:
        raise EOFError(f"the header describes {8 + length + end} bytes of {handle.size}")
    if defer:
        values = map(handle.deferred, (region.start for region in regions), blanks.values())
        return dict(zip(blanks, values, strict=True)), notes
    tensors = map(view_of, handle.read_all(regions), blanks.values())
    return dict(zip(blanks, tensors, strict=True)), notes


def _blank(key: str, name: str, shape: list[int]) -> Tensor:
    dtype = getattr(torch, _DTYPES.get(name, ""), None)
    if dtype is None:
        raise FormatError(f"{key} has the dtype {name}, which torch {torch.__version__} lacks.")
    if name == "F4":
        # The header counts values, and torch counts bytes that hold two each.
        shape = [*shape[:-1], shape[-1] // 2]
    return torch.empty(shape, dtype=dtype, device="meta")
