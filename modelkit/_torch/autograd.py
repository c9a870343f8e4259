"""Private parts of autograd, of autocast and of the dispatch to subclasses and modes."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from modelkit._torch.graphs import called_not_traced

Guard = Callable[[], AbstractContextManager[object]]


def _guard(name: str) -> Guard:
    """Look up a context manager in `torch._C`. If it is missing, fail on use and not on import."""
    guard: Guard = getattr(torch._C, name, None) or (lambda: getattr(torch._C, name)())
    return guard


no_autocast = _guard("_DisableAutocast")
"""Turns autocast off on every device. The compiler cannot trace it."""
no_torch_function = _guard("DisableTorchFunction")
"""Turns off the `__torch_function__` of tensor subclasses and of modes."""
no_subclass_torch_function = _guard("DisableTorchFunctionSubclass")
"""Turns off the `__torch_function__` of tensor subclasses. Modes still see each op."""

HAS_AUTOCAST_GUARD = hasattr(torch._C, "_DisableAutocast")
HAS_FUSED_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")
"""Without it, RMSNorm is a chain of float32 ops that each keep a tensor."""


_RECOMPUTE_NEEDS = {
    path: operator.attrgetter(path.removeprefix("torch."))
    for path in (
        "torch._lazy_clone",
        "torch._C._is_cow_tensor",
        "torch._C._has_storage",
        "torch._C._DisableAutocast",
        "torch._C._DisableTorchDispatch",
        "torch._C.DisableTorchFunction",
        "torch._C.DisableTorchFunctionSubclass",
        "torch._C._autograd._saved_tensors_hooks_is_enabled",
        "torch.Tensor._version",
    )
}


def missing_for_recompute() -> str | None:
    """The first of the private names that recompute needs and that this torch lacks."""
    for path, look_up in _RECOMPUTE_NEEDS.items():
        try:
            look_up(torch)
        except AttributeError:
            return path
    return None


@called_not_traced
def has_autocast_rule(op: str, device_type: str) -> bool:
    """Whether autocast casts the arguments of `torch.ops.aten.<op>` on such a device."""
    # A backend that is not part of torch chooses its own name.
    is_own = device_type in ("cuda", "cpu", "xpu", "mps", "xla", "hpu", "mtia", "maia", "ipu")
    key = f"Autocast{device_type.upper() if is_own else 'PrivateUse1'}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


def current_function_mode() -> object:
    """The innermost `TorchFunctionMode` that is on, or None."""
    return torch.overrides._get_current_function_mode()  # type: ignore[no-untyped-call]


def is_forward_mode() -> bool:
    """Whether `torch.func.jvp` or `forward_ad` is on, for which fused kernels have no formula."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward mode or any transform of `torch.func` is on."""
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def can_add_saved_tensor_hooks() -> bool:
    """False where such hooks are forbidden, or where they would hide others that are set."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(True) is None
    # torch 2.7 tells only by refusing to disable hooks while some are set.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def saved_by(node: Any, name: str) -> Any:
    """What a node keeps for backward, by its name in torch's `derivatives.yaml`."""
    return getattr(node, f"_saved_{name}")


def version_of(tensor: Tensor) -> int:
    """How many ops have changed `tensor` or a view of it in place."""
    return tensor._version


_traced_versions: list[int] = []


def version_while_compiling(tensor: Tensor) -> int:
    """Return a tensor's version counter, also in code that torch.compile is tracing.

    Dynamo cannot branch on a tensor's version, so this reads that of its fake tensor at compile
    time.
    """
    if not torch.compiler.is_dynamo_compiling():
        return tensor._version
    from torch._dynamo.comptime import comptime

    comptime(_note_version)
    return _pop_version()


def _note_version(context: Any) -> None:
    stand_in = context.get_local("tensor").as_fake()
    # torch 2.7 traces with inference tensors, which count no changes. Assume that there was one.
    _traced_versions.append(1 if stand_in.is_inference() else stand_in._version)


@called_not_traced
def _pop_version() -> int:
    return _traced_versions.pop()


def has_storage(tensor: Tensor) -> bool:
    """False for a sparse tensor, and for one that a transform of `torch.func` has wrapped."""
    return torch._C._has_storage(tensor)


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Mark a tensor's storage as copy-on-write, so that a later write can be detected.

    torch removes the mark when any code asks for a writable pointer to the data. Nothing is copied
    then, because the lazy clone that set the mark has already been freed.

    Return False if the storage could not be marked. That happens for memory that its allocator
    frees by another pointer than the data's: torch raises or, in later versions, makes a real copy.
    """
    try:
        with torch._C._DisableTorchDispatch():
            torch._lazy_clone(tensor)
        return is_copy_on_write(tensor)
    except (RuntimeError, AttributeError, TypeError):
        return False


def is_copy_on_write(tensor: Tensor) -> bool:
    marked: bool = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return marked


class TemporarySubclass:
    """A base for a class that a tensor has for a while, and must shed before compiled code runs.

    The first run of a compiled graph fails on any subclass of Tensor. By then, gradients and the
    `__torch_function__` of subclasses are off. The only call that reaches the tensor before its
    type is checked is `isinstance(tensor, Parameter)`, which reads `_is_param`. So that property
    restores the tensor's own class.
    """

    __slots__ = ()

    def shed(self) -> None:
        """Give the tensor its own class back."""
        raise NotImplementedError

    @property
    def _is_param(self) -> bool:
        # While the graph is being built the class has to stay, or its guards would never match.
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            self.shed()
        return False


def adaptive_avg_pool_backward(grad: Tensor, input_shape: torch.Size) -> Tensor:
    """The input's gradient for adaptive average pooling of a batch, in 1 to 3 dimensions."""
    like_input = grad.new_empty(input_shape)
    if grad.dim() == 3:
        grad, like_input = grad.unsqueeze(2), like_input.unsqueeze(2)
    backward = getattr(torch.ops.aten, f"_adaptive_avg_pool{grad.dim() - 2}d_backward")
    spread: Tensor = backward(grad, like_input).reshape(input_shape)
    return spread
