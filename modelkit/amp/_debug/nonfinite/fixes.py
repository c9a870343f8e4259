"""Say how to give the ops of a fault more precision, in the way that suits this model."""

import torch
from torch import nn

from modelkit._modules.policies import cast_policy
from modelkit._modules.walk import walk
from modelkit.amp._autocast import HALF
from modelkit.amp._cast.convert import check_model
from modelkit.amp._cast.keep import Keep
from modelkit.amp._cast.steps import InFloat32, Mixed
from modelkit.amp._debug.calls import repeated_call
from modelkit.amp._debug.nonfinite.origins import Precision
from modelkit.amp._debug.tracking import Running
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import steps_of


def fix_for(model: nn.Module, precision: Precision) -> str:
    """One sentence, or none if nothing of ours is known to help."""
    if precision.dtype not in HALF or (precision.is_overflow and precision.dtype != torch.float16):
        return ""
    # A scripted module takes no step, so its caller has to.
    running = [r for r in precision.running if not isinstance(r.module, torch.jit.ScriptModule)]
    if not precision.is_in_model:
        return "In a loss, call .float() on the output and the target, and turn autocast off."
    if any(isinstance(s, (Float32, InFloat32)) for r in running for s in _active(r, precision)):
        return f"The module runs in float32 already, so remove its own cast to {precision.dtype}."
    if any(cast_policy(module) in HALF for _, module in walk(model)):
        return "Use torch.bfloat16 in the mixed-precision policy." * precision.bfloat16_helps
    target = running[-1] if running else Running("", model)
    weights = _weights_dtype(target.module) or _weights_dtype(model)
    if weights in HALF or (weights is None and not precision.has_autocast):
        call = _cast_call(model, running, weights or precision.dtype) if target.name else None
        instead = "use torch.bfloat16 in place of torch.float16"
    elif precision.has_autocast:
        repeated = repeated_call(model, float32=target.name) if target.name else None
        call = str(repeated) if repeated else None
        instead = "autocast to torch.bfloat16"
    else:
        call, instead = None, "use torch.bfloat16 in place of torch.float16"
    first = f"Call {call}" if call else "Give that op .float() inputs with autocast off"
    return f"{first}, or {instead}." if precision.bfloat16_helps else f"{first}."


def _active(running: Running, precision: Precision) -> list[object]:
    """The module's steps, less `optimize`'s if autocast was off, since those then do nothing."""
    steps = steps_of(running.module)
    return [step for step in steps if precision.has_autocast or not isinstance(step, Float32)]


def _weights_dtype(module: nn.Module) -> torch.dtype | None:
    """A half dtype if any of its weights has one, or else float32. None if it has no weights."""
    dtypes = [t.dtype for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    return next((dtype for dtype in dtypes if dtype in HALF), torch.float32 if dtypes else None)


def _cast_call(model: nn.Module, running: list[Running], dtype: torch.dtype) -> str | None:
    """The call that keeps the innermost running module in float32, and narrows nothing more."""
    target = running[-1].name
    # A float32 model may hold a half one, such as a frozen autoencoder.
    for path, part in [Running("", model), *running]:
        keep = Keep(part, dtype, ())
        if all(id(m.tensor) in keep.kept or m.tensor.dtype == dtype for m in keep.members):
            names = tuple(dict.fromkeys([*_kept_names(part), target[len(path) :].lstrip(".")]))
            subject = f"modelkit.unwrap(model).get_submodule({path!r})" if path else "model"
            call = f"modelkit.amp.cast({subject}, {dtype}, float32={names!r})"
            try:
                check_model(part)
            except ValueError:
                return f"{call} before the model is distributed or offloaded"
            return call
    return None


def _kept_names(model: nn.Module) -> list[str]:
    """What earlier calls of `cast` kept by name, so that the advice can stand in for them."""
    names = []
    for path, module in walk(model, unwrap=True):
        for step in steps_of(module):
            if isinstance(step, InFloat32) and not step.is_inner:
                names.append(path)
            elif isinstance(step, Mixed):
                names += [".".join([path, *parts]).lstrip(".") for parts in step.large]
    return names
