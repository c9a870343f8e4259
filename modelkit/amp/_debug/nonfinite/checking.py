"""Look at all that each op returns or writes, and put what is non-finite on the trail."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._torch.autograd import no_torch_function
from modelkit._torch.operators import (
    OpMode,
    Schema,
    is_in_backward,
    no_dispatch_modes,
    schema_of,
    starts_backward,
)
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.nonfinite.blame import Blame
from modelkit.amp._debug.nonfinite.buffers import Buffers
from modelkit.amp._debug.nonfinite.replay import Call, outputs_of, with_copies, writes
from modelkit.amp._debug.nonfinite.trail import Trail
from modelkit.amp._debug.nonfinite.values import (
    FINITE,
    Kinds,
    checkable_parts,
    dense_parts,
    is_checkable,
    kinds_in,
)
from modelkit.amp._debug.tracking import CallStack
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_UNINITIALISED |= {"new_empty_strided"}
# These take at most the shape, dtype and device of their first argument.
_IGNORE_FIRST = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", *_UNINITIALISED}
_IGNORE_FIRST |= {f"{fill}_like" for fill in ("zeros", "ones", "full", "rand", "randn")}
_IGNORE_FIRST |= {"new_zeros", "new_ones", "new_full"}
# Composite ops that hide no non-finite value of their parts. In inference mode, where they arrive
# whole, it saves time to look at the parts only if the result is non-finite.
_THIN = {"to", "linear", "matmul", "group_norm", "layer_norm", "softmax"}
_THIN |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
# After the result, these return only statistics for backward.
_ONE_RESULT = {"native_group_norm", "native_layer_norm"}


class Checking(OpMode):
    """The mode of one thread. It raises nothing itself, but shows `on_loss` each loss in use."""

    def __init__(
        self,
        model: nn.Module,
        stack: CallStack,
        trail: Trail,
        on_loss: Callable[[Tensor, str], None],
    ) -> None:
        super().__init__()
        self.stack, self.trail, self.on_loss = stack, trail, on_loss
        self.blame = Blame(model, trail)
        self.is_updating = False
        """Whether an optimiser's step is running."""
        self.buffers: Buffers | None = None
        """Those of the outermost running module, from before its call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_wrapper, types)):
            return NotImplemented
        kwargs, schema = kwargs or {}, schema_of(func)
        with no_torch_function():
            if schema.is_composite:
                is_thin = schema.name in _THIN and not (kwargs or self.trail.concerns(args))
                if is_thin and (result := self._run_if_finite(func, args)) is not None:
                    return result
                tensors = tensors_in(*args, *kwargs.values())
                if self.can_decompose(func, tensors):
                    return self.decompose(func, args, kwargs, tensors)
            is_view = schema.is_view and schema.name != "lift_fresh"
            # A collective's result is not there yet when the op returns.
            if is_view or "c10d" in schema.namespace:
                return self._run(func, schema, args, kwargs)
            if is_in_backward():
                # With create_graph, a gradient may become part of a loss, as a penalty does.
                if torch.is_grad_enabled() and not (self.stack.running or schema.written):
                    return self._check(func, schema, args, kwargs, is_followed=False)
                return self._run(func, schema, args, kwargs)
            if self.stack.running:
                return self._check(func, schema, args, kwargs, is_followed=True)
            if self.is_updating and not torch.is_grad_enabled():
                return self._run(func, schema, args, kwargs)
            return self._outside_model(func, schema, args, kwargs)

    def _run(self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        if not schema.calls_ops:
            return func(*args, **kwargs)
        return self.run_whole(func, args, kwargs, tensors_in(*args, *kwargs.values()))

    def _run_if_finite(self, func: Any, args: Sequence[Tensor]) -> Tensor | None:
        """The result of a thin op in the model, or None if the op has to be run in its parts."""
        running, history = self.stack.running, self.blame.history.calls
        if not running:
            return None
        result: Tensor = func(*args)
        # A cast that has nothing to do returns its input.
        if result is args[0]:
            return result
        with no_dispatch_modes():
            if not is_ordinary(result) or (is_checkable(result) and kinds_in(result)):
                return None
        self.trail.followed.add(result.untyped_storage())
        if history or result.dtype in HALF:
            history.append(Call(func, args, {}, [result], 1, tuple(running), True))
        return result

    def _outside_model(self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op on the model's results is part of a loss. Another may prepare data or a target."""
        tensors = dense_parts(tensors_in(*args, *kwargs.values()))
        # Without a gradient, an op on a weight may be a penalty. One in place is an update.
        counts_weights = torch.is_grad_enabled() or not schema.written
        is_followed = any(
            (counts_weights and t.requires_grad) or t.untyped_storage() in self.trail.followed
            for t in tensors
        )
        if is_followed and schema.name == "_local_scalar_dense":
            self.on_loss(args[0], "a number that was read from the model's results")
        elif is_followed and schema.name == "ones_like" and starts_backward(args[0], kwargs):
            self.blame.history.calls.clear()
            self.on_loss(args[0], "the loss")
        # Checking the updates of gradients and of averaged weights would copy them all.
        if schema.written and not (is_followed or self.trail.concerns(tensors)):
            return self._run(func, schema, args, kwargs)
        return self._check(func, schema, args, kwargs, is_followed)

    def _check(
        self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any], is_followed: bool
    ) -> Any:
        name, trail, history = schema.name, self.trail, self.blame.history.calls
        written: list[Tensor] = []
        copies: dict[int, Tensor] = {}
        old_args, old_kwargs = args, kwargs
        if schema.written or schema.statistics:
            written = writes(func, args, kwargs)
            # To replay the op, its arguments are needed as they are now.
            needed = [] if name in _IGNORE_FIRST else checkable_parts(written)
            with no_dispatch_modes():
                old_args, old_kwargs, copies = with_copies(args, kwargs, needed)
        result = self._run(func, schema, args, kwargs)
        with no_dispatch_modes():
            outputs = outputs_of(result[0] if name in _ONE_RESULT else result, written)
            if name in _UNINITIALISED:
                trail.unfilled.update(output.untyped_storage() for output in outputs)
                return result
            found = []
            for output in outputs:
                found.append(kinds_in(output) if is_checkable(output) else FINITE)
                if is_followed:
                    trail.followed.add(output.untyped_storage())
            has_findings = any(found) or trail.concerns((*args, *kwargs.values()))
            is_remembered = bool(outputs) and (bool(history) or outputs[0].dtype in HALF)
            if has_findings or is_remembered:
                returned = len(outputs_of(result, [])) if written else len(outputs)
                running = tuple(self.stack.running)
                call = Call(func, old_args, old_kwargs, outputs, returned, running, is_followed)
                if has_findings:
                    self._follow_values(call, found, written, copies)
                # The remembered ops cannot be replayed once their inputs may have changed.
                if schema.written:
                    history.clear()
                if is_remembered and name not in _IGNORE_FIRST:
                    history.append(call)
        return result

    def _follow_values(
        self, call: Call, found: list[Kinds], written: list[Tensor], copies: dict[int, Tensor]
    ) -> None:
        """`found` has what each output holds. `copies` has the earlier values of what it wrote."""
        trail, outputs = self.trail, call.outputs
        originals = {id(copies[id(t)]): t for t in written if id(t) in copies}
        read = [*(call.args[1:] if call.name in _IGNORE_FIRST else call.args)]
        read += [value for key, value in call.kwargs.items() if key != "out"]
        arguments = trail.read(originals.get(id(t), t) for t in dense_parts(tensors_in(*read)))
        trail.read(dense_parts(written))
        unread = call.args[0] if call.name in _IGNORE_FIRST else call.kwargs.get("out")
        for tensor in dense_parts(tensors_in(unread)):
            if ignored := trail.of(originals.get(id(tensor), tensor)):
                ignored.origin.was_ignored = True
        if call.is_followed:
            trail.note_faults(arguments)
        findings = [
            self.blame.finding_for(call, index, kinds, read, originals) if kinds else None
            for index, kinds in enumerate(found)
        ]
        is_finite = all(not f or call.is_by_product(index) for index, f in enumerate(findings))
        if is_finite:
            self.blame.note_use(call, read, originals)
        for index, (output, finding) in enumerate(zip(outputs, findings, strict=True)):
            is_whole = output.nbytes == output.untyped_storage().nbytes()
            if finding is not None:
                finding.is_by_product = call.is_by_product(index)
                finding.is_in_model = bool(call.running)
                finding.is_followed = call.is_followed
                trail.add(output, finding)
            elif not found[index] and id(output) in copies and is_whole:
                trail.findings.pop(output.untyped_storage(), None)
        # A comparison is no result: isnan(loss) does not make the loss finite.
        if is_finite and outputs and is_checkable(outputs[0]):
            trail.absorb(arguments)
