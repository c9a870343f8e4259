"""Check the result of each op in a model's forward pass."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from modelkit._modules.wrappers import check_module
from modelkit._tensors import map_tensors
from modelkit.amp._debug.nonfinite.explain import describe_new, describe_old, name_of
from modelkit.amp._debug.nonfinite.values import Range, Ranges, is_checkable, range_of
from modelkit.amp._debug.ops import is_view, op_name, written_by
from modelkit.amp._debug.tracking import CallStack
from modelkit.amp._ops import is_wrapper, tensors_in

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_UNINITIALISED |= {"new_empty_strided"}
# These write all or part of a tensor without reading it, so it may hold anything beforehand.
_OVERWRITE_ALL = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_OVERWRITE_PART = {"index_put_", "_index_put_impl_", "index_copy_", "scatter_", "masked_scatter_"}
# These can turn one infinity into the other.
_SIGNED = {"neg", "abs", "mul", "div", "sub", "rsub", "pow", "copysign"}


def find_nonfinite(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Raise a FloatingPointError at the first op in `model` that makes a NaN or an infinity.

    Use it around a training step. The forward pass and the loss are watched, but not backward,
    which GradScaler overflows on purpose. For that, use `torch.autograd.detect_anomaly`.

    >>> model = nn.Sequential(nn.Softplus(), nn.Linear(1, 1))
    >>> with find_nonfinite(model), torch.autocast("cpu", torch.float16):
    ...     model(torch.tensor([1e6]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    FloatingPointError: 1 (Linear): the cast to float16 made inf from finite inputs...
    """
    check_module(model)
    return _watching(model)


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[None]:
    stack, home = CallStack(), threading.get_ident()
    modes: dict[int, Any] = {home: _Checking(model, stack)}

    # A mode holds for one thread, and DataParallel starts its own.
    def start() -> None:
        if (thread := threading.get_ident()) != home:
            modes[thread] = _Checking(model, stack, modes[home].meant)
            modes[thread].__enter__()

    def end(output: Any) -> None:
        if (thread := threading.get_ident()) != home:
            modes.pop(thread).__exit__(None, None, None)
        map_tensors(modes[home].check_output, output)

    with stack.following(model, start, end), modes[home]:
        yield


class _Checking(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, stack: CallStack, meant: Any = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.stack = model, stack
        self.meant: weakref.WeakKeyDictionary[Any, str] = (
            weakref.WeakKeyDictionary() if meant is None else meant
        )
        """The storages whose non-finite values were let pass -> where those came from."""

    def _is_forward(self, args: Any) -> bool:
        """In the model, or on the way to a loss. An optimiser works with gradients off."""
        if torch._C._current_graph_task_id() != -1:
            return False
        return bool(self.stack.running) or (
            torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(*args))
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented
        if not self._is_forward(args):
            return func(*args, **kwargs)
        name = op_name(func)
        if (is_view(func) and name != "lift_fresh") or "c10d" in func.namespace:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if name in _UNINITIALISED:
                result = func(*args, **kwargs)
                return result.zero_() if is_checkable(result) else result
            return self._run(func, name, args, kwargs)

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_by(func, args, kwargs)
        read = [value for key, value in kwargs.items() if key != "out"]
        read += args[1:] if name in _OVERWRITE_ALL else args
        inputs = [tensor for tensor in tensors_in(*read) if is_checkable(tensor)]
        before = {id(t): range_of(t) for t in inputs if any(t is other for other in written)}
        result = func(*args, **kwargs)
        if name in _OVERWRITE_PART and any(span.kinds for span in before.values()):
            return result
        # After the first come statistics and workspaces, parts of which are never written.
        outputs = tensors_in(result[0] if isinstance(result, tuple) else result) or written
        for output in filter(is_checkable, outputs):
            if kinds := range_of(output).kinds:
                ranges = [(t, before.get(id(t)) or range_of(t)) for t in inputs]
                origin = self._excuse(name, kinds, ranges, read)
                if origin is None:
                    call = None if written else (func, args, kwargs)
                    is_masked = any(span.is_masked for span in _spans(ranges, read))
                    origin = self._fault(name, output, kinds, ranges, call, is_masked)
                self.meant[output.untyped_storage()] = origin
        return result

    def _fault(
        self, name: str, output: Tensor, kinds: set[str], ranges: Ranges, call: Any, is_masked: bool
    ) -> str:
        masks = [self._origin(tensor) for tensor, span in ranges if span.kinds]
        if isinstance(first := _most_suspect(masks), _Suspended):
            raise FloatingPointError(str(first))
        running = self.stack.running
        message = describe_new(self.model, running, name, output, kinds, ranges, masks, call)
        if kinds == {"-inf"} and (is_masked or (running and name in ("log", "log_"))):
            return _Suspended(message)
        raise FloatingPointError(message)

    def check_output(self, tensor: Tensor) -> None:
        origin = self.meant.get(tensor.untyped_storage()) if is_checkable(tensor) else None
        if isinstance(origin, _Suspended) and range_of(tensor).kinds:
            raise FloatingPointError(str(origin))

    def _excuse(self, name: str, kinds: set[str], ranges: Ranges, read: list[Any]) -> str | None:
        """Where the non-finite values came from, if they were meant. Raises if an input is bad."""
        if name == "lift_fresh":
            return "a constant"
        origins = []
        for tensor, span in ranges:
            if span.kinds:
                origins.append(self._origin(tensor))
                # From outside, only a mask's minus infinity is let in.
                is_mask = span.kinds == {"-inf"} and not origins[-1].startswith("the weight")
                if not (is_mask or tensor.untyped_storage() in self.meant):
                    raise FloatingPointError(
                        describe_old(
                            self.model, self.stack.running, name, origins[-1], tensor, span
                        )
                    )
        passed = {kind for span in _spans(ranges, read) for kind in span.kinds}
        if "NaN" in passed or (passed and name.rstrip("_") in _SIGNED):
            passed |= {"inf", "-inf"}
        return (_most_suspect(origins) or "a constant") if kinds <= passed else None

    def _origin(self, tensor: Tensor) -> str:
        known = self.meant.get(tensor.untyped_storage())
        return known or name_of(tensor, self.model, self.stack.running)


class _Suspended(str):
    """The error for a minus infinity that may be a mask: a log of zero, or a rounded -1e9.

    It is raised only once the value leads to another fault or reaches the model's output.
    """


def _spans(ranges: Ranges, read: list[Any]) -> list[Range]:
    """Of the tensors that an op reads, and of its numbers."""
    numbers = [Range(value, value) for value in read if isinstance(value, float)]
    return [*numbers, *(span for _, span in ranges)]


def _most_suspect(origins: list[str]) -> str | None:
    return max(origins, key=lambda origin: isinstance(origin, _Suspended), default=None)
