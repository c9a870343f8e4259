"""The private parts of torch that tell whether a kernel of our own may stand in for its ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

no_torch_dispatch: Callable[[], AbstractContextManager[object]] = torch._C._DisableTorchDispatch
"""Hides ops from dispatch modes."""


def is_dispatch_watched() -> bool:
    """Whether a dispatch mode is on, as one is while `make_fx` traces or tensors are faked."""
    return torch._C._len_torch_dispatch_stack() > 0 or is_in_torch_dispatch_mode()


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a tracer has left one of the tensor's sizes open."""
    return bool(tensor._has_symbolic_sizes_strides)


def memory_holds_values(tensor: Tensor) -> bool:
    """False if a flag says to negate them, or that they are all zero and have no memory."""
    return not (tensor.is_neg() or tensor._is_zerotensor())


def is_called_directly(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but call its `forward`: no hook runs, no compiler."""
    return type(module).__call__ is nn.Module.__call__ and not (
        module._compiled_call_impl
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )
