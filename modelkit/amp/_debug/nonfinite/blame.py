"""Decide whether an op made the non-finite values in its result, or where it got them from."""

import collections
import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.walk import walk
from modelkit._torch.operators import is_caller_autocasting
from modelkit.amp._autocast import autocast_devices
from modelkit.amp._debug.nonfinite import names
from modelkit.amp._debug.nonfinite.replay import Change, OpCall, find_dtype_fault
from modelkit.amp._debug.nonfinite.trail import Origin, Trail, calling_line
from modelkit.amp._debug.values import (
    MINUS_INF,
    NAN,
    Kinds,
    checkable_parts,
    kinds_among,
    kinds_in,
    magnitude,
)
from modelkit.amp._ops import tensors_in

_HISTORY_LENGTH = 8
"""How far back to look for the rounding that led to a fault. These ops' tensors stay alive."""
# These write part of a tensor without reading it. A cache may hold anything in the other parts.
_OVERWRITE_PART = {"index_put", "_index_put_impl", "index_copy", "scatter", "masked_scatter"}
# These put values in place and do no arithmetic on them, so padding stays padding.
_MOVES = {"full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "index_fill"}
_MOVES |= {"where", "constant_pad_nd", "triu", "tril", "cat", "stack", "repeat", "flip", "roll"}
_MOVES |= {"clone", "copy", "_to_copy", "index", "index_select", "gather", *_OVERWRITE_PART}

_CHECK_DATA = "Check the data, and whatever ran before the model."
_CHECK_STATE = "Check the last update and the checkpoint that it came from."
_CHECK_UNFILLED = "Either it was never filled, or a kernel from outside torch wrote that."
_LEAVE_OUT = "If that is a mask, leave the masked entries out of what follows."
_FIND_ROW = "If that is a mask, look for a row that it hides entirely, or a 0 * inf."


class _Source(NamedTuple):
    """A non-finite argument of an op."""

    value: Tensor | float
    kinds: Kinds
    """Those in the view that the op reads."""
    origin: Origin


class Blame:
    """Finds the origins for one thread's ops."""

    def __init__(self, model: nn.Module, trail: Trail) -> None:
        self.model, self.trail = model, trail
        self.history: collections.deque[OpCall] = collections.deque(maxlen=_HISTORY_LENGTH)
        """The last few ops, since the thread began to compute in half precision."""
        self.had_autocast = False
        """Whether autocast was on when the model was called. The model may have turned it off."""
        self.member_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.inputs: list[tuple[str, Tensor]] = []
        self.unnamed: list[tuple[Origin, weakref.ref[Any]]] = []
        """The origins in this call whose tensors may be among its inputs, with their storages."""

    def start_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.had_autocast = bool(autocast_devices())
        self.member_names.clear()
        self.history.clear()
        positional = zip(names.positional_names(module), args, strict=False)
        self.inputs = list(names.named_inputs(positional))

    def end_call(self, kwargs: dict[str, Any]) -> None:
        """Name the inputs that were non-finite. Only now does torch show a call's keywords."""
        inputs = [*self.inputs, *names.named_inputs(kwargs.items())] if self.unnamed else []
        for origin, storage in self.unnamed:
            if name := names.name_among(inputs, storage()):
                origin.subject, origin.hint = name, _CHECK_DATA
        self.inputs, self.unnamed = [], []

    def origin_of(
        self, call: OpCall, index: int, kinds: Kinds, read: list[Any], is_followed: bool
    ) -> Origin | None:
        """Find the origin of the non-finite `kinds` in output number `index` of `call`.

        `read` has the arguments that the op reads. `is_followed` is true for an op of the model or
        its loss. Return None if there is nothing to record.
        """
        output, action = call.outputs[index], call.name.removesuffix("_")
        if action == "lift_fresh":
            # That is torch.tensor, as_tensor or from_numpy.
            if output.dim():
                return _held("a list or an array", output, kinds, call)
            return _constant(call, kinds)
        tensors = [(t, held) for t in checkable_parts(tensors_in(*read)) if (held := kinds_in(t))]
        if not is_followed and not all(self.trail.of(call.original(t)) for t, _ in tensors):
            # Such as a gradient that GradScaler let overflow. It counts once the model reads it.
            return None
        sources = [_Source(t, held, self._source_of(t, held, call)) for t, held in tensors]
        for value in read:
            if isinstance(value, float) and (held := kinds_among(value)):
                sources.append(_Source(value, held, _constant(call, held)))
        # The rest of an unfilled cache is not the fault of an op that writes one part of it.
        is_update = action in _OVERWRITE_PART and id(read[0]) in call.overwritten
        if is_update and sources and sources[0].value is read[0] and not self.trail.of(output):
            return self._passed_on(call, index, kinds, read, sources[1:]) if sources[1:] else None
        if sources:
            return self._passed_on(call, index, kinds, read, sources)
        if action == "log" and kinds == MINUS_INF and _is_indicator(read[0]):
            return _constant(call, kinds)
        return self._computed(call, index, kinds, read, [])

    def note_vanished(self, call: OpCall, read: list[Any]) -> None:
        """Set `has_vanished` on each overflowed input that affected an op's finite result."""
        for tensor in checkable_parts(tensors_in(*read)):
            origin = self.trail.of(call.original(tensor))
            if origin and origin.dtype_fault and origin.dtype_fault.is_overflow:
                without = _without([_Source(tensor, origin.kinds, origin)])
                origin.has_vanished = origin.has_vanished or not call.is_same_after(without)

    def held_already(self, tensor: Tensor, kinds: Kinds, reader: OpCall | None = None) -> Origin:
        """Make the origin for non-finite values that no watched op made, as in a weight."""
        storage, running = tensor.untyped_storage(), reader.running if reader else ()
        if storage not in self.member_names:
            # A DataParallel replica is not in the model, but it is running.
            modules = itertools.chain(reversed(running), walk(self.model, unwrap=True))
            self.member_names[storage] = names.name_among(names.named_members(modules), storage)
        origin = _held("a tensor from outside the model", tensor, kinds, reader)
        if name := self.member_names[storage]:
            origin.subject, origin.hint = name, _CHECK_STATE
            origin.is_mask &= not name.startswith("the weight")
            return origin
        if storage in self.trail.unfilled:
            origin.subject, origin.hint = "a tensor from torch.empty", _CHECK_UNFILLED
        if running:
            self.unnamed.append((origin, weakref.ref(storage)))
        return origin

    def _source_of(self, argument: Tensor, kinds: Kinds, call: OpCall) -> Origin:
        tensor = call.original(argument)
        if (origin := self.trail.of(tensor)) is None:
            return self.held_already(tensor, kinds, call)
        # Data that was loaded inside the block is better known by its name as an input.
        is_data = not (origin.is_computed or tensor.untyped_storage() in self.trail.followed)
        return self.held_already(tensor, kinds, call) if is_data and call.running else origin

    def _passed_on(
        self, call: OpCall, index: int, kinds: Kinds, read: list[Any], sources: list[_Source]
    ) -> Origin:
        """The origin for an op that was given non-finite values."""
        # Masks sort last. Before them comes -inf, which may be a mask of -1e9 cast to float16.
        sources.sort(key=lambda source: (source.origin.is_mask, source.origin.kinds == MINUS_INF))
        while not (first := sources[0].origin).is_mask:
            others = [source for source in sources if source.origin is not first]
            alone = call.replay(_without(others)) if others else None
            if alone is None or kinds_in(alone[index]):
                return first
            # The op discards this fault, as `where` does with its other branch.
            first.was_absorbed, sources = True, others
        output = call.outputs[index]
        # An overflow may hide among a mask's own infinities.
        if output.dtype == torch.float16 or kinds.difference(*(s.kinds for s in sources)):
            unmasked = call.replay(_without(sources))
            if unmasked is not None and (own_kinds := kinds_in(unmasked[index])):
                return self._computed(call, index, own_kinds, read, sources)
        if call.name.removesuffix("_") in _MOVES or (kinds == MINUS_INF and output.numel() > 1):
            return first
        event = f"made {_words(kinds)} from inputs that held {_words(first.kinds)}."
        is_new_nan = kinds == NAN and first.kinds != NAN
        origin = _from_op(call, output, kinds, event, _FIND_ROW if is_new_nan else _LEAVE_OUT)
        origin.mask = first
        return origin

    def _computed(
        self, call: OpCall, index: int, kinds: Kinds, read: list[Any], masks: list[_Source]
    ) -> Origin:
        """The origin for an op that made `kinds` by itself, even without these `masks`."""
        output, event = call.outputs[index], f"made {_words(kinds)}."
        if inputs := checkable_parts(tensors_in(*read)):
            largest = f"The largest input magnitude is {max(map(magnitude, inputs)):.3g}."
            event = f"made {_words(kinds)} from finite inputs. {largest}"
        origin = _from_op(call, output, kinds, event, "Check that they are in the op's domain.")
        if not call.is_by_product(index):
            origin.dtype_fault = find_dtype_fault(call, index, self.history, _without(masks))
        origin.has_autocast = self.had_autocast or is_caller_autocasting(output.device)
        return origin


def _is_indicator(tensor: Tensor) -> bool:
    """Whether it holds ones and otherwise only zeros, so that its logarithm is a mask."""
    ones = tensor == 1
    return bool(ones.any() and (ones | (tensor == 0)).all())


def _without(sources: list[_Source]) -> Change:
    """The change to an op's arguments that puts ones in place of these non-finite values."""

    def change(value: Any) -> Any:
        if not any(value is source.value for source in sources):
            return value
        return torch.where(value.isfinite(), value, 1) if isinstance(value, Tensor) else 1.0

    return change


def _words(kinds: Kinds) -> str:
    return " and ".join(sorted(kinds))


def _from_op(call: OpCall, output: Tensor, kinds: Kinds, event: str, hint: str) -> Origin:
    # torch runs softmax as _softmax.
    op = "the cast to" if call.name == "_to_copy" else f"{call.name.lstrip('_')} in"
    subject = f"{op} {str(output.dtype).removeprefix('torch.')}"
    return Origin(call.running, calling_line(), kinds, subject, event, hint, is_computed=True)


def _held(subject: str, tensor: Tensor, kinds: Kinds, reader: OpCall | None) -> Origin:
    op = reader and ("as_tensor" if reader.name == "lift_fresh" else reader.name.lstrip("_"))
    when = f" when {op} read it" if op else ""
    event = f"already held {_words(kinds)}{when} ({tensor.dtype}, shape {tuple(tensor.shape)})."
    running, line = (reader.running, calling_line()) if reader else ((), None)
    return Origin(running, line, kinds, subject, event, _CHECK_DATA, is_mask=kinds == MINUS_INF)


def _constant(call: OpCall, kinds: Kinds) -> Origin:
    op = "torch.tensor" if call.name in ("lift_fresh", "scalar_tensor") else call.name
    event = f"wrote the constant {_words(kinds)}."
    return Origin(call.running, calling_line(), kinds, op, event, _LEAVE_OUT, is_mask=True)
