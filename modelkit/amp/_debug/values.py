"""Find the memory behind a tensor of any kind, and read which non-finite values it holds."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from modelkit._torch.operators import is_virtual_zero, stored_values
from modelkit.amp._ops import is_ordinary

Kinds = frozenset[str]
"""Some of "NaN", "inf" and "-inf". A NaN hides the other two."""
FINITE: Kinds = frozenset()
NAN: Kinds = frozenset({"NaN"})
MINUS_INF: Kinds = frozenset({"-inf"})
_PLAIN = {torch.float32, torch.float16, torch.bfloat16}
_META = torch.device("meta")


def dense_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors themselves or, for sparse, nested and wrapper tensors, those of their values."""
    found = []
    for tensor in tensors:
        if is_ordinary(tensor):
            found += [] if nn.parameter.is_lazy(tensor) else [tensor]
        else:
            found += dense_parts(stored_values(tensor))
    return found


@functools.cache
def _can_be_nonfinite(dtype: torch.dtype) -> bool:
    """The four-bit floats have no code for NaN or infinity."""
    return dtype.is_complex or (dtype.is_floating_point and "float4" not in str(dtype))


def has_data(tensor: Tensor) -> bool:
    """Whether it is a dense tensor with memory behind it."""
    return is_ordinary(tensor) and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    # FSDP shrinks a storage to nothing and keeps its tensors.
    storage = tensor.untyped_storage()
    return storage.nbytes() > 0 and storage.device != _META and not is_virtual_zero(tensor)


def is_checkable(tensor: Tensor) -> bool:
    """Whether a dense tensor has values that could be non-finite."""
    return _can_be_nonfinite(tensor.dtype) and tensor.numel() > 0 and _has_memory(tensor)


def checkable_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [part for part in dense_parts(tensors) if is_checkable(part)]


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def kinds_in(tensor: Tensor) -> Kinds:
    values = tensor if tensor.dtype in _PLAIN else _real(tensor)
    # One pass and one number settle nearly every tensor. A sum that overflows proves nothing.
    total = values.sum().item()
    if math.isfinite(total):
        return FINITE
    if total == -math.inf:
        return kinds_among(values.amin().item())
    return kinds_among(*(end.item() for end in torch.aminmax(values)))


def kinds_among(*numbers: float) -> Kinds:
    if any(map(math.isnan, numbers)):
        return NAN
    return frozenset(str(number) for number in numbers if math.isinf(number))


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value among the finite ones."""
    return float(_real(tensor).nan_to_num(0, 0, 0).abs().max())
