"""Read the ambient autocast, and step out of it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from modelkit._torch.autograd import HAS_AUTOCAST_GUARD, no_autocast

T = TypeVar("T")

HALF = (torch.float16, torch.bfloat16)
# Asking torch about any other device type, such as meta, raises.
_DEVICE_TYPES = ("cuda", "cpu", "xpu", "mps", "xla", "hpu", "mtia", "privateuseone")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The half dtype that autocast would cast `tensor` to, or None if it would leave it alone."""
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype not in (*HALF, torch.float32):
        return None
    if not torch.is_autocast_enabled(kind):
        return None
    dtype = torch.get_autocast_dtype(kind)
    return dtype if dtype in HALF else None


def autocast_devices() -> list[str]:
    """The device types for which autocast is on."""
    return [kind for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)]


def without_autocast(function: Callable[[], T]) -> T:
    """Call `function` with autocast off on every device."""
    kinds = autocast_devices()
    if not kinds:
        return function()
    with torch.autocast(kinds[0], enabled=False):
        return without_autocast(function)


def autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that turns autocast off, for a few ops on `tensor`.

    It uses torch's private guard, which costs a tenth as much as `torch.autocast`. The compiler
    cannot trace that guard, so compiled code gets `torch.autocast`.
    """
    if torch.compiler.is_compiling() or not HAS_AUTOCAST_GUARD:
        return torch.autocast(tensor.device.type, enabled=False)
    return no_autocast()
