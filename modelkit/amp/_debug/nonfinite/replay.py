"""Run ops again on copies, to learn whether another dtype or other inputs would have helped."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelkit._torch.operators import schema_of
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.tracking import Running
from modelkit.amp._debug.values import NAN, dense_parts, has_data, kinds_in, magnitude
from modelkit.amp._ops import tensors_in

Change = Callable[[Any], Any]
"""It is given each tensor, number, dtype and device among an op's arguments."""


def changed(change: Change, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([changed(change, item) for item in value])
    if type(value) is dict:
        return {key: changed(change, item) for key, item in value.items()}
    return change(value)


@dataclasses.dataclass(slots=True, eq=False)
class OpCall:
    """One call of an op, which can be run again."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    running: tuple[Running, ...] = ()
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    """What it returned, and then whatever else it wrote."""
    overwritten: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The id of each copy that `copy_arguments` made -> the tensor that the op then wrote to."""

    @property
    def name(self) -> str:
        return schema_of(self.op).name

    def is_by_product(self, index: int) -> bool:
        """Whether an output is unlike the op's result, as what it saves for backward is."""
        output = self.outputs[index]
        is_written = any(output is tensor for tensor in self.overwritten.values())
        return not is_written and output.shape != self.outputs[0].shape

    def written(self) -> list[Tensor]:
        """What the op declares that it writes, and the running statistics that it may update."""
        args, places = self.args, (*schema_of(self.op).written, *schema_of(self.op).statistics)
        return tensors_in(*(args[i] if i < len(args) else self.kwargs.get(k) for i, k in places))

    def copy_arguments(self, tensors: list[Tensor]) -> None:
        """Replace these arguments by copies, which keep their values when the op writes to them."""
        copies = {id(tensor): tensor.clone() for tensor in tensors if has_data(tensor)}
        self.overwritten = {id(copies[id(t)]): t for t in tensors if id(t) in copies}
        self.args, self.kwargs = changed(lambda v: copies.get(id(v), v), (self.args, self.kwargs))

    def original(self, argument: Tensor) -> Tensor:
        return self.overwritten.get(id(argument), argument)

    def replay(self, change: Change) -> list[Tensor] | None:
        """The `outputs` for changed arguments. None if the op cannot safely be run again."""
        schema, tensors = schema_of(self.op), tensors_in(*self.args, *self.kwargs.values())
        # An op from outside torch may have effects that it does not declare.
        is_pure = schema.namespace == "aten" and not schema.is_random
        if not is_pure or not all(has_data(tensor) or not tensor.numel() for tensor in tensors):
            return None
        try:
            again = OpCall(self.op, *changed(change, (self.args, self.kwargs)))
            again.copy_arguments(again.written())
            return outputs_of(self.op(*again.args, **again.kwargs), again.written())
        except RuntimeError:
            # Some kernels exist for only one dtype.
            return None

    def is_same_after(self, change: Change) -> bool:
        """Whether changed arguments are seen to give the very same outputs."""
        outputs = self.replay(change) if self.outputs else None
        return outputs is not None and all(
            a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
            for a, b in zip(outputs, self.outputs, strict=False)
        )


def outputs_of(result: Any, written: list[Tensor]) -> list[Tensor]:
    returned = tensors_in(result)
    return dense_parts(returned + [t for t in written if not any(t is r for r in returned)])


class DtypeFault(NamedTuple):
    """The evidence that a fault is due to its dtype: in a wider one, the result is finite."""

    dtype: torch.dtype
    is_overflow: bool
    """False if a value was rounded away, as 1e-8 is in float16."""
    bfloat16_helps: bool
    first_op: str
    """The name of the first op that needs the wider dtype."""
    running: tuple[Running, ...] | None
    """The modules that hold all ops from that one on. None if all those ran outside the model."""


def find_dtype_fault(
    call: OpCall, index: int, history: Iterable[OpCall], prepare: Change
) -> DtypeFault | None:
    """Try wider dtypes for `call`, whose output at `index` is not finite, and the ops before it.

    `prepare` is applied to the call's arguments first.
    """
    dtype = call.outputs[index].dtype
    if schema_of(call.op).is_random:
        # Dropout and its kin have no poles, so an infinity from them is an overflow.
        is_overflow = dtype == torch.float16 and kinds_in(call.outputs[index]) != NAN
        return _fault([call], dtype, True, True) if is_overflow else None

    def result(calls: list[OpCall], narrow: Any, wide: torch.dtype) -> Tensor | None:
        return _finite_result(calls, index, narrow, wide, prepare)

    chain = _leading_to(call, history)
    halves = [t.dtype for link in chain for t in link.outputs if t.dtype in HALF]
    for start in reversed(range(len(chain) if halves else 0)):
        if (wide := result(calls := chain[start:], HALF, torch.float32)) is not None:
            is_overflow = len(calls) == 1 and magnitude(wide) > torch.finfo(dtype).max
            in_bfloat16 = result(calls, [torch.float16], torch.bfloat16)
            return _fault(calls, halves[-1], is_overflow, in_bfloat16 is not None)
    wide = result([call], [dtype], torch.float64) if dtype.is_floating_point else None
    if wide is not None and magnitude(wide) > torch.finfo(dtype).max:
        return _fault([call], dtype, True, False)
    return None


def _fault(
    calls: list[OpCall], dtype: torch.dtype, is_overflow: bool, bfloat16_helps: bool
) -> DtypeFault:
    stacks = [call.running for call in calls if call.running]
    common = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*stacks, strict=False))
    running = tuple(level[0] for level in common) if stacks else None
    return DtypeFault(dtype, is_overflow, bfloat16_helps, calls[0].name, running)


def _leading_to(call: OpCall, history: Iterable[OpCall]) -> list[OpCall]:
    """The calls in `history` whose results `call` depends on, in their order, and then `call`."""
    chain: list[OpCall] = []
    needed: set[object] = set()
    for link in call, *reversed([c for c in history if not schema_of(c.op).is_random]):
        if link is call or any(t.untyped_storage() in needed for t in link.outputs):
            chain.insert(0, link)
            arguments = dense_parts(tensors_in(*link.args, *link.kwargs.values()))
            needed.update(tensor.untyped_storage() for tensor in arguments)
    return chain


def _finite_result(
    calls: list[OpCall], index: int, narrow: Any, wide: torch.dtype, prepare: Change
) -> Tensor | None:
    """An output of the last call, if it is finite with `wide` in place of the `narrow` dtypes."""
    replayed: dict[Any, Tensor] = {}
    # Some devices, such as MPS, have no float64.
    needs_cpu = wide == torch.float64

    def widen(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in narrow:
            return wide
        if not isinstance(value, Tensor):
            return torch.device("cpu") if needs_cpu and isinstance(value, torch.device) else value
        if (whole := replayed.get(value.untyped_storage())) is not None:
            return whole.as_strided(value.shape, value.stride(), value.storage_offset())
        value = value.cpu() if needs_cpu else value
        return value.to(wide) if value.dtype in narrow else value

    for call in calls[:-1]:
        for old, new in zip(call.outputs, call.replay(widen) or (), strict=False):
            # Later ops may read any view of the old tensor, so the new one gets its strides.
            if old.is_floating_point() and old.nbytes == old.untyped_storage().nbytes():
                laid_out = new.new_empty_strided(old.shape, old.stride()).copy_(new)
                replayed[old.untyped_storage()] = laid_out
    outputs = calls[-1].replay(lambda value: widen(prepare(value)))
    return None if outputs is None or kinds_in(outputs[index]) else outputs[index]
