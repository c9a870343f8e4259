"""Decide whether an op made the non-finite values in its result, or where it got them from."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._torch.operators import is_caller_autocasting
from modelkit.amp._autocast import autocast_devices
from modelkit.amp._debug.nonfinite.names import lies_in, member_name, named_inputs, positional_names
from modelkit.amp._debug.nonfinite.origins import Cause, Origin, Precision
from modelkit.amp._debug.nonfinite.replay import Call, Change, History
from modelkit.amp._debug.nonfinite.trail import Finding, Trail
from modelkit.amp._debug.nonfinite.values import (
    MINUS_INF,
    NAN,
    Kinds,
    checkable_parts,
    is_indicator,
    kinds_among,
    kinds_in,
    magnitude,
)
from modelkit.amp._debug.tracking import Running
from modelkit.amp._ops import tensors_in

# These write part of a tensor without reading it. A cache may hold anything in the other parts.
_OVERWRITE_PART = {"index_put", "_index_put_impl", "index_copy", "scatter", "masked_scatter"}
# These put values in place and do no arithmetic on them.
_MOVES = {"full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "index_fill"}
_MOVES |= {"where", "constant_pad_nd", "triu", "tril", "cat", "stack", "repeat", "flip", "roll"}
_MOVES |= {"clone", "copy", "_to_copy", "index", "index_select", "gather", *_OVERWRITE_PART}


class _Source(NamedTuple):
    """A non-finite argument of an op."""

    value: Tensor | float
    kinds: Kinds
    """Those in the view that the op reads."""
    finding: Finding


class Blame:
    """The judge of one thread's ops."""

    def __init__(self, model: nn.Module, trail: Trail) -> None:
        self.model, self.trail, self.history = model, trail, History()
        self.had_autocast = False
        """Whether autocast was on when the model was called. The model may have turned it off."""
        self.names: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What `member_name` said of each storage during this call of the model."""
        self.inputs: list[tuple[str, Tensor]] = []
        self.unnamed: list[tuple[Origin, weakref.ref[Any]]] = []
        """The origins in this call whose tensors may be among its inputs, with their storages."""

    def start_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.had_autocast = bool(autocast_devices())
        self.names.clear()
        self.history.calls.clear()
        self.inputs = list(named_inputs(zip(positional_names(module), args, strict=False)))

    def end_call(self, kwargs: dict[str, Any]) -> None:
        """Name the inputs that were non-finite. Only now does torch show a call's keywords."""
        inputs = [*self.inputs, *named_inputs(kwargs.items())] if self.unnamed else []
        for origin, storage in self.unnamed:
            if name := next((name for name, tensor in inputs if lies_in(tensor, storage())), None):
                origin.cause, origin.holder = Cause.DATA, f"the input {name}"
        self.inputs, self.unnamed = [], []

    def finding_for(
        self, call: Call, index: int, kinds: Kinds, read: list[Any], originals: dict[int, Tensor]
    ) -> Finding | None:
        """For an output of `call` that holds `kinds`. None if there is nothing to remember.

        `read` has the arguments that the op reads. `originals` gives, by the id of a copy among
        them, the tensor that the op has since overwritten.
        """
        output, action = call.outputs[index], call.name.removesuffix("_")
        if action == "lift_fresh":
            return _converted(call, output, kinds)
        if (sources := self._sources(call, output, read, originals)) is None:
            return None
        is_update = action in _OVERWRITE_PART and id(read[0]) in originals
        if is_update and sources and sources[0].value is read[0] and not self.trail.of(output):
            del sources[0]
            if not sources:
                return None
        has_fault = any(not source.finding.origin.is_mask for source in sources)
        # With beta=0, addmm never reads its first argument, whatever that holds.
        if not sources or (has_fault and call.is_same_after(_without(sources))):
            origin = Origin(Cause.COMPUTED, call.name, call.running, output.dtype, kinds)
            origin.is_mask = action == "log" and kinds == MINUS_INF and is_indicator(read[0])
            # CTC's table for backward, for one, holds minus infinity in every healthy step.
            if not (origin.is_mask or call.is_by_product(index)):
                self._diagnose(origin, call, index, read, lambda value: value)
            return Finding(origin, kinds, output.dtype, output.shape)
        sources = self._without_bystanders(call, index, sources)
        origin = sources[0].finding.origin
        new_kinds = kinds.difference(*(source.kinds for source in sources))
        # An overflow may hide among a mask's own infinities.
        if origin.is_mask and (new_kinds or output.dtype == torch.float16):
            unmasked = call.replay(_without(sources))
            if unmasked is not None and (own_kinds := kinds_in(unmasked[index])):
                origin = Origin(Cause.COMPUTED, call.name, call.running, output.dtype, own_kinds)
                self._diagnose(origin, call, index, read, _without(sources))
            elif new_kinds == NAN:
                origin = Origin(
                    Cause.COMPUTED, call.name, call.running, output.dtype, NAN, mask=origin
                )
        is_moved = action in _MOVES and all(source.finding.is_verbatim for source in sources)
        finding = Finding(origin, kinds, output.dtype, output.shape, is_moved and origin.is_mask)
        finding.parents = [source.finding for source in sources]
        return finding

    def note_use(self, call: Call, read: list[Any], originals: dict[int, Tensor]) -> None:
        """For an op with a finite result: find out whether the overflows that it got mattered."""
        for tensor in checkable_parts(tensors_in(*read)):
            finding = self.trail.of(originals.get(id(tensor), tensor))
            if finding and (origin := finding.origin).is_overflow and not origin.was_used:
                origin.was_used = not call.is_same_after(_without([_Source(tensor, NAN, finding)]))
                origin.was_ignored |= not origin.was_used

    def held_already(
        self, tensor: Tensor, kinds: Kinds, op: str | None, running: Sequence[Running]
    ) -> Finding:
        """For non-finite values that no watched op made."""
        storage = tensor.untyped_storage()
        if storage not in self.names:
            self.names[storage] = member_name(tensor, self.model, running)
        role, name = self.names[storage]
        cause = Cause.STATE if role else Cause.DATA
        origin = Origin(cause, op, tuple(running), tensor.dtype, kinds, shape=tuple(tensor.shape))
        origin.is_mask = kinds == MINUS_INF and role != "weight"
        origin.holder = f"the {role} {name}" if role else "a tensor from outside the model"
        if not role and storage in self.trail.unfilled:
            origin.cause, origin.holder = Cause.UNSEEN, "a tensor from torch.empty"
        if not role and running:
            self.unnamed.append((origin, weakref.ref(storage)))
        return Finding(origin, kinds, tensor.dtype, tensor.shape)

    def _sources(
        self, call: Call, output: Tensor, read: list[Any], originals: dict[int, Tensor]
    ) -> list[_Source] | None:
        """None if one is of no concern yet, as a gradient that GradScaler let overflow is."""
        sources = []
        for tensor in checkable_parts(tensors_in(*read)):
            if kinds := kinds_in(tensor):
                original = originals.get(id(tensor), tensor)
                finding = self.trail.of(original)
                if finding is None and not call.is_followed:
                    return None
                if finding is not None and finding.is_verbatim and not finding.shape:
                    # torch makes a tensor of a number first. The user knows only the op it goes to.
                    finding = _constant(call, output, kinds)
                elif finding is None or (call.running and _is_data(finding)):
                    finding = self.held_already(original, kinds, call.name, call.running)
                sources.append(_Source(tensor, kinds, finding))
        for value in read:
            if isinstance(value, float) and (kinds := kinds_among(value)):
                sources.append(_Source(value, kinds, _constant(call, output, kinds)))
        return sources

    def _without_bystanders(self, call: Call, index: int, sources: list[_Source]) -> list[_Source]:
        """The sources, with the one to blame first, less faults that the op discards.

        `where` discards one in its other branch.
        """
        suspects = sorted(sources, key=_order_of_blame)
        while not (first := suspects[0].finding.origin).is_mask:
            others = [source for source in suspects if source.finding.origin is not first]
            if not others or call.stays_nonfinite(index, _without(others)):
                break
            self.trail.absorb([s.finding for s in suspects if s.finding.origin is first])
            suspects = others
        return suspects

    def _diagnose(
        self, origin: Origin, call: Call, index: int, read: list[Any], prepare: Change
    ) -> None:
        """Add to the origin what only the op's tensors can tell, while they are still there."""
        inputs = checkable_parts(tensors_in(*read))
        origin.largest_input = max(map(magnitude, inputs), default=None)
        if (cure := self.history.cure_for(call, index, prepare)) is None:
            return
        device = call.outputs[index].device
        stacks = [link.running for link in cure.since if link.running]
        levels = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*stacks, strict=False))
        origin.precision = Precision(
            cure.narrow,
            cure.is_overflow,
            first_op=cure.since[0].name,
            running=tuple(level[0] for level in levels),
            is_in_model=bool(stacks),
            bfloat16_helps=cure.bfloat16_helps,
            has_autocast=self.had_autocast or is_caller_autocasting(device),
        )


