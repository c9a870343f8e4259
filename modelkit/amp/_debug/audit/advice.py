"""Which call would make a model keep less, going by what it has kept."""

from torch import nn

from modelkit.amp._debug.audit.ledger import Entry
from modelkit.amp._debug.calls import optimize_call, recomputes
from modelkit.amp._forward import steps_of
from modelkit.amp._recompute import scope
from modelkit.amp._rules import rule_for, supplier_for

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
    rule = rule_for(module, supplier_for([module]))
    if rule is None or rule.step is None or set(steps_of(module)) - {scope}:
        return False
    return rule.saves(module) and not rule.needs_recompute
