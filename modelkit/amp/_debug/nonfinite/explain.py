"""Put an origin into words."""

import torch
from torch import nn

from modelkit.amp._debug.nonfinite.fixes import fix_for
from modelkit.amp._debug.nonfinite.origins import Cause, Origin, Precision

_WHAT_TO_CHECK = {
    Cause.DATA: "Check the data, and whatever ran before the model.",
    Cause.STATE: "Check the last update and the checkpoint that it came from.",
    Cause.UNSEEN: "Either it was never filled, or a kernel from outside torch wrote that.",
}


def explain(model: nn.Module, origin: Origin, outcome: str) -> str:
    """One line on what happened and what to do, and one on what came of it and where to look."""
    place = f"Outside any call of {type(model).__name__}'s modules"
    place = str(origin.running[-1]) if origin.running else place
    line = f" The op ran at {origin.line}." if origin.op and origin.line else ""
    return f"{place}: {_event(origin)} {_advice(model, origin)}\n{outcome}{line}"


def _event(origin: Origin) -> str:
    kinds, op = " and ".join(sorted(origin.kinds)), _op(origin.op or "", origin.dtype)
    if origin.cause is Cause.CONSTANT:
        return f"{op} was given the constant {kinds}."
    if origin.cause is not Cause.COMPUTED:
        when = f" when {origin.op.lstrip('_')} read it" if origin.op else ""
        return f"{origin.holder} already held {kinds}{when} ({origin.dtype}, shape {origin.shape})."
    if origin.mask is not None:
        return f"{op} made NaN from inputs that held infinities from {_source(origin.mask)}."
    if origin.is_mask:
        return f"{op} made -inf from the zeros of a mask."
    if origin.largest_input is None:
        return f"{op} made {kinds}."
    size = f"The largest input magnitude is {origin.largest_input:.3g}."
    return f"{op} made {kinds} from finite inputs. {size}"


def _source(mask: Origin) -> str:
    return mask.holder or (f"{mask.op} in {mask.running[-1]}" if mask.running else str(mask.op))


def _advice(model: nn.Module, origin: Origin) -> str:
    if origin.is_mask:
        return "If that is a mask, leave the masked entries out of what follows."
    if origin.cause is not Cause.COMPUTED:
        return _WHAT_TO_CHECK[origin.cause]
    if origin.mask is not None:
        return "If that is a mask, look for a row that it hides entirely, or a 0 * inf."
    if origin.precision is None:
        return "Check that they are in the op's domain."
    return f"{_diagnosis(origin.precision)} {fix_for(model, origin.precision)}".rstrip()


def _diagnosis(precision: Precision) -> str:
    dtype = _short(precision.dtype)
    if precision.is_overflow:
        return f"This is an overflow: {dtype} ends at {torch.finfo(precision.dtype).max:.5g}."
    op = "a cast" if precision.first_op in ("_to_copy", "to") else precision.first_op.lstrip("_")
    return f"This is due to rounding: {op} lost a value in {dtype} that float32 keeps."


def _op(name: str, dtype: torch.dtype) -> str:
    if name == "_to_copy":
        return f"the cast to {_short(dtype)}"
    # torch runs softmax as _softmax.
    return f"{name.lstrip('_')} in {_short(dtype)}"


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
