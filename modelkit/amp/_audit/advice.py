"""Which call would make a model keep less, going by what it has kept."""

from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.walk import walk
from modelkit.amp._audit.ledger import Entry
from modelkit.amp._forward import steps_of
from modelkit.amp._layers import layer_step
from modelkit.amp._recompute import scope

# The layers that an adapter covers, beyond torch's own.
_ADAPTED = {
    "monai": ("SABlock", "CrossAttentionBlock", "MaisiGroupNorm3D", "MaisiUpsample"),
    "diffusers": ("Upsample1D", "Upsample2D", "AdaGroupNorm", "SpatialNorm", "RMSNorm"),
}
# A call is advised if it is about this share of the activations.
_WORTHWHILE = 0.02


def advise(model: nn.Module, kept: list[Entry]) -> str | None:
    activations = [entry for entry in kept if not entry.is_weight]
    floor = _WORTHWHILE * sum(entry.size for entry in activations)
    modules = [module for _, module in walk(model)]
    package = "amp"
    for name, classes in _ADAPTED.items():
        if any(is_a(module, name, *classes) for module in modules):
            package = f"adapters.{name}"
    recomputes = any(scope in steps_of(module) for module in modules)
    curable = [e.size for e in activations if e.cause and _is_curable(e.cause.place.module)]
    if sum(curable) > floor:
        return f"modelkit.{package}.optimize(model{', recompute=True' if recomputes else ''})"
    if not recomputes and sum(e.size for e in activations if e.is_norm_output) > floor:
        return f"modelkit.{package}.optimize(model, recompute=True)"
    return None


def _is_curable(module: nn.Module) -> bool:
    """Whether the module is not optimised yet, and optimising it would keep it in half."""
    state = vars(module)
    needs_matrix = state.get("save_attn") or "rel_positional_embedding" in module._modules
    if set(steps_of(module)) - {scope} or needs_matrix:
        return False
    is_adapted = any(is_a(module, name, *classes) for name, classes in _ADAPTED.items())
    return is_adapted or layer_step(module) is not None
