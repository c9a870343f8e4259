"""Run ops again on copies, to learn whether another dtype or other inputs would have helped."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelkit._torch.operators import is_virtual_zero, schema_of
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.nonfinite.values import dense_parts, is_checkable, kinds_in, magnitude
from modelkit.amp._debug.tracking import Running
from modelkit.amp._ops import is_ordinary, tensors_in

Change = Callable[[Any], Any]
"""It is given each tensor, number and dtype among an op's arguments."""
HISTORY_LENGTH = 8
"""How far back to look for the rounding that led to a fault. These ops' tensors stay alive."""


def each(change: Change, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([each(change, item) for item in value])
    if type(value) is dict:
        return {key: each(change, item) for key, item in value.items()}
    return change(value)


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """An op that has run. In its arguments, a copy from beforehand stands for what it wrote."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    """What it returned, and then whatever else it wrote."""
    returned: int
    """How many of those it returned."""
    running: tuple[Running, ...]
    is_followed: bool
    """Whether it ran in the model, or on what came from there."""

    @property
    def name(self) -> str:
        return schema_of(self.op).name

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(*self.args, *self.kwargs.values())

    def is_by_product(self, index: int) -> bool:
        """Whether an output is unlike the op's result, as what it saves for backward is."""
        is_written = index >= self.returned
        return not is_written and self.outputs[index].shape != self.outputs[0].shape

    def replay(self, change: Change) -> list[Tensor] | None:
        """The `outputs` for changed arguments. None if the op cannot safely be run again."""
        schema = schema_of(self.op)
        # An op from outside torch may have effects that it does not declare.
        if schema.is_random or schema.namespace != "aten" or not all(map(_has_data, self.tensors)):
            return None
        try:
            args, kwargs = each(change, (self.args, self.kwargs))
            args, kwargs, _ = with_copies(args, kwargs, writes(self.op, args, kwargs))
            return outputs_of(self.op(*args, **kwargs), writes(self.op, args, kwargs))
        except RuntimeError:
            # Some kernels exist for only one dtype.
            return None

    def stays_nonfinite(self, index: int, change: Change) -> bool:
        """Whether one of the outputs is non-finite for changed arguments too, or may be."""
        outputs = self.replay(change)
        return outputs is None or bool(kinds_in(outputs[index]))

    def is_same_after(self, change: Change) -> bool:
        """Whether changed arguments are seen to give the very same outputs."""
        outputs = self.replay(change) if self.outputs else None
        return outputs is not None and all(map(_is_same, outputs, self.outputs))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _has_data(tensor: Tensor) -> bool:
    if not is_ordinary(tensor) or is_virtual_zero(tensor):
        return False
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


def writes(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What the op declares that it writes, and the running statistics that it may update."""
    places = (*schema_of(op).written, *schema_of(op).statistics)
    return tensors_in(*(args[i] if i < len(args) else kwargs.get(name) for i, name in places))


def outputs_of(result: Any, written: list[Tensor]) -> list[Tensor]:
    returned = tensors_in(result)
    return dense_parts(returned + [t for t in written if not any(t is r for r in returned)])


def with_copies(
    args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[Any, dict[str, Any], dict[int, Tensor]]:
    """The arguments with copies of `tensors`, and each copy by the id of its original."""
    copies = {id(tensor): tensor.clone() for tensor in tensors if _has_data(tensor)}
    args, kwargs = each(lambda value: copies.get(id(value), value), (args, kwargs))
    return args, kwargs, copies


class Cure(NamedTuple):
    """The evidence that a fault is due to its dtype: in a wider one, the result is finite."""

    since: tuple[Call, ...]
    """The ops that have to run in the wider dtype. The faulty one is the last."""
    narrow: torch.dtype
    is_overflow: bool
    """False if a value was rounded away, as 1e-8 is in float16."""
    bfloat16_helps: bool


class History:
    """The last few ops of one thread, since it began to compute in half precision."""

    def __init__(self) -> None:
        self.calls: collections.deque[Call] = collections.deque(maxlen=HISTORY_LENGTH)

    def cure_for(self, call: Call, index: int, prepare: Change) -> Cure | None:
        """`index` is that of the faulty output. `prepare` is applied to the call's arguments."""
        dtype = call.outputs[index].dtype
        if schema_of(call.op).is_random:
            # Dropout and its kin have no poles, so an infinity from them is an overflow.
            is_overflow = dtype == torch.float16 and "NaN" not in kinds_in(call.outputs[index])
            return Cure((call,), dtype, True, True) if is_overflow else None

        def result(chain: list[Call], narrow: Any, wide: torch.dtype) -> Tensor | None:
            return _finite_result(chain, index, narrow, wide, prepare)

        chain = self._leading_to(call)
        halves = [t.dtype for link in chain for t in link.outputs if t.dtype in HALF]
        helps_alone = dtype in HALF and result([call], HALF, torch.float32) is not None
        if helps_alone or (halves and result(chain, HALF, torch.float32) is not None):
            for start in reversed(range(len(chain))):
                if (wide := result(chain[start:], HALF, torch.float32)) is not None:
                    narrow, since = halves[-1], chain[start:]
                    is_overflow = len(since) == 1 and magnitude(wide) > torch.finfo(dtype).max
                    in_bfloat16 = result(since, [torch.float16], torch.bfloat16)
                    return Cure(tuple(since), narrow, is_overflow, in_bfloat16 is not None)
        wide = result([call], [dtype], torch.float64) if dtype.is_floating_point else None
        if wide is not None and magnitude(wide) > torch.finfo(dtype).max:
            return Cure((call,), dtype, True, False)
        return None

    def _leading_to(self, call: Call) -> list[Call]:
        """The remembered ops whose results `call` depends on, in their order, and then `call`."""
        chain: list[Call] = []
        needed = set()
        for link in (call, *reversed(self.calls)):
            if link is call or any(t.untyped_storage() in needed for t in link.outputs):
                if link is not call and schema_of(link.op).is_random:
                    continue
                chain.insert(0, link)
                needed |= {tensor.untyped_storage() for tensor in dense_parts(link.tensors)}
        return chain


def _finite_result(
    chain: list[Call], index: int, narrow: Any, wide: torch.dtype, prepare: Change
) -> Tensor | None:
    """An output of the last op, if it is finite with `wide` in place of the `narrow` dtypes."""
    replayed: dict[Any, Tensor] = {}

    def widen(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return wide if value in narrow else value
        if not isinstance(value, Tensor):
            return value
        if (whole := replayed.get(value.untyped_storage())) is not None:
            return whole.as_strided(value.shape, value.stride(), value.storage_offset())
        return value.to(wide) if value.dtype in narrow else value

    for link in chain[:-1]:
        for old, new in zip(link.outputs, link.replay(widen) or (), strict=False):
            # Later ops may read any view of the old tensor, so the new one gets its layout.
            if is_checkable(old) and old.nbytes == old.untyped_storage().nbytes():
                laid_out = new.new_empty_strided(old.shape, old.stride()).copy_(new)
                replayed[old.untyped_storage()] = laid_out
    outputs = chain[-1].replay(lambda value: widen(prepare(value)))
    return None if outputs is None or kinds_in(outputs[index]) else outputs[index]
