"""Write the message for a fault, with the call that gives its ops more precision."""

import glob

import torch
from torch import nn

from modelkit._modules.policies import cast_policy
from modelkit._modules.walk import own_parameters, walk
from modelkit.amp._autocast import HALF
from modelkit.amp._cast.keep import Keep
from modelkit.amp._cast.steps import InFloat32, Mixed
from modelkit.amp._debug.calls import Code, can_cast, patterns_for, repeated_call
from modelkit.amp._debug.nonfinite.replay import DtypeFault
from modelkit.amp._debug.nonfinite.trail import Origin
from modelkit.amp._debug.tracking import Running
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import steps_of


def explain(model: nn.Module, origin: Origin, outcome: str) -> str:
    """One line on what happened and what to do, and one on what came of it and where to look."""
    outside = f"Outside any call of {type(model).__name__}'s modules"
    said = [f"{origin.running[-1] if origin.running else outside}:", origin.subject, origin.event]
    if (mask := origin.mask) is not None:
        said.append(
            f"That came from {mask.subject}{f' in {mask.running[-1]}' if mask.running else ''}."
        )
    if (fault := origin.dtype_fault) is None:
        said.append(origin.hint)
    else:
        said += [_diagnosis(fault), _fix(model, fault, origin.has_autocast)]
    line = f" The op ran at {origin.line}." if origin.line else ""
    return f"{' '.join(filter(None, said))}\n{outcome}{line}"


def _diagnosis(fault: DtypeFault) -> str:
    dtype = str(fault.dtype).removeprefix("torch.")
    if fault.is_overflow:
        return f"This is an overflow: {dtype} ends at {torch.finfo(fault.dtype).max:.5g}."
    op = "a cast" if fault.first_op in ("_to_copy", "to") else fault.first_op.lstrip("_")
    return f"This is due to rounding: {op} lost a value in {dtype} that float32 keeps."


def _fix(model: nn.Module, fault: DtypeFault, has_autocast: bool) -> str:
    """One sentence, or none if nothing of ours is known to help."""
    if fault.dtype not in HALF or (fault.is_overflow and fault.dtype != torch.float16):
        return ""
    if fault.running is None:
        return "In a loss, call .float() on the output and the target, and turn autocast off."
    # A scripted module takes no step, so its caller has to.
    running = [r for r in fault.running if not isinstance(r.module, torch.jit.ScriptModule)]
    if any(_runs_in_float32(module, has_autocast) for _, module in running):
        return f"The module runs in float32 already, so remove its own cast to {fault.dtype}."
    if any(cast_policy(module) in HALF for _, module in walk(model)):
        return "Use torch.bfloat16 in the mixed-precision policy." * fault.bfloat16_helps
    target = running[-1] if running else Running("", model)
    weights = _weights_dtype(target.module) or _weights_dtype(model)
    call: object = None
    instead = "use torch.bfloat16 in place of torch.float16"
    if has_autocast and weights not in HALF:
        instead = "autocast to torch.bfloat16"
        if target.name:
            call = repeated_call(model, float32=_pattern(model, "model", target, has_autocast))
    elif target.name and weights != torch.float32:
        call = _cast_call(model, running, weights or fault.dtype)
    first = f"Call {call}" if call else "Give that op .float() inputs with autocast off"
    return f"{first}, or {instead}." if fault.bfloat16_helps else f"{first}."


def _runs_in_float32(module: nn.Module, has_autocast: bool) -> bool:
    # With autocast off, optimize's step does nothing.
    kinds = (InFloat32, Float32) if has_autocast else InFloat32
    return any(isinstance(step, kinds) for step in steps_of(module))


def _pattern(model: nn.Module, variable: str, target: Running, has_autocast: bool) -> str:
    """Return the `float32=` pattern for `target`: its name, or its class if others may fail too.

    The first NaN hides any later failure in another module of that class. So naming the class is a
    guess, but a wrong guess only keeps more in float32. `variable` is the source code that
    evaluates to `model`.
    """
    cls = type(target.module)
    alike = [module for _, module in walk(model) if type(module) is cls]
    layers = [module for _, module in walk(target.module)]
    weights = [w for layer in layers for _, w in own_parameters(layer) if w is not None]
    # A norm or an activation fails by its formula, and a convolution by its own weights.
    is_formula = len(layers) == 1 and all(w.numel() == max(w.shape, default=1) for w in weights)
    # A block is costly in float32, so name its class only if another of that class already runs in
    # float32. A Sequential has no code of its own, so its class is never to blame.
    is_block = len(layers) > 1 and not isinstance(target.module, nn.Sequential)
    has_failed_before = is_block and any(_runs_in_float32(m, has_autocast) for m in alike)
    if len(alike) > 1 and (is_formula or has_failed_before) and not isinstance(model, cls):
        # The advice cannot import the class, so it takes it from the model.
        if dict(walk(model)).get(target.name) is target.module:
            return Code(f"type({variable}.get_submodule({target.name!r}))")
        return Code(f"type(dict(modelkit.named_modules({variable}, unwrap=True))[{target.name!r}])")
    return glob.escape(target.name)


def _weights_dtype(module: nn.Module) -> torch.dtype | None:
    """A half dtype if any of its weights has one, or else float32. None if it has no weights."""
    dtypes = [t.dtype for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    return next((dtype for dtype in dtypes if dtype in HALF), torch.float32 if dtypes else None)


def _cast_call(model: nn.Module, running: list[Running], dtype: torch.dtype) -> str | None:
    """The call that keeps the innermost running module in float32, and narrows nothing more."""
    # A float32 model may hold a half one, such as a frozen autoencoder.
    for path, part in [Running("", model), *running]:
        keep = Keep(part, dtype, ())
        if all(id(m.tensor) in keep.kept or m.tensor.dtype == dtype for m in keep.members):
            inner = Running(running[-1].name[len(path) :].lstrip("."), running[-1].module)
            subject = f"modelkit.unwrap(model).get_submodule({path!r})" if path else "model"
            names = (*_kept_by_name(part), _pattern(part, subject, inner, False))
            call = f"modelkit.amp.cast({subject}, {dtype}, float32={names!r})"
            return (
                call if can_cast(part) else f"{call} before the model is distributed or offloaded"
            )
    return None


def _kept_by_name(model: nn.Module) -> list[str]:
    """What earlier calls of `cast` kept by name, so that the advice can replace those calls."""
    modules, tensors = [], []
    for path, module in walk(model, unwrap=True):
        for step in steps_of(module):
            if isinstance(step, InFloat32) and not step.is_inner:
                modules.append(module)
            elif isinstance(step, Mixed):
                tensors += [".".join([path, *parts]).lstrip(".") for parts in step.large]
    return [*patterns_for(model, set(modules)), *map(glob.escape, tensors)]
