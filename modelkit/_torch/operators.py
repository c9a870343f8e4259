"""The private parts of torch's dispatcher: what an op declares, and how to observe it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_STATISTICS = ("running_mean", "running_var")
# Kernels that call ops which autocast casts -> the op through which a user reaches them.
_CALLERS_OF_AUTOCAST_OPS = {
    "aten::_trilinear": "aten::bilinear",
    "aten::_native_multi_head_attention": "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
}

no_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]] = (
    torch._C._DisableTorchDispatch
)
"""Hides ops from every dispatch mode, and from the `__torch_dispatch__` of subclasses."""


class Schema(NamedTuple):
    """What an op declares. A higher-order op, such as `cond`, declares only its name."""

    name: str
    namespace: str = "higher_order"
    is_view: bool = False
    is_random: bool = False
    is_composite: bool = False
    """Whether torch defines it by other ops. A mode sees it only where autograd is out of play."""
    calls_ops: bool = False
    """Whether its kernel calls other ops that rely on autocast or on lazy conjugation."""
    autocast_name: str | None = None
    """The op name under which to look for an autocast rule.

    If there is no such rule, autocast casts the ops that this op's kernel calls. The name is None
    if autocast never reaches those inner ops.
    """
    written: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it says it writes."""
    statistics: tuple[tuple[int, str], ...] = ()
    """Those of the running statistics, which batch norm's kernels write without saying so."""


def _is_overload(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


@functools.cache
def schema_of(op: Any) -> Schema:
    if not _is_overload(op):
        return Schema(op.__name__)
    name, arguments = op.overloadpacket.__name__, list(enumerate(op._schema.arguments))
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    statistics = [(i, a.name) for i, a in arguments if a.name in _STATISTICS]
    is_composite = _has_kernel(op.name(), _COMPOSITE.name)
    is_open = is_composite or op.namespace not in ("aten", "prim", "profiler")
    autocast_name = op.name() if is_open else _CALLERS_OF_AUTOCAST_OPS.get(op.name())
    return Schema(
        name,
        op.namespace,
        is_view=op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view",
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_composite=is_composite,
        calls_ops=autocast_name is not None or "linalg" in name,
        autocast_name=autocast_name,
        written=tuple(written),
        statistics=tuple(pair for pair in statistics if pair not in written),
    )


@functools.cache
def _is_registered(name: str) -> bool:
    """Whether the dispatcher knows this op.

    Some ops exist only for TorchScript, and asking for their kernels would raise.
    """
    return bool(_C._dispatch_has_kernel(name))


def _has_kernel(name: str, key: str) -> bool:
    return _is_registered(name) and bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def _autocast_key(device: torch.device) -> str | None:
    """The name of the dispatch key for a device's autocast, if it has one."""
    if not torch.amp.is_autocast_available(device.type):
        return None
    return f"Autocast{_C._dispatch_key_for_device(device.type)}"


class _Kernels(NamedTuple):
    """Which kernels an op has registered for one device."""

    has_own: bool
    has_autocast_rule: bool
    """Whether autocast has cast the op's arguments, after which it is off for the op's parts."""


def _kernels_of(op: Any, device: torch.device) -> _Kernels:
    name, key = schema_of(op).autocast_name, _autocast_key(device)
    has_own = _has_kernel(op.name(), _C._dispatch_key_for_device(device.type))
    return _Kernels(has_own, name is not None and key is not None and _has_kernel(name, key))


class OpMode(TorchDispatchMode):
    """A dispatch mode that can run an op as it would have run without the mode.

    torch calls a mode with autocast and lazy conjugation off. Left so, that would change what an
    op computes by calling other ops.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_paused = False
        # Not for the whole process, since kernels may be registered at any time.
        self._kernels_of = functools.cache(_kernels_of)

    def __init_subclass__(cls) -> None:
        """Skip the wrapper that torch adds to keep `__torch_dispatch__` from being compiled.

        That wrapper costs as much as a small op. Without it, the mode may be used only under
        `torch.compiler.set_stance("force_eager")`.
        """

    def pause(self) -> None:
        """Let ops go past at no cost, unless another mode has been entered since this one."""
        if not self._is_paused and _get_current_dispatch_mode() is self:
            _C._pop_torch_dispatch_stack(None)
            self._is_paused = True

    def resume(self) -> None:
        """Undo `pause`. This has to come before the mode is left."""
        if self._is_paused:
            _C._push_on_torch_dispatch_stack(self)
            self._is_paused = False

    def can_decompose(self, op: Any, tensors: list[Tensor]) -> bool:
        """Whether torch would run this composite op as other ops, and not as one kernel."""
        for tensor in tensors:
            if tensor.is_nested or tensor.layout != torch.strided:
                return False
        return not (tensors and self._kernels_of(op, tensors[0].device).has_own)

    def decompose(self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Run a composite op so that this mode sees its parts, as it does under `no_grad`."""
        with _C._RestorePythonTLSSnapshot():
            # Leaving the guard turns autocast back to what it was.
            if tensors and self._kernels_of(op, device := tensors[0].device).has_autocast_rule:
                torch.set_autocast_enabled(device.type, False)
            _C._push_on_torch_dispatch_stack(self)
            try:
                # op.decompose would prefer torch's Python versions, which round differently.
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                _C._pop_torch_dispatch_stack(None)

    def run_whole(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op as it would have run without the mode, which does not see its parts."""
        if not schema_of(op).calls_ops:
            return op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        with contextlib.ExitStack() as guards:
            keys = ["Conjugate", "Negative"]
            device = tensors[0].device if tensors else torch.device("cpu")
            has_rule = self._kernels_of(op, device).has_autocast_rule
            if schema_of(op).autocast_name and not has_rule and is_caller_autocasting(device):
                keys.append(str(_autocast_key(device)))
            for key in map(_C._parse_dispatch_key, keys):
                guards.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
            return op(*args, **kwargs)


def is_caller_autocasting(device: torch.device) -> bool:
    """Inside a mode: whether autocast was on where the op was called."""
    with _C._RestorePythonTLSSnapshot():
        return _autocast_key(device) is not None and torch.is_autocast_enabled(device.type)


def starts_backward(loss: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether these are the arguments of the `ones_like` that `backward` and `grad` begin with."""
    is_loss = loss.requires_grad and loss.numel() == 1
    return is_loss and kwargs.get("memory_format") == torch.preserve_format


@contextlib.contextmanager
def after_each_forward(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, args, kwargs, output)`, or `hook(module, args, None)` after an error."""
    with torch_module.register_module_forward_hook(
        hook, with_kwargs=True, always_call=True
    ) as handle:
        try:
            yield
        finally:
            # The handle leaves this behind, and the compiler would go on warning of global hooks.
            del torch_module._global_forward_hooks_with_kwargs[handle.id]


def stored_values(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the values of a sparse, nested or wrapper tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in parts if isinstance(part, Tensor)]
    if tensor.is_sparse:
        return [tensor._values()]
    is_compressed = tensor.layout in (
        torch.sparse_csr,
        torch.sparse_csc,
        torch.sparse_bsr,
        torch.sparse_bsc,
    )
    return [tensor.values()] if is_compressed or tensor.is_nested else []


def is_virtual_zero(tensor: Tensor) -> bool:
    """Whether it is one of forward mode's zeros, which claim a storage but have no memory."""
    return tensor._is_zerotensor()
