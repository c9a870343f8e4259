"""Refuse to narrow a value that is too large for float16."""

import torch
from torch import Tensor

from modelkit._torch.autograd import is_transformed
from modelkit._torch.fakes import is_fake
from modelkit._torch.mixing import assert_on_device

_ROUNDS_TO_INFINITY = 65520.0
_WRITTEN = (
    "A result of a float32 module is too large for float16, and has reached a recurrent layer or "
    "a write into a float16 tensor. Add the module whose forward does that to cast's float32=."
)


def check_fits(value: Tensor, message: str = _WRITTEN) -> None:
    """Raise if a finite number in `value` would be infinite in float16. A graph keeps the check."""
    # Under vmap, the check has no way to run.
    if not is_transformed():
        assert_on_device(~_has_overflow(value), message)


def would_overflow(value: Tensor) -> bool:
    """Return whether a finite number in `value` would be infinite in float16.

    This waits for the device. It returns False for meta and fake tensors, which have no values.
    """
    return not (value.is_meta or is_fake(value)) and bool(_has_overflow(value))


def _has_overflow(value: Tensor) -> Tensor:
    size = value.detach().abs()
    return ((size >= _ROUNDS_TO_INFINITY) & (size < torch.inf)).any()
