"""Run a cast model in a torch function mode that lets any op mix float32 and half tensors.

`wide` marks float32 values with a tensor subclass, but some escape the mark. For example,
`y.to(x.dtype)` is an unmarked float32 tensor if `x` is float32. The mode sees those tensors too.

The mode also tracks in-place writes that may overflow a float16 tensor, the "target". It keeps the
float32 result, the "total", and gives that to later ops in place of the target.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelkit._modules.walk import own_attributes, walk
from modelkit._tensors import find_tensors, map_arguments
from modelkit._torch.autograd import TemporarySubclass
from modelkit._torch.functions import op_name
from modelkit._torch.mixing import are_subclasses_on, function_modes, memory_of
from modelkit.amp._cast.ops import is_write
from modelkit.amp._cast.overflow import OUTLIVES_THE_CALL, check_fits
from modelkit.amp._cast.wide import (
    Exact,
    Large,
    as_plain,
    each_tensor,
    mark,
    redirect_to_float32,
    run_op,
    unmark,
)

# Bits for the kinds of tensor among an op's arguments.
_OTHER, _FLOAT32, _MAY_BE_LARGE = 1, 2, 4


class Treatment(NamedTuple):
    """How to treat the float32 tensors without a mark, in the module that is running."""

    marks_all: bool = False
    """Treat them all as marked. Otherwise they are left alone until they meet a half tensor."""
    large: tuple[Tensor, ...] = ()
    """The weights whose results may be too large for float16."""
    are_parameters_large: bool = False
    """Count every float32 parameter among those."""
    are_results_large: bool = False
    """It is a float32 module, whose results count as large whatever its buffers hold."""

    def is_large(self, tensor: Tensor) -> bool:
        if self.are_parameters_large and isinstance(tensor, nn.Parameter):
            return tensor.dtype == torch.float32
        return any(tensor is weight for weight in self.large)


class _Write(NamedTuple):
    """A tensor that large values were written to. In eager mode, both references are weak."""

    target: Callable[[], Any]
    memory: Callable[[], object]
    total: Tensor | None
    """If the target is float16, and so may have overflowed, its value in float32."""
    is_always_large: bool
    """If the target is a float32 buffer, later forward passes will treat it as large too."""


class Mixing(TorchFunctionMode):
    """One of these serves a whole forward pass. Each module sets `treatment` while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.treatment = Treatment()
        self.writes: list[_Write] = []
        self.is_traced = torch.compiler.is_compiling()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Most ops have tensors of one dtype and no mark, and take this short way.
        found = _kinds_in(args) | (_kinds_in(kwargs.values()) if kwargs else 0)
        is_simple = found <= _OTHER or (found == _FLOAT32 and not self.treatment.marks_all)
        if is_simple and not self.writes:
            return func(*args, **kwargs)
        # Subclasses are off for the ops that put a mark on or take it off.
        if not (torch.compiler.is_compiling() or are_subclasses_on()):
            return func(*args, **kwargs)
        # `recompute` watches a tensor through a class that it takes off again for each op. It has
        # to see the op first, and then this mode is called again.
        for cls in () if torch.compiler.is_compiling() else types:
            if issubclass(cls, Exact) and issubclass(cls, TemporarySubclass):
                with self:
                    return cls.__torch_function__(func, types, args, kwargs)
        if self.writes:
            return self._run_after_writes(func, args, kwargs)
        return run_op(func, args, kwargs, self)

    def marks_all(self) -> bool:
        return self.treatment.marks_all

    def is_large(self, tensor: Tensor) -> bool:
        return self.treatment.is_large(tensor)

    def note_write(self, target: Tensor, total: Tensor | None) -> None:
        """Record that values which may overflow float16 were written to `target`.

        Later ops get `target` marked as `Large` or, if `total` is given, that float32 value
        instead.
        """
        memory = _memory(target)
        self.writes = [old for old in self.writes if old.memory() is not None]
        if total is not None or not any(old.memory() is memory for old in self.writes):
            is_always_large = self.treatment.are_results_large or any(
                _memory(weight) is memory for weight in self.treatment.large
            )
            self.writes.append(
                _Write(_reference(target), _reference(memory), total, is_always_large)
            )

    def current(self, tensor: Tensor) -> Tensor:
        """Return the tensor that ops should read in place of `tensor`, after the recorded writes.

        Raise if `tensor` shares its memory with another view whose float16 values have overflowed.
        """
        for write in self._writes_to(tensor):
            if write.total is None:
                return mark(tensor, Large)
            if write.target() is tensor:
                return mark(write.total, Large)
            check_fits(write.total)
        return tensor

    def _writes_to(self, tensor: Tensor) -> list[_Write]:
        if not self.writes:
            return []
        memory = _memory(tensor)
        return [w for w in self.writes if w.memory() is memory or w.target() is tensor]

    def _run_after_writes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = args[0] if args else None
        args, kwargs = each_tensor(self.current, (tuple(args), kwargs))
        if not (isinstance(given, Tensor) and is_write(op_name(func))):
            return run_op(func, args, kwargs, self)
        # A write through another view of a float16 target leaves its total out of date.
        for stale in self._writes_to(given):
            if stale.total is not None and stale.target() is not given:
                self.writes = [write for write in self.writes if write is not stale]
        is_plain_float32 = not isinstance(given, Exact) and given.dtype == torch.float32
        earlier, memory = list(self.writes), _memory(args[0])
        result = run_op(func, args, kwargs, self)
        # A write to a total reaches its target too, which the caller may read afterwards.
        for target, _, total, _ in earlier:
            if total is not None and target() is not None and _memory(total) is memory:
                target().copy_(total)
        # A float32 target may be a kept buffer, which `buffer += x` must not replace.
        return given if is_plain_float32 and result is not None else result


