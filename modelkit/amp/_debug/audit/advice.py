"""Try the calls that could keep less, and name the best of those that lose no precision.

Which calls are tried depends on the model's modules and on the functions that they call, never on
a size or a value. So all ranks of a distributed model run the same number of passes.
"""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from modelkit._modules.walk import walk
from modelkit.amp._debug.audit.exactness import Exactness
from modelkit.amp._debug.audit.measure import Bench, Measurement
from modelkit.amp._debug.calls import OptimizeCall, repeated_call
from modelkit.amp._rules import CORE, rule_for, supplier_for
from modelkit.amp._steps.forward import steps_of

MOST_KEPT = 0.95
"""A call is named only if it keeps at most this share."""


class _AlreadyMeasured(Exception):
    """The call gives the same steps as an earlier one."""


def best_call(
    bench: Bench, before: Measurement, exactness: Exactness
) -> tuple[OptimizeCall | None, int | None]:
    """The `optimize` call that keeps least, and the bytes of its activations if it is advised."""
    seen = [_all_steps(bench.model)]

    def follow(model: nn.Module) -> None:
        call.run(model)
        if (steps := _all_steps(model)) in seen:
            raise _AlreadyMeasured
        seen.append(steps)

    tried, advised = None, []
    for call, is_from_table in _candidates(bench.model, before):
        with warning_of_failure(call), contextlib.suppress(_AlreadyMeasured):
            after, tried = bench.measure(follow), call
            is_exact = exactness.allows(after, is_from_table=is_from_table)
            keeps_less = after.activation_bytes <= MOST_KEPT * before.activation_bytes
            if is_exact and keeps_less and saving(after, before) > 0:
                advised.append((call, after.activation_bytes))
    return min(advised, key=lambda pair: (pair[1], len(str(pair[0]))), default=(tried, None))


def saving(after: Measurement, before: Measurement) -> float:
    """The share that is saved of activations and copies of weights."""
    # An optimised norm keeps its input and not a copy, which the model may go on to overwrite.
    if before.can_run_backward and not after.can_run_backward:
        return 0
    now, then = (each.activation_bytes + each.copy_bytes for each in (after, before))
    return 1 - now / max(then, 1)


@contextlib.contextmanager
def warning_of_failure(call: object) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # The first pass has shown the model's own, and `optimize` may have nothing to do.
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        # Past contextlib, the function that tries the call, and `audit`.
        warnings.warn(
            f"{call} is not advised, because trying it raised {type(error).__name__}: {said}",
            stacklevel=5,
        )


def _candidates(model: nn.Module, before: Measurement) -> Iterator[tuple[OptimizeCall, bool]]:
    """Each call, and whether it adds nothing but the rows of the table."""
    adapters = sorted({supplier_for([module]) for _, module in walk(model)} - {CORE})
    named = dict(walk(model, unwrap=True))
    seen_calling = [named[name] for name in before.ledger.calls.replaceable if name in named]
    # An adapter does all that the core does, and also heeds what its framework keeps in float32.
    for supplier in adapters or [CORE]:
        callers = [m for m in seen_calling if not ((rule := rule_for(m, supplier)) and rule.step)]
        choices = [[], callers] if callers else [[]]
        for functional, recompute in itertools.product(choices, (False, True)):
            if call := repeated_call(model, supplier, recompute=recompute, functional=functional):
                yield call, not functional


def _all_steps(model: nn.Module) -> list[list[Any]]:
    """Equal for two states of a model that run alike. A step is a function or an object."""
    steps = [steps_of(module) for _, module in walk(model)]
    return [[step if inspect.isfunction(step) else type(step) for step in own] for own in steps]
