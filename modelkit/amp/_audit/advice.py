"""Which call would make a model keep less, going by what it has kept."""

from torch import nn

from modelkit._modules.classes import is_a
from modelkit.amp._audit.ledger import Entry
from modelkit.amp._calls import adapter_of, optimize_call, recomputes
from modelkit.amp._forward import steps_of
from modelkit.amp._layers import layer_step
from modelkit.amp._recompute import scope

# A call is advised if it is about more than this share of the activations.
_WORTHWHILE = 0.02


def advise(model: nn.Module, activations: list[Entry]) -> str | None:
    floor = _WORTHWHILE * sum(entry.size for entry in activations)
    if sum(e.size for e in activations if e.cause and _is_curable(e.cause.place.module)) > floor:
        return optimize_call(model)
    if not recomputes(model) and sum(e.size for e in activations if e.is_norm_output) > floor:
        return optimize_call(model, recompute=True)
    return None


def _is_curable(module: nn.Module) -> bool:
    """Whether the module is not optimised yet, and optimising it would keep it in half."""
    needs_matrix = vars(module).get("save_attn") or "rel_positional_embedding" in module._modules
    if set(steps_of(module)) - {scope} or needs_matrix or is_a(module, "diffusers", "ModelMixin"):
        return False
    return adapter_of(module) is not None or layer_step(module) is not None