def run_mixing(
    module: nn.Module, treatment: Treatment, call: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call a module's `forward` with the mode on. The outermost module turns it on and off."""
    mode = current_mixing()
    if mode is not None:
        outer, mode.treatment = mode.treatment, treatment
        try:
            return _with_totals(mode, call(*args, **kwargs))
        finally:
            mode.treatment = outer
    mode = Mixing()
    mode.treatment = treatment
    with mode:
        result = call(*args, **kwargs)
    if mode.writes:
        result = _with_totals(mode, result)
        _check_surviving_targets(mode, module, (args, kwargs))
        _check_float32_buffers(mode, module)
    return result


def _check_surviving_targets(mode: Mixing, module: nn.Module, arguments: Any) -> None:
    """Handle the overflowed float16 tensors that outlive the forward pass.

    Raise for a buffer, or for a tensor that was written through a view that is now gone. Redirect
    ops on any other, such as the caller's own input, to its float32 value. A graph cannot redirect
    what lies outside it, and so raises for those too.
    """
    buffers = list(module.buffers())
    for reference, memory, total, _ in mode.writes:
        target = reference()
        if total is None or memory() is None:
            continue
        # If only the target is gone, it was a view of a tensor that is still in use.
        if target is None or _lies_in(memory(), buffers):
            check_fits(total)
        elif not mode.is_traced:
            redirect_to_float32(target, total)
        # In a graph the references are strong, so they do not tell what is still in use.
        elif _lies_in(memory(), [*find_tensors(arguments), *_attributes(module)]):
            check_fits(total, OUTLIVES_THE_CALL)


def _check_float32_buffers(mode: Mixing, module: nn.Module) -> None:
    """Raise if a float32 buffer now holds values that the next pass could narrow to infinity."""
    written = [w.memory() for w in mode.writes if w.total is None and not w.is_always_large]
    if written and any(weight.dtype == torch.float16 for weight in module.parameters()):
        for buffer in module.buffers():
            if buffer.dtype == torch.float32 and any(_memory(buffer) is m for m in written):
                check_fits(unmark(buffer))


def _lies_in(memory: object, tensors: list[Tensor]) -> bool:
    return any(t.dtype == torch.float16 and _memory(t) is memory for t in tensors)


def _attributes(module: nn.Module) -> list[Tensor]:
    return [t for _, part in walk(module) for _, t in own_attributes(part) if t is not None]


def current_mixing() -> Mixing | None:
    """Return the active `Mixing` mode, or None if there is none.

    A compiled part of an eager model also gets None, since its graph must not change the outer
    mode.
    """
    modes = [mode for mode in function_modes() if isinstance(mode, Mixing)]
    is_usable = modes and (modes[-1].is_traced or not torch.compiler.is_compiling())
    return modes[-1] if is_usable else None


def _kinds_in(values: Iterable[Any]) -> int:
    found = 0
    for value in values:
        if isinstance(value, Tensor):
            if isinstance(value, Exact):
                found |= _MAY_BE_LARGE
            elif value.dtype != torch.float32:
                found |= _OTHER
            else:
                found |= _MAY_BE_LARGE if isinstance(value, nn.Parameter) else _FLOAT32
        elif isinstance(value, (list, tuple)):
            found |= _kinds_in(value)
    return found


def _with_totals(mode: Mixing, result: Any) -> Any:
    # A result that needs no change is passed on as it is, since it may be the caller's own list.
    if mode.writes and any(mode.current(tensor) is not tensor for tensor in find_tensors(result)):
        return map_arguments(mode.current, result)
    return result


def _memory(tensor: Tensor) -> object:
    with as_plain():
        return memory_of(tensor)


def _reference(value: Any) -> Callable[[], Any]:
    return (lambda: value) if torch.compiler.is_compiling() else weakref.ref(value)
