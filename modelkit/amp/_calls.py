"""Spell out the `optimize` call to advise. A second call replaces the first, so it repeats it."""

from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.walk import walk
from modelkit.amp._float32 import Float32
from modelkit.amp._forward import steps_of
from modelkit.amp._recompute import scope

# The layers that an adapter covers, beyond torch's own.
_ADAPTED = {
    "diffusers": (
        "Upsample1D",
        "Upsample2D",
        "AdaGroupNorm",
        "SpatialNorm",
        "RMSNorm",
        "ModelMixin",
    ),
    "monai": ("SABlock", "CrossAttentionBlock", "MaisiGroupNorm3D", "MaisiUpsample"),
}


def adapter_of(module: nn.Module) -> str | None:
    return next((name for name, classes in _ADAPTED.items() if is_a(module, name, *classes)), None)


def recomputes(model: nn.Module) -> bool:
    return any(scope in steps_of(module) for _, module in walk(model))


def optimize_call(model: nn.Module, *, float32: str | None = None, recompute: bool = False) -> str:
    """The call that keeps what `model` has been given, and adds these."""
    modules = [module for _, module in walk(model)]
    steps = [step for module in modules for step in steps_of(module)]
    patterns = [step.pattern for step in steps if isinstance(step, Float32) and step.pattern]
    patterns = list(dict.fromkeys([*patterns, *([] if float32 is None else [repr(float32)])]))
    # An adapter's step names the option that it stands for.
    flags = sorted({getattr(step, "option", "") for step in steps} - {""})
    adapter = "monai" if flags else max(filter(None, map(adapter_of, modules)), default=None)
    arguments = ["model"]
    if patterns:
        arguments.append(f"float32=({', '.join(patterns)}{',' * (len(patterns) == 1)})")
    if recompute or recomputes(model):
        arguments.append("recompute=True")
    arguments += [f"{flag}=True" for flag in flags]
    return (
        f"modelkit.{f'adapters.{adapter}' if adapter else 'amp'}.optimize({', '.join(arguments)})"
    )