def _is_data(finding: Finding) -> bool:
    """Whether it was loaded or written before the model ran. Then its name there says the most."""
    return not finding.is_followed and finding.origin.cause is not Cause.COMPUTED


def _order_of_blame(source: _Source) -> tuple[bool, bool]:
    """Masks sort last. Just before them comes -inf, which may be a mask of -1e9 cast to float16."""
    origin = source.finding.origin
    return origin.is_mask, origin.kinds == MINUS_INF


def _without(sources: list[_Source]) -> Change:
    """The change to an op's arguments that puts ones in place of these non-finite values."""

    def change(value: Any) -> Any:
        if not any(value is source.value for source in sources):
            return value
        return torch.where(value.isfinite(), value, 1) if isinstance(value, Tensor) else 1.0

    return change


def _constant(call: Call, output: Tensor, kinds: Kinds) -> Finding:
    origin = Origin(Cause.CONSTANT, call.name, call.running, output.dtype, kinds, is_mask=True)
    return Finding(origin, kinds, output.dtype, torch.Size(), is_verbatim=True)


def _converted(call: Call, output: Tensor, kinds: Kinds) -> Finding:
    """For what `torch.tensor`, `as_tensor` or `from_numpy` made. One number is a constant."""
    if not output.dim():
        return _constant(call, output, kinds)
    origin = Origin(Cause.DATA, "as_tensor", call.running, output.dtype, kinds, kinds == MINUS_INF)
    origin.holder, origin.shape = "a list or an array", tuple(output.shape)
    return Finding(origin, kinds, output.dtype, output.shape)
