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
from modelkit.amp._nonfinite.explain import describe_new, describe_old, name_of
from modelkit.amp._nonfinite.values import Range, Ranges, is_checkable, range_of
from modelkit.amp._ops import is_wrapper, tensors_in, written_by
from modelkit.amp._tracking import CallStack

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_UNINITIALISED |= {"new_empty_strided"}
# These write all or part of a tensor without reading it, so it may hold anything beforehand.
_OVERWRITE_ALL = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_OVERWRITE_PART = {"index_put_", "_index_put_impl_", "index_copy_", "scatter_", "masked_scatter_"}
# These can turn one infinity into the other.
_SIGNED = {"neg", "abs", "mul", "div", "sub", "rsub", "pow", "copysign"}


def find_nonfinite(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Raise a FloatingPointError at the first op in `model` that makes a NaN or an infinity.

    Use it around a training step. Only the forward pass is watched, since GradScaler overflows
    backward on purpose. For backward, use `torch.autograd.detect_anomaly`.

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
    stack, modes = CallStack(), {}

    # A mode holds for one thread, and DataParallel starts its own.
    def start() -> None:
        mode = modes[threading.get_ident()] = _Checking(model, stack)
        mode.__enter__()  # type: ignore[no-untyped-call]

    def end(output: Any) -> None:
        mode = modes.pop(threading.get_ident())
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        map_tensors(mode.check_output, output)

    with stack.following(model, start, end):
        yield


class _Checking(TorchDispatchMode):
    def __init__(self, model: nn.Module, stack: CallStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.stack = model, stack
        self.meant: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """The storages whose non-finite values were let pass -> where those came from."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented
        name = func.overloadpacket.__name__
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        is_backward = torch._C._current_graph_task_id() != -1
        if (is_view and name != "lift_fresh") or is_backward or "c10d" in func.namespace:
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
        # After the first come statistics and workspaces, parts of which are never written.
        outputs = tensors_in(result[0] if isinstance(result, tuple) else result) or written
        for output in filter(is_checkable, outputs):
            if kinds := range_of(output).kinds:
                ranges = [(t, before.get(id(t)) or range_of(t)) for t in inputs]
                origin = self._excuse(name, kinds, ranges, read)
                if origin is None:
                    call = None if written else (func, args, kwargs)
                    origin = self._fault(name, output, kinds, ranges, call)
                self.meant[output.untyped_storage()] = origin
        return result

    def _fault(self, name: str, output: Tensor, kinds: set[str], ranges: Ranges, call: Any) -> str:
        masks = [self._origin(tensor) for tensor, span in ranges if span.kinds]
        if isinstance(first := _most_suspect(masks), _Suspended):
            raise FloatingPointError(str(first))
        message = describe_new(self.stack.running[-1], name, output, kinds, ranges, masks, call)
        if name in ("log", "log_") and kinds == {"-inf"}:
            return _Suspended(message)
        raise FloatingPointError(message)

    def check_output(self, tensor: Tensor) -> None:
        origin = self.meant.get(tensor.untyped_storage()) if is_checkable(tensor) else None
        if isinstance(origin, _Suspended) and range_of(tensor).kinds:
            raise FloatingPointError(str(origin))

    def _excuse(self, name: str, kinds: set[str], ranges: Ranges, read: list[Any]) -> str | None:
        """Where the non-finite values came from, if they were meant. Raises if an input is bad."""
        here = f"a constant in {self.stack.running[-1]}"
        if name == "lift_fresh":
            return here
        if name in _OVERWRITE_PART and ranges and ranges[0][1].kinds:
            return self._origin(ranges[0][0])
        origins = []
        for tensor, span in ranges:
            if span.kinds:
                origins.append(self._origin(tensor))
                # From outside, only a mask's minus infinity is let in.
                is_mask = span.kinds == {"-inf"} and not origins[-1].startswith("the weight")
                if not (is_mask or tensor.untyped_storage() in self.meant):
                    place = self.stack.running[-1]
                    raise FloatingPointError(describe_old(place, name, origins[-1], tensor, span))
        passed = set()
        literals = [Range(value, value) for value in read if isinstance(value, float)]
        for span in [*literals, *(span for _, span in ranges)]:
            passed |= span.kinds | ({"-inf"} if span.is_masked else set())
        if "NaN" in passed or (passed and name.rstrip("_") in _SIGNED):
            passed |= {"inf", "-inf"}
        return (_most_suspect(origins) or here) if kinds <= passed else None

    def _origin(self, tensor: Tensor) -> str:
        known = self.meant.get(tensor.untyped_storage())
        return known or name_of(tensor, self.model, self.stack.running)


class _Suspended(str):
    """The error for a log of zero. That is also a way to make a mask, and T5 makes one only to drop
    it, so it is raised only once it leads to another fault or reaches the output."""


def _most_suspect(origins: list[str]) -> str | None:
    return max(origins, key=lambda origin: isinstance(origin, _Suspended), default=None)
