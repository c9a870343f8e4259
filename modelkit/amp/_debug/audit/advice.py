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
from modelkit.amp._debug.audit.report import keeps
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
    """The `optimize` call that keeps least, and the bytes of its activations.

    If none is advised, the last call that was tried and None.
    """
    seen = [_all_steps(bench.model)]

    def follow(model: nn.Module) -> None:
        call.run(model)
        if (steps := _all_steps(model)) in seen:
            raise _AlreadyMeasured
        seen.append(steps)

    tried = None
    advised: dict[int, OptimizeCall] = {}
    rejected: dict[int, OptimizeCall] = {}
    for call in _candidates(bench.model, before):
        with noting_failure(bench, call), contextlib.suppress(_AlreadyMeasured):
            after, tried = bench.measure(follow), call
            is_exact = exactness.allows(after)
            size = after.activation_bytes
            if size <= MOST_KEPT * before.activation_bytes and saving(after, before) > 0:
                (advised if is_exact else rejected).setdefault(size, call)
    if advised:
        return advised[min(advised)], min(advised)
    if rejected:
        saved = keeps(min(rejected), before.activation_bytes)
        note = f"{rejected[min(rejected)]} {saved}. It is not advised, because {exactness.reason}"
        bench.notes[note] = None
    return tried, None


def saving(after: Measurement, before: Measurement) -> float:
    """The share that is saved of activations and copies of weights."""
    # An optimised norm keeps its input and not a copy, which the model may go on to overwrite.
    if before.can_run_backward and not after.can_run_backward:
        return 0
    return 1 - after.extra_bytes / max(before.extra_bytes, 1)


@contextlib.contextmanager
def noting_failure(bench: Bench, call: object) -> Iterator[None]:
    """Turn an error from trying `call` into a note for the report."""
    try:
        with warnings.catch_warnings():
            # The first pass has already shown the model's own warnings. `optimize` may also warn
            # that it has nothing to do, which does not matter in a trial.
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        said = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        bench.notes[f"{call} is not advised, because trying it raised {said}"] = None


def _candidates(model: nn.Module, before: Measurement) -> Iterator[OptimizeCall]:
    """The calls to try, shortest first."""
    adapters = sorted({supplier_for([module]) for _, module in walk(model)} - {CORE})
    named = dict(walk(model, unwrap=True))
    seen_calling = [named[name] for name in before.ledger.calls.replaceable if name in named]
    # An adapter does all that the core does, and also heeds what its framework keeps in float32.
    for supplier in adapters or [CORE]:
        callers = [m for m in seen_calling if not ((rule := rule_for(m, supplier)) and rule.step)]
        choices = [[], callers] if callers else [[]]
        for functional, recompute in itertools.product(choices, (False, True)):
            if call := repeated_call(model, supplier, recompute=recompute, functional=functional):
                yield call


def _all_steps(model: nn.Module) -> list[list[Any]]:
    """List each module's steps, so that two trials with the same steps compare equal.

    A step that is an object, and not a function, is represented by its class.
    """
    steps = [steps_of(module) for _, module in walk(model)]
    return [[step if inspect.isfunction(step) else type(step) for step in own] for own in steps]
