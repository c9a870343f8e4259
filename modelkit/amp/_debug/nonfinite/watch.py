"""Raise when a non-finite value reaches one of the model's outputs, a loss or a buffer."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module
from modelkit._tensors import find_tensors
from modelkit._torch.autograd import no_torch_function
from modelkit._torch.operators import is_in_backward, no_dispatch_modes
from modelkit.amp._debug.nonfinite.buffers import Buffers
from modelkit.amp._debug.nonfinite.checking import Checking
from modelkit.amp._debug.nonfinite.explain import explain
from modelkit.amp._debug.nonfinite.origins import Origin
from modelkit.amp._debug.nonfinite.trail import Finding, Trail
from modelkit.amp._debug.nonfinite.values import (
    MINUS_INF,
    NAN,
    Kinds,
    checkable_parts,
    kinds_in,
)
from modelkit.amp._debug.tracking import CallStack, Running


def find_nonfinite(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Raise once a NaN or an infinity reaches an output, a loss or a buffer, and name its origin.

    Use it around a step of training or validation. The forward pass and the loss are watched, with
    or without gradients. Backward is not, since GradScaler overflows there on purpose: for that,
    use `torch.autograd.detect_anomaly`. A value that the code masks, replaces or discards on the
    way is no error, and an output may hold a mask. Compiled code runs eagerly meanwhile, in all
    threads, and each call of the model starts with a copy of its floating buffers.

    Outside the model's modules, only this thread is watched. What a Triton kernel or a collective
    writes is noticed when an op reads it. `flex_attention` and `torch.cond` count as single ops,
    and raise on torch 2.7. Results are the same bit for bit, except that torch computes `svdvals`,
    `eigvalsh`, `pinv` and `polar` in another way while any op is observed.

    Args:
        model: The model, with or without wrappers. Its results stay the same.

    Returns:
        A context manager.

    Raises:
        FloatingPointError: Inside the block or at its end. The message names the op that first
            made the value, with its module and line, or else the tensor that held it already. If a
            wider dtype is seen to help, it gives the fix. If the failed call had made a buffer
            non-finite, all buffers have their earlier values back.
        TypeError: `model` is no module.

    Warns:
        RuntimeWarning: At the end of a block that raised nothing, if a result is finite but in
            doubt: an overflow vanished, as in `x / inf`, or the model only compared a NaN.

    Examples:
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
    watch = _Watch(model)
    try:
        with (
            watch.stack.following(model, watch.start_call, watch.end_call),
            register_optimizer_step_pre_hook(watch.start_update),
            register_optimizer_step_post_hook(watch.end_update),
            watch.modes[watch.home],
        ):
            try:
                yield
            finally:
                # An optimiser that raises calls no hook.
                watch.end_update()
    # These are what torch's own checks of values raise, as a distribution's do for a NaN.
    except (ValueError, RuntimeError, AssertionError) as error:
        watch.check_failure(error)
        raise
    watch.check_end()
    if (doubt := watch.doubt()) is not None:
        # Past this generator and contextlib's __exit__.
        warnings.warn(doubt, RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """For our own ops, which no mode, subclass or graph is to see."""
    with no_dispatch_modes(), no_torch_function(), torch.no_grad():
        yield


class _Watch:
    """One block's state, and the places where a non-finite value is an error."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.stack, self.trail = model, CallStack(), Trail()
        with _unobserved():
            self.buffers = Buffers(model, back_up=False)
        self.unchecked: Buffers | None = None
        """The buffers from before the last call, unless that has passed its checks."""
        self.home = threading.get_ident()
        # A mode holds for one thread, and DataParallel starts its own.
        self.modes = {self.home: self._new_mode()}

    def _new_mode(self) -> Checking:
        return Checking(self.model, self.stack, self.trail, self.check_loss)

    def start_update(self, optimiser: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if (mode := self.modes.get(threading.get_ident())) is not None:
            mode.is_updating = True
            # An update is a dozen small ops for each weight. A closure, though, runs the model.
            if not any(map(callable, (*args, *kwargs.values()))):
                mode.pause()

    def end_update(self, *_: Any) -> None:
        if (mode := self.modes.get(threading.get_ident())) is not None:
            mode.is_updating = False
            mode.resume()

    def start_call(self, place: Running, args: tuple[Any, ...]) -> None:
        # In backward, checkpointing repeats calls that have been checked already.
        if self.stack.running or is_in_backward():
            return
        if (thread := threading.get_ident()) != self.home:
            self.modes[thread] = self._new_mode().__enter__()  # type: ignore[no-untyped-call]
        mode = self.modes[thread]
        mode.resume()
        with _unobserved():
            mode.blame.start_call(place.module, args)
            mode.buffers = Buffers(place.module, back_up=True)

    def end_call(self, place: Running, kwargs: dict[str, Any], output: Any) -> None:
        if self.stack.running or is_in_backward():
            return
        mode = self.modes[thread := threading.get_ident()]
        if thread != self.home:
            self.modes.pop(thread).__exit__(None, None, None)  # type: ignore[no-untyped-call]
        buffers = self.unchecked = mode.buffers
        mode.buffers = None
        with _unobserved():
            mode.blame.end_call(kwargs)
            # If the call has raised, torch passes None and would silence our error.
            if output is not None and buffers is not None:
                self._check_output(output)
                self._check_buffers(buffers)
                self.unchecked = None

    def _check_output(self, output: Any) -> None:
        for tensor in checkable_parts(find_tensors(output)):
            self.trail.followed.add(tensor.untyped_storage())
            # An array that no op has touched is the caller's own, or a cache yet to be filled.
            finding = self.trail.of(tensor)
            if (finding is not None and finding.is_followed) or not tensor.dim():
                self._check(tensor, "the model's output")

    def check_loss(self, tensor: Tensor, place: str) -> None:
        with _unobserved():
            for part in checkable_parts([tensor]):
                finding = self.trail.of(part)
                # One entry of an array that was padded with NaN on purpose may be read.
                if not (finding and finding.is_verbatim and finding.shape):
                    self._check(part, place)

    def check_end(self) -> None:
        self.modes[self.home].blame.history.calls.clear()
        with _unobserved():
            self._check_buffers(self.buffers)
            for finding in self.trail.loose_ends():
                if not (finding.is_in_model and finding.shape):
                    self._raise(finding.origin, "It reached a loss, or another final result.")

    def check_failure(self, error: Exception) -> None:
        """Explain another error by the non-finite value that was on its way, if there was one."""
        with _unobserved():
            for finding in self.trail.loose_ends():
                reached = f"It was still there when the {type(error).__name__} above was raised."
                self._raise(finding.origin, reached)

    def doubt(self) -> str | None:
        """The warning for a fault that reached nothing, but may have made a finite result wrong."""
        for origin in list(self.trail.faults.values()):
            is_ignored = origin.was_ignored and not origin.was_used
            # Softmax, exp and ReLU give the right result for minus infinity.
            has_vanished = origin.is_overflow and origin.kinds != MINUS_INF and not is_ignored
            was_compared = origin.kinds == NAN and bool(origin.running) and not origin.was_absorbed
            if (has_vanished or was_compared) and not origin.was_raised:
                outcome = "It reached no output, loss or buffer, but what came of it may be wrong."
                return explain(self.model, origin, outcome)
        return None

    def _check(self, tensor: Tensor, place: str) -> None:
        kinds = kinds_in(tensor)
        if kinds and not (finding := self._finding(tensor, kinds)).is_harmless:
            self._raise(finding.origin, f"It reached {place}.")

    def _check_buffers(self, buffers: Buffers) -> None:
        for module, key, tensor, is_new in buffers.ruined():
            finding = self._finding(tensor, kinds_in(tensor))
            # A model may make itself a mask or an empty cache when it is first called.
            if not (is_new and (finding.is_harmless or not self.trail.of(tensor))):
                path = next((name for name, m in walk(self.model, unwrap=True) if m is module), "")
                (self.unchecked or buffers).restore()
                is_back = (module, key) not in [ruined[:2] for ruined in buffers.ruined()]
                state = "has its earlier values back" if is_back else "still holds it"
                name = f"{path}.{key}".lstrip(".")
                self._raise(finding.origin, f"It reached the buffer {name}, which {state}.")

    def _finding(self, tensor: Tensor, kinds: Kinds) -> Finding:
        if (finding := self.trail.of(tensor)) is not None:
            return finding.seen_in(tensor, kinds)
        return self.modes[self.home].blame.held_already(tensor, kinds, None, ())

    def _raise(self, origin: Origin, outcome: str) -> NoReturn:
        origin.was_raised = True
        # The error comes after the fault, which has had time to spoil running statistics.
        if self.unchecked is not None:
            self.unchecked.restore()
        self.unchecked = None
        raise FloatingPointError(explain(self.model, origin, outcome))
