"""Spell out the `optimize` call to advise. A second call replaces the first, so it repeats it."""

from torch import nn

from modelkit._modules.walk import walk
from modelkit.amp._forward import steps_of
from modelkit.amp._recompute import scope
from modelkit.amp._rules import supplier_for


def recomputes(model: nn.Module) -> bool:
    return any(scope in steps_of(module) for _, module in walk(model))


def optimize_call(model: nn.Module, *, float32: str | None = None, recompute: bool = False) -> str:
    """The call that keeps what `model` has been given, and adds these."""
    modules = [module for _, module in walk(model)]
    steps = [step for module in modules for step in steps_of(module)]
    # A step names the option that it stands for, with its pattern if the option takes those.
    options = [step for step in steps if getattr(step, "option", "")]
    patterns: dict[str, list[str]] = {"float32": [], "functional": []}
    for step in options:
        if getattr(step, "pattern", None):
            patterns[vars(type(step))["option"]].append(vars(step)["pattern"])
    patterns["float32"] += [] if float32 is None else [repr(float32)]
    flags = sorted({getattr(step, "option", "") for step in options} - patterns.keys())
    suppliers = [step.supplier for step in steps if hasattr(step, "supplier")]
    supplier = suppliers[0] if suppliers else supplier_for(modules)
    arguments = ["model"]
    for option, given in patterns.items():
        if once := list(dict.fromkeys(given)):
            arguments.append(f"{option}=({', '.join(once)}{',' * (len(once) == 1)})")
    if recompute or recomputes(model):
        arguments.append("recompute=True")
    arguments += [f"{flag}=True" for flag in flags]
    return f"modelkit.{supplier}.optimize({', '.join(arguments)})"
