"""Try each `optimize` call that the table of rules has for a model, and name the best.

Which calls are tried depends on the model's modules and on the functions that they call, never on
a size. So all ranks of a sharded model run the same number of passes.
"""

import functools
import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from modelkit._modules.walk import walk
from modelkit.amp._debug.audit.measure import Bench, Measurement
from modelkit.amp._debug.calls import OptimizeCall, repeated_call
from modelkit.amp._rules import CORE, rule_for, supplier_for
from modelkit.amp._steps.forward import Step, steps_of

_MOST_KEPT = 0.95
"""A call is advised only if it keeps at most this share of the activations."""


def advise(bench: Bench, before: Measurement) -> tuple[str, int] | tuple[None, None]:
    """The best call and the bytes of activations that it keeps. Of equals, the shortest wins."""
    if not (before.saw_autocast and before.activations):
        # Without autocast no step does anything.
        return None, None
    seen = [_all_steps(bench.model)]

    def follow(call: OptimizeCall) -> bool:
        """Whether the call gives steps that are not measured yet."""
        call.run(bench.model)
        seen.append(steps := _all_steps(bench.model))
        return steps not in seen[:-1]

    results = {}
    for call in _candidates(bench.model, before):
        try:
            with warnings.catch_warnings():
                # The first pass has shown the model's own, and `optimize` may have nothing to do.
                warnings.simplefilter("ignore")
                after = bench.measure_after(functools.partial(follow, call))
        except Exception as error:
            said = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"{call} is not advised, because trying it raised {type(error).__name__}: {said}",
                stacklevel=3,
            )
            continue
        if after is not None and _is_better(after, before):
            results[str(call)] = after.activation_bytes
    if not results:
        return None, None
    return min(results.items(), key=lambda result: (result[1], len(result[0])))


def _is_better(after: Measurement, before: Measurement) -> bool:
    # An optimised norm keeps its input and not a copy, which the model may go on to overwrite.
    if before.can_run_backward and not after.can_run_backward:
        return False
    keeps_less = after.activation_bytes <= _MOST_KEPT * before.activation_bytes
    return keeps_less and after.total_bytes < before.total_bytes


def _candidates(model: nn.Module, before: Measurement) -> Iterator[OptimizeCall]:
    modules = [module for _, module in walk(model)]
    adapters = sorted({supplier_for([module]) for module in modules} - {CORE})
    # An adapter does all that the core does, and also heeds what its framework keeps in float32.
    for supplier in adapters or [CORE]:
        callers = [m for _, m in before.replaceable if not _has_step(m, supplier)]
        choices = [[], callers] if callers else [[]]
        for functional, recompute in itertools.product(choices, (False, True)):
            if call := repeated_call(model, supplier, recompute=recompute, functional=functional):
                yield call


def _has_step(module: nn.Module, supplier: str) -> bool:
    rule = rule_for(module, supplier)
    return rule is not None and rule.step is not None


def _all_steps(model: nn.Module) -> list[list[Any]]:
    """Equal for two states of a model that run alike. A step is a function or an object."""

    def kind(step: Step) -> object:
        return step if inspect.isfunction(step) else type(step)

    return [list(map(kind, steps_of(module))) for _, module in walk(model)]
