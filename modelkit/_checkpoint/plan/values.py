"""Whether one stored value can take the place of another."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.memory import Deferred, described, is_dense, is_dtensor, pieces
from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._modules.classes import is_a

# Attention masks are filled with this, or with less, to mean minus infinity.
_MASK_FILL = -1e9
_ALWAYS_FIT = {(torch.float16, torch.float32), (torch.bfloat16, torch.float32)}


def shape_of(value: Any) -> Hashable:
    """A tensor's shape, those in the tuple that a quantised layer stores, or else None."""
    value = described(value)
    if isinstance(value, Tensor) and not is_lazy(value):
        return tuple(value.shape)
    return tuple(shape_of(item) for item in value) if isinstance(value, tuple) else None


def why_wrong_shape(new: Any, old: Any) -> str | None:
    """Why `new` is the wrong kind or shape to be loaded in place of `old`. Reads no values."""
    if isinstance(old, Tensor) and not isinstance(new, Deferred):
        if not isinstance(new, Tensor):
            return f"is a {type(new).__name__} in the source, not a tensor"
        if is_lazy(new) or new.is_meta:
            return None if is_lazy(new) and is_lazy(old) else "has no data in the source"
        if is_one_ranks_shard(new):
            return "is one rank's shard in the source: gather it with full_tensor()"
        if is_a(new, "torchao") and type(new) is not type(old):
            return f"is a quantised {type(new).__name__} in the source, but not in the model"
    # Old versions of torch stored a scalar with one dimension.
    shapes = shape_of(new), shape_of(old)
    if shapes[1] is not None and shapes[0] != shapes[1] and shapes != ((1,), ()):
        return f"has shape {shapes[0]} in the source and {shapes[1]} in the model"
    return None


def is_one_ranks_shard(value: object) -> bool:
    # A file's DTensor is left out unless the process has imported torch.distributed.tensor.
    return is_dtensor(value) or (stands_for(value) or "").endswith(".DTensor")


def may_change_values(new: Any, old: Any) -> bool:
    """Whether the model's dtype cannot hold all values of the source's, so they have to be read."""
    pairs = _pairs(described(new), old)
    return any(a.dtype != b.dtype and (a.dtype, b.dtype) not in _ALWAYS_FIT for a, b in pairs)


def why_values_change(key: str, new: Any, old: Any, *, is_buffer: bool) -> str | None:
    """Why `old`'s dtype cannot hold `new`'s values. Rounding a float is no reason."""
    for value, target in _pairs(new, old):
        try:
            is_lost = value.dtype != target.dtype and _is_lost(key, value, target, is_buffer)
        except (RuntimeError, TypeError):
            # torch cannot convert packed dtypes, such as float4.
            is_lost = True
        if is_lost:
            return f"is {value.dtype} in the source, with values that {target.dtype} would misread"
    return None


def _pairs(new: Any, old: Any) -> list[tuple[Tensor, Tensor]]:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or is_lazy(new):
        return []
    if pieces(new) and not is_dense(new) and type(new) is type(old):
        return list(zip(pieces(new), pieces(old), strict=False))
    return [(new, old)]


def _is_lost(key: str, new: Tensor, old: Tensor, is_buffer: bool) -> bool:
    dtype = old.dtype
    if new.is_quantized or (new.is_complex() and not dtype.is_complex):
        return True
    new = new.detach()
    if new.layout != torch.strided:
        new = new.coalesce().values() if new.is_sparse else new.values()
    if new.numel() == 0:
        return False
    if new.is_complex():
        new = torch.view_as_real(new.resolve_conj())
    dtype = dtype.to_real()
    # An int8 or uint8 parameter is quantised, and would be wrong as a float without its scale.
    if dtype.is_floating_point and new.dtype in (torch.int8, torch.uint8) and not is_buffer:
        return True
    if not (dtype.is_floating_point and new.is_floating_point()):
        # Casting back finds truncated values. Comparing in float64 finds those that wrapped around
        # and would wrap back, such as uint8's 200 in int8.
        cast = new.to(dtype)
        return not (torch.equal(cast.to(new.dtype), new) and cast.double().equal(new.double()))
    limit = torch.finfo(dtype).max
    if torch.finfo(new.dtype).max <= limit:
        return False
    new = new.float() if new.dtype.itemsize == 1 else new
    if all(abs(bound.item()) <= limit for bound in new.aminmax()):
        return False
    # float8 may saturate, or have no infinity.
    held = new.to(dtype).to(new.dtype)
    too_large = held.isinf() if dtype.itemsize > 1 else new.abs() > limit
    lost = too_large & (held != new)
    return bool(lost.any()) and not (is_buffer and _is_mask(key, new, old, lost, held))


def _is_mask(key: str, new: Tensor, old: Tensor, lost: Tensor, held: Tensor) -> bool:
    """Whether the `lost` values of a buffer are a mask's way to write minus infinity."""
    name = key.rpartition(".")[2]
    if name.startswith("running_") or not held[lost].isneginf().all():
        return False
    low, high = new[lost].aminmax()
    if "mask" in name.lower() or low == high <= _MASK_FILL:
        return True
    # The overflow is harmless where the model's own tensor is already minus infinity.
    is_known = is_dense(old) and not old.is_meta and old.shape == lost.shape
    return is_known and bool((old[lost.to(old.device)] <= torch.finfo(old.dtype).min).all())
