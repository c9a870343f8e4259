"""Spell out the `optimize` call to advise. A second call replaces the first, so it repeats it."""

from torch import nn

from modelkit._modules.walk import walk
from modelkit.amp._float32 import Float32
from modelkit.amp._forward import steps_of
from modelkit.amp._recompute import scope
from modelkit.amp._rules import supplier_for


def recomputes(model: nn.Module) -> bool:
    return any(scope in steps_of(module) for _, module in walk(model))


def optimize_call(model: nn.Module, *, float32: str | None = None, recompute: bool = False) -> str:
    """The call that keeps what `model` has been given, and adds these."""
    modules = [module for _, module in walk(model)]
    steps = [step for module in modules for step in steps_of(module)]
    patterns = [step.pattern for step in steps if isinstance(step, Float32) and step.pattern]
    patterns = list(dict.fromkeys([*patterns, *([] if float32 is None else [repr(float32)])]))
    # An adapter's step names the option that it stands for, and may name the adapter.
    flags = sorted({getattr(step, "option", "") for step in steps} - {""})
    suppliers = [step.supplier for step in steps if hasattr(step, "supplier")]
    supplier = suppliers[0] if suppliers else supplier_for(modules)
    arguments = ["model"]
    if patterns:
        arguments.append(f"float32=({', '.join(patterns)}{',' * (len(patterns) == 1)})")
    if recompute or recomputes(model):
        arguments.append("recompute=True")
    arguments += [f"{flag}=True" for flag in flags]
    return f"modelkit.{supplier}.optimize({', '.join(arguments)})"
