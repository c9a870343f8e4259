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
from modelkit._torch.mixing import is_in_backward
from modelkit._torch.operators import no_dispatch_modes
from modelkit.amp._debug.nonfinite.advice import explain
from modelkit.amp._debug.nonfinite.buffers import Buffers
from modelkit.amp._debug.nonfinite.checking import Checking
from modelkit.amp._debug.nonfinite.trail import Origin, Trail
from modelkit.amp._debug.tracking import CallStack, Running
from modelkit.amp._debug.values import checkable_parts, kinds_in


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
        model: The model, with or without wrappers.

    Returns:
        A context manager.

    Raises:
        FloatingPointError: Inside the block or at its end. The message names the op that first
            made the value, with its module and line, or else the tensor that held it already. If a
            wider dtype is seen to help, it gives the fix. If the failed call had made a buffer
            non-finite, the floating buffers and the counters are restored.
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
            register_optimizer_step_pre_hook(watch.pause),
            register_optimizer_step_post_hook(watch.resume),
            watch.modes[watch.home],
        ):
            try:
                yield
            finally:
                # An optimiser that raises calls no hook.
                watch.resume()
    # These are what torch's own checks of values raise, as a distribution's do for a NaN.
    except (ValueError, RuntimeError, AssertionError) as error:
        if origin := watch.trail.unhandled_fault(watch.trail.followed):
            watch.fail(
                origin, f"It was still there when the {type(error).__name__} above was raised."
            )
        raise
    watch.check_end()
    if origin := next((o for o in list(watch.trail.faults.values()) if o.casts_doubt), None):
        outcome = "It reached no output, loss or buffer, but what came of it may be wrong."
        # The stack level skips this generator and contextlib's __exit__.
        warnings.warn(explain(model, origin, outcome), RuntimeWarning, stacklevel=3)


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
        self.backups: dict[int, Buffers] = {}
        """Each thread -> the buffers from before its last call, until that passes its checks."""
        self.home = threading.get_ident()
        # A mode holds for one thread, and DataParallel starts its own.
        self.modes = {self.home: self._new_mode()}

    def _new_mode(self) -> Checking:
        return Checking(self.model, self.stack, self.trail, self.check_loss)

    def pause(self, optimiser: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Stop checking ops during an optimiser's step, which is a dozen small ops per weight.

        Keep checking if the step was given a closure, since that runs the model.
        """
        mode = self.modes.get(threading.get_ident())
        if mode is not None and not any(map(callable, (*args, *kwargs.values()))):
            mode.pause()

    def resume(self, *_: Any) -> None:
        if (mode := self.modes.get(threading.get_ident())) is not None:
            mode.resume()

    def start_call(self, place: Running, args: tuple[Any, ...]) -> None:
        # In backward, checkpointing repeats calls that have been checked already.
        if self.stack.running or is_in_backward():
            return
        if (thread := threading.get_ident()) != self.home:
            self.modes[thread] = self._new_mode().__enter__()  # type: ignore[no-untyped-call]
        self.resume()
        with _unobserved():
            self.modes[thread].blame.start_call(place.module, args)
            self.backups[thread] = Buffers(place.module, back_up=True)

    def end_call(self, place: Running, kwargs: dict[str, Any], output: Any) -> None:
        if self.stack.running or is_in_backward():
            return
        mode = self.modes[thread := threading.get_ident()]
        if thread != self.home:
            self.modes.pop(thread).__exit__(None, None, None)  # type: ignore[no-untyped-call]
        with _unobserved():
            mode.blame.end_call(kwargs)
            # If the call has raised, torch passes None and would silence our error.
            if output is None:
                return
            for tensor in checkable_parts(find_tensors(output)):
                # An array that no op has touched is the caller's own, or a cache yet to be filled.
                is_computed = (
                    self.trail.of(tensor) and tensor.untyped_storage() in self.trail.followed
                )
                self.trail.followed.add(tensor.untyped_storage())
                if is_computed or not tensor.dim():
                    self._check(tensor, "the model's output")
            self._check_buffers(self.backups[thread])
            del self.backups[thread]

    def check_loss(self, tensor: Tensor, place: str) -> None:
        with _unobserved():
            for part in checkable_parts([tensor]):
                self._check(part, place)

    def check_end(self) -> None:
        self.modes[self.home].blame.history.clear()
        with _unobserved():
            self._check_buffers(self.buffers)
        if origin := self.trail.unhandled_fault(self.trail.results):
            self.fail(origin, "It reached a loss, or another final result.")

    def _check(self, tensor: Tensor, place: str) -> None:
        if kinds_in(tensor):
            # An array may have masked or padded entries. A number cannot.
            is_array = tensor.untyped_storage().nbytes() > tensor.element_size()
            if not ((origin := self._origin(tensor)).is_mask and is_array):
                self.fail(origin, f"It reached {place}.")

    def _check_buffers(self, buffers: Buffers) -> None:
        for (module, key), tensor in buffers.corrupted().items():
            origin, is_known = self._origin(tensor), self.trail.of(tensor) is not None
            # A model may make itself a mask or an empty cache when it is first called.
            if not (buffers.is_new((module, key), tensor) and (origin.is_mask or not is_known)):
                path = next((name for name, m in walk(self.model, unwrap=True) if m is module), "")
                self._restore_buffers()
                is_back = (module, key) not in buffers.corrupted()
                state = "has its earlier values back" if is_back else "still holds it"
                name = f"{path}.{key}".lstrip(".")
                self.fail(origin, f"It reached the buffer {name}, which {state}.")

    def _origin(self, tensor: Tensor) -> Origin:
        blame = self.modes[self.home].blame
        return self.trail.of(tensor) or blame.held_already(tensor, kinds_in(tensor))

    def _restore_buffers(self) -> None:
        if (backup := self.backups.pop(threading.get_ident(), None)) is not None:
            backup.restore()

    def fail(self, origin: Origin, outcome: str) -> NoReturn:
        origin.was_raised = True
        with _unobserved():
            # The error comes after the fault, which has had time to corrupt running statistics.
            self._restore_buffers()
            raise FloatingPointError(explain(self.model, origin, outcome))
