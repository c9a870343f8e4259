"""Look at all that each op returns or writes, and put what is non-finite on the trail."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._torch.autograd import no_torch_function
from modelkit._torch.mixing import is_in_backward
from modelkit._torch.operators import OpMode, Schema, no_dispatch_modes, schema_of, starts_backward
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.nonfinite.blame import Blame
from modelkit.amp._debug.nonfinite.replay import OpCall, outputs_of
from modelkit.amp._debug.nonfinite.trail import Trail
from modelkit.amp._debug.tracking import CallStack
from modelkit.amp._debug.values import (
    FINITE,
    Kinds,
    checkable_parts,
    dense_parts,
    is_checkable,
    kinds_in,
)
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_UNINITIALISED |= {"new_empty_strided"}
# These take at most the shape, dtype and device of their first argument.
_IGNORE_FIRST = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", *_UNINITIALISED}
_IGNORE_FIRST |= {f"{fill}_like" for fill in ("zeros", "ones", "full", "rand", "randn")}
_IGNORE_FIRST |= {"new_zeros", "new_ones", "new_full"}
# Composite ops that hide no non-finite value of their parts. In inference mode, where they arrive
# whole, it saves time to look at the parts only if the result is non-finite.
_CHECKED_WHOLE = {"to", "linear", "matmul", "group_norm", "layer_norm", "softmax"}
_CHECKED_WHOLE |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
# After the result, these return only statistics for backward.
_ONE_RESULT = {"native_group_norm", "native_layer_norm"}


class Checking(OpMode):
    """A dispatch mode that checks the results of one thread's ops for NaN and infinity.

    It raises nothing itself. It calls `on_loss` when a result is read as a Python number, or when
    backward starts from it.
    """

    def __init__(
        self, model: nn.Module, stack: CallStack, trail: Trail, on_loss: Callable[..., None]
    ) -> None:
        super().__init__()
        self.stack, self.trail, self.on_loss = stack, trail, on_loss
        self.blame = Blame(model, trail)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_wrapper, types)):
            return NotImplemented
        kwargs, schema = kwargs or {}, schema_of(func)
        with no_torch_function():
            if schema.is_composite:
                is_simple = schema.name in _CHECKED_WHOLE and not kwargs
                if is_simple and (result := self._run_if_finite(func, args)) is not None:
                    return result
                tensors = tensors_in(*args, *kwargs.values())
                if self.can_decompose(func, tensors):
                    return self.decompose(func, args, kwargs, tensors)
            is_followed = self._is_followed(schema, args, kwargs)
            if is_followed is None:
                return self.run_whole(func, args, kwargs)
            return self._check(func, schema, args, kwargs, is_followed)

    def _run_if_finite(self, func: Any, args: tuple[Tensor, ...]) -> Tensor | None:
        """The result of a composite op, or None if it has to be run in its parts."""
        if not self.stack.running or self.trail.concerns(args):
            return None
        result: Tensor = func(*args)
        # A cast that has nothing to do returns its input.
        if result is args[0]:
            return result
        with no_dispatch_modes():
            if not is_ordinary(result) or (is_checkable(result) and kinds_in(result)):
                return None
        self.trail.followed.add(result.untyped_storage())
        if self.blame.history or result.dtype in HALF:
            self.blame.history.append(OpCall(func, args, {}, tuple(self.stack.running), [result]))
        return result

    def _is_followed(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> bool | None:
        """True for an op of the model or its loss, False for one on data, None for one to skip."""
        # A collective's result is not there yet when the op returns.
        if (schema.is_view and schema.name != "lift_fresh") or "c10d" in schema.namespace:
            return None
        if is_in_backward():
            # With create_graph, a gradient may become part of a loss, as a penalty does.
            may_be_used = torch.is_grad_enabled() and not (self.stack.running or schema.written)
            return False if may_be_used else None
        if self.stack.running:
            return True
        tensors = dense_parts(tensors_in(*args, *kwargs.values()))
        # Even with gradients off, an op on a weight may compute a penalty for the loss, so it is
        # followed. If that op also writes in place, it is a weight update, and is not.
        counts_weights = torch.is_grad_enabled() or not schema.written
        followed = self.trail.followed
        if any(
            (counts_weights and t.requires_grad) or t.untyped_storage() in followed for t in tensors
        ):
            if schema.name == "_local_scalar_dense":
                self.on_loss(args[0], "a number that was read from the model's results")
            elif schema.name == "ones_like" and starts_backward(args[0], kwargs):
                self.blame.history.clear()
                self.on_loss(args[0], "the loss")
            return True
        # Checking the updates of gradients and of averaged weights would copy them all.
        return None if schema.written and not self.trail.concerns(tensors) else False

    def _check(
        self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any], is_followed: bool
    ) -> Any:
        call, history = OpCall(func, args, kwargs, tuple(self.stack.running)), self.blame.history
        written = call.written() if schema.written or schema.statistics else []
        if written and schema.name not in _IGNORE_FIRST:
            with no_dispatch_modes():
                call.copy_arguments(checkable_parts(written))
        result = self.run_whole(func, args, kwargs)
        with no_dispatch_modes():
            outputs = outputs_of(result[0] if schema.name in _ONE_RESULT else result, written)
            if schema.name in _UNINITIALISED:
                self.trail.unfilled.update(output.untyped_storage() for output in outputs)
                return result
            call.outputs = outputs
            found = [kinds_in(output) if is_checkable(output) else FINITE for output in outputs]
            if any(found) or self.trail.concerns((*args, *kwargs.values())):
                self._follow(call, found, is_followed)
            for output in outputs if is_followed else ():
                self.trail.followed.add(output.untyped_storage())
        is_remembered = bool(outputs) and (bool(history) or outputs[0].dtype in HALF)
        # The remembered ops cannot be replayed once their inputs may have changed.
        if schema.written:
            history.clear()
        if is_remembered and schema.name not in _IGNORE_FIRST:
            history.append(call)
        return result

    def _follow(self, call: OpCall, found: list[Kinds], is_followed: bool) -> None:
        """Record an op that made or was given a non-finite value. `found` has each output's."""
        trail = self.trail
        # With beta=0, addmm and its kin never read their first argument either.
        ignores_first = call.name in _IGNORE_FIRST or call.kwargs.get("beta") == 0
        read = [*call.args[ignores_first:], *(v for k, v in call.kwargs.items() if k != "out")]
        # An op that overwrites a non-finite tensor, such as `zero_`, counts as having used it. An
        # op that takes only its shape, such as `ones_like(loss)`, does not.
        takes_only_shape = call.name in _IGNORE_FIRST and not call.name.endswith("_")
        arguments = tensors_in(*call.args[takes_only_shape:], *call.kwargs.values())
        given = trail.mark_read(dense_parts(map(call.original, arguments)))
        origins = [
            self.blame.origin_of(call, index, kinds, read, is_followed) if kinds else None
            for index, kinds in enumerate(found)
        ]
        if all(not origin or call.is_by_product(index) for index, origin in enumerate(origins)):
            self.blame.note_vanished(call, read)
            for source in given:
                # A comparison absorbs nothing: isnan(loss) does not make the loss finite.
                source.was_absorbed |= bool(call.outputs) and is_checkable(call.outputs[0])
                if is_followed and not source.is_mask:
                    trail.add_fault(source)
        for index, (output, origin) in enumerate(zip(call.outputs, origins, strict=True)):
            if origin is not None:
                is_result = is_followed and not call.is_by_product(index)
                trail.add(output, origin, is_in_model=bool(call.running), is_result=is_result)
            elif not found[index] and output.nbytes == output.untyped_storage().nbytes():
                trail.origins.pop(output.untyped_storage(), None)
