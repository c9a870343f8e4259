"""Inspect a weight's values to tell whether half precision would round or overflow them.

These checks run when `cast` is called or planned, and never during a forward pass.
"""

import math

import torch
from torch import Tensor, nn

from modelkit._modules.quantised import can_compute
from modelkit.amp._autocast import HALF


def is_plain_float(tensor: Tensor) -> bool:
    # torchao's weights only pose as floats.
    is_float = tensor.is_floating_point() and can_compute(tensor.dtype)
    return is_float and not hasattr(tensor, "__tensor_flatten__")


def _values(tensor: Tensor) -> Tensor | None:
    """The numbers that it stores, or None if it has none yet."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def fits_exactly(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is known that no value would change in `dtype`."""
    if tensor.dtype == dtype:
        return True
    values = _values(tensor)
    return values is not None and bool(((values.to(dtype) == values) | values.isnan()).all())


def overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a finite value in `tensor` would be infinite in `dtype`."""
    values = None if tensor.dtype == dtype else _values(tensor)
    if values is None or peak(values) <= torch.finfo(dtype).max:
        return False
    return bool((values.to(dtype).isinf() & ~values.isinf()).any())


def peak(tensor: Tensor) -> float:
    """The largest magnitude in a tensor. If it has no values yet, that is 1, as in a new norm."""
    if not is_plain_float(tensor):
        return math.inf
    values = _values(tensor)
    if values is None or values.numel() == 0:
        return 1.0
    return max(abs(bound.item()) for bound in values.aminmax())


def was_rounded(table: Tensor) -> bool:
    """Whether it is in half precision, or has been and was widened again."""
    values = _values(table)
    if values is None:
        return table.dtype in HALF
    # Whole numbers and simple fractions have no digits to lose.
    mantissas = torch.frexp(values.float())[0] * 2**5
    is_simple = ((mantissas == mantissas.round()) | (values == values.round())).all()
    return not is_simple and any(fits_exactly(values, half) for half in HALF)
