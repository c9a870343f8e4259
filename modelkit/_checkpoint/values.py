"""Whether one stored value can take the place of another."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modelkit._modules.classes import is_a


def shape_of(value: Any) -> Hashable:
    """A tensor's shape, those in the tuple that a quantised layer stores, or else None."""
    if isinstance(value, Tensor) and not is_lazy(value):
        return tuple(value.shape)
    return tuple(shape_of(item) for item in value) if isinstance(value, tuple) else None


def misfit(new: Any, old: Any, *, is_buffer: bool) -> str | None:
    """Why `new` cannot be loaded in place of `old` without loss, if it cannot."""
    if isinstance(old, Tensor):
        if not isinstance(new, Tensor):
            return f"is a {type(new).__name__} in the source, not a tensor"
        if is_lazy(new) or new.is_meta:
            return None if is_lazy(new) and is_lazy(old) else "has no data in the source"
        if is_a(new, "torch", "DTensor"):
            return "is one rank's shard in the source: gather it with full_tensor()"
    # Old versions of torch stored a scalar with one dimension.
    shapes = shape_of(new), shape_of(old)
    if shapes[1] is not None and shapes[0] != shapes[1] and shapes != ((1,), ()):
        return f"has shape {shapes[0]} in the source and {shapes[1]} in the model"
    if isinstance(old, Tensor) and not is_lazy(new) and _cast_loses(new, old.dtype, is_buffer):
        return f"is {new.dtype} in the source, with values that {old.dtype} would misread"
    return None


def _cast_loses(new: Tensor, dtype: torch.dtype, is_buffer: bool) -> bool:
    """Rounding is expected. Truncation, overflow and dropping a scale or a part are not."""
    if new.dtype == dtype or new.numel() == 0 or new.layout != torch.strided:
        return False
    if new.is_quantized or (new.is_complex() and not dtype.is_complex):
        return True
    if not (dtype.is_floating_point or dtype.is_complex):
        return not torch.equal(new.to(dtype).to(new.dtype), new)
    # A buffer may be a mask: made of bytes, or of values that are meant to be out of range.
    if is_buffer:
        return False
    if not new.is_floating_point():
        return new.dtype in (torch.int8, torch.uint8)
    limit = torch.finfo(dtype).max
    if torch.finfo(new.dtype).max <= limit:
        return False
    values = new.detach() if new.dtype.itemsize > 1 else new.float()
    return values.nan_to_num(0, 0, 0).abs().max().item() > limit


def memory_of(value: Any) -> Hashable:
    """What tensors that overlap have in common; None for a value whose memory cannot be told."""
    if not isinstance(value, Tensor) or is_lazy(value) or hasattr(value, "__tensor_flatten__"):
        return None
    if value.layout != torch.strided or value.is_meta or value.numel() == 0:
        return None
    return value.device, value.untyped_storage().data_ptr()


def place_of(value: Any) -> Hashable:
    """What the names of one tied weight have in common."""
    memory = memory_of(value)
    return memory and (memory, value.storage_offset(), value.shape, value.stride(), value.dtype)
