"""Refuse to narrow a value that is too large for float16."""

import torch
from torch import Tensor

from modelkit._torch.autograd import is_transformed
from modelkit._torch.fakes import is_fake
from modelkit._torch.mixing import assert_on_device

_ROUNDS_TO_INFINITY = 65520.0
_WRITTEN = (
    "A result of a float32 module is too large for float16, and has reached a recurrent layer or "
    "a write into a buffer or a float16 tensor. Add the module whose forward does that to cast's "
    "float32=."
)
OUTLIVES_THE_CALL = (
    "A sum in place is too large for its float16 target, which the caller or a module still holds. "
    "Write it out of place, as x = x + y."
)


def check_fits(value: Tensor, message: str = _WRITTEN) -> None:
    """Raise if a finite number in `value` would be infinite in float16. A graph keeps the check."""
    has_overflow = _has_overflow(value)
    if is_transformed():
        # vmap has no rule for an assertion, so make one over the answers of all its samples.
        has_overflow = torch.func.debug_unwrap(has_overflow).any()
    assert_on_device(~has_overflow, message)


def would_overflow(value: Tensor) -> bool:
    """Return whether a finite number in `value` would be infinite in float16.

    This waits for the device. It returns False for meta and fake tensors, which have no values.
    """
    return not (value.is_meta or is_fake(value)) and bool(_has_overflow(value))


def _has_overflow(value: Tensor) -> Tensor:
    size = value.detach().abs()
    return ((size >= _ROUNDS_TO_INFINITY) & (size < torch.inf)).any()
