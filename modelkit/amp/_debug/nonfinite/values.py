"""The range of a tensor's values, and whether an infinity in it was meant."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from modelkit.amp._ops import is_ordinary

_LOWEST = [torch.finfo(dtype).min for dtype in (torch.float16, torch.bfloat16, torch.float32)]


class Range(NamedTuple):
    """Both ends are NaN if any value is."""

    low: float
    high: float

    @property
    def kinds(self) -> set[str]:
        """Which of "NaN", "inf" and "-inf" it is known to hold."""
        if math.isnan(self.high):
            return {"NaN"}
        return {str(end) for end in self if math.isinf(end)}

    @property
    def is_masked(self) -> bool:
        """Whether its lowest value is one that people write for minus infinity, such as -1e9."""
        if not -math.inf < self.low < -9e3:
            return False
        marks = [*_LOWEST, -(10.0 ** round(math.log10(-self.low)))]
        return any(math.isclose(self.low, mark, rel_tol=4e-3) for mark in marks)


Ranges = list[tuple[Tensor, Range]]


def is_checkable(tensor: Tensor) -> bool:
    is_floating = tensor.is_floating_point() or tensor.is_complex()
    if not (is_floating and is_ordinary(tensor) and tensor.numel()):
        return False
    # FSDP shrinks a storage to nothing and keeps its tensors.
    storage = tensor.untyped_storage()
    return storage.device.type != "meta" and storage.nbytes() > 0


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def range_of(tensor: Tensor) -> Range:
    low, high = torch.aminmax(_real(tensor))
    return Range(low.item(), high.item())


def magnitude(tensor: Tensor) -> float:
    """The largest finite one."""
    return float(_real(tensor).nan_to_num(0, 0, 0).abs().max())
