"""Say where a non-finite value arose or came from, and what to do about it."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors, map_tensors
from modelkit.amp._debug.calls import optimize_call
from modelkit.amp._debug.nonfinite.values import Range, Ranges, magnitude, range_of
from modelkit.amp._debug.tracking import Running
from modelkit.amp._ops import is_ordinary, tensors_in

_SINGULAR = ("div", "log", "reciprocal", "rsqrt")


def _place(model: nn.Module, running: list[Running]) -> str:
    return str(running[-1]) if running else f"Outside any call of {type(model).__name__}'s modules"


def describe_new(
    model: nn.Module,
    running: list[Running],
    op: str,
    output: Tensor,
    kinds: set[str],
    inputs: Ranges,
    masks: list[str],
    call: Any,
) -> str:
    """`call` is the op and its arguments, or None if it has overwritten one."""
    dtype = str(output.dtype).removeprefix("torch.")
    what = f"the cast to {dtype}" if op == "_to_copy" else f"{op} in {dtype}"
    sizes = [max(map(abs, span)) if not span.kinds else magnitude(t) for t, span in inputs]
    message = f"{_place(model, running)}: {what} made {' and '.join(sorted(kinds))} from "
    message += f"inputs that held infinities from {masks[0]}." if masks else "finite inputs."
    if sizes:
        message += f" The largest input magnitude is {max(sizes):.3g}."
    if output.dtype == torch.float16 and _is_overflow(op, kinds, call):
        fix = "Autocast to torch.bfloat16, or turn autocast off around this op."
        if running and running[-1].name:
            advised = optimize_call(model, float32=running[-1].name)
            fix = f"Call {advised}, or autocast to torch.bfloat16."
        return f"{message} This is an overflow: float16 ends at 65504. {fix}"
    if masks:
        return f"{message} If that is a mask, look for a row that it hides entirely, or a 0 * inf."
    return f"{message} Check that they are in the op's domain: more range would not help."


def _is_overflow(op: str, kinds: set[str], call: Any) -> bool:
    """Whether the op would have done better in float32."""
    if call is None:
        return "NaN" not in kinds and not op.startswith(_SINGULAR)
    if op == "_to_copy":
        return True
    func, args, kwargs = call
    args, kwargs = map_tensors(
        lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor, (args, kwargs)
    )
    try:
        wide = tensors_in(func(*args, **kwargs))[0]
    except RuntimeError:
        # Some fused kernels exist only for half precision.
        return True
    found = range_of(wide).kinds
    return "NaN" not in found and not kinds <= found


def describe_old(
    model: nn.Module, running: list[Running], op: str, origin: str, tensor: Tensor, span: Range
) -> str:
    fix = "Check the data, and whatever ran before the model."
    if not origin.startswith(("the input", "a tensor")):
        fix = "Check the last update and the checkpoint that it came from."
    return (
        f"{_place(model, running)}: {origin} already held {' and '.join(sorted(span.kinds))} when "
        f"{op} read it ({tensor.dtype}, shape {tuple(tensor.shape)}). {fix}"
    )


def name_of(tensor: Tensor, model: nn.Module, running: list[Running]) -> str:
    """What a user would call a tensor that the forward pass did not make."""
    storage = tensor.untyped_storage()
    for name, candidate in _candidates(model, running):
        if is_ordinary(candidate) and candidate.untyped_storage() is storage:
            return name
    return "a tensor from outside the model"


def _candidates(model: nn.Module, running: list[Running]) -> Iterator[tuple[str, Tensor]]:
    kinds = {"weight": own_parameters, "buffer": own_buffers, "attribute": own_attributes}
    # A replica is not in the model, but it is running.
    for path, module in [*reversed(running), *walk(model, unwrap=True)]:
        for kind, members in kinds.items():
            for key, tensor in members(module):
                if tensor is not None:
                    yield f"the {kind} {path}.{key}" if path else f"the {kind} {key}", tensor
    for name, value in _arguments(running[0].module).items() if running else ():
        yield from _named_tensors(f"the input {name}", value)


def _arguments(module: nn.Module) -> dict[str, Any]:
    """Those of the running call. A process-wide pre-hook is not shown keyword arguments."""
    frame: FrameType | None = sys._getframe()
    args, kwargs = (), {}
    while frame is not None:
        if frame.f_code.co_name == "_wrapped_call_impl" and frame.f_locals["self"] is module:
            args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}[{key!r}]", item)
    else:
        yield from ((name, tensor) for tensor in find_tensors(value))
