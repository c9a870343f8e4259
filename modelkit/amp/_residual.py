"""Find the norms that lie on a model's residual path, which stock autocast never rounds.

A pre-norm block computes `x + f(norm(x))`, and rounding the norm's output costs nothing, since `f`
would round it anyway. A post-norm block computes `norm(x + f(x))`, so there the rounding would stay
in `x`. The two can hold the very same layers, and only their code tells them apart.
"""

from collections import defaultdict
from collections.abc import Collection

from torch import nn

from modelkit._modules.walk import walk
from modelkit._modules.wrappers import wrapped_name
from modelkit.amp._dataflow import ChildCall, child_calls
from modelkit.amp._steps.forward import is_callable

ON_PATH = "on the residual path"
"""The norm is given a sum that goes no further, or its own output is a term of a sum."""
MAYBE_ON_PATH = "maybe on the residual path"
"""Nothing shows that it is off the path. Such are the norms before and after a stack of blocks."""


def residual_places(model: nn.Module, norms: Collection[nn.Module]) -> dict[nn.Module, set[str]]:
    """The places in which each of `norms` is used. One that is off the path has none."""
    by_path = dict(walk(model, remove_duplicate=False))
    held: defaultdict[nn.Module, set[nn.Module]] = defaultdict(set)
    above: defaultdict[nn.Module, set[nn.Module]] = defaultdict(set)
    for path, module in by_path.items():
        if module in norms and (callers := _callers(path, by_path)):
            held[callers[0]].add(module)
            above[module].update(callers[1:])
    calls = {holder: child_calls(holder) for holder in held}
    found = [
        (holder, norm, _places(norm, calls[holder])) for holder in held for norm in held[holder]
    ]
    stacks = {caller for _, norm, places in found if ON_PATH in places for caller in above[norm]}
    result: defaultdict[nn.Module, set[str]] = defaultdict(set)
    for holder, norm, places in found:
        # What such a module does to its argument first, it does to the path of the blocks in it.
        result[norm] |= places | ({MAYBE_ON_PATH} if holder in stacks else set())
    return dict(result)


def _callers(path: str, by_path: dict[str, nn.Module]) -> list[nn.Module]:
    """The modules above `path` that have code of their own, from the nearest outwards."""
    callers = []
    while path:
        path = path.rpartition(".")[0]
        if is_callable(by_path[path]) and wrapped_name(by_path[path]) is None:
            callers.append(by_path[path])
    return callers


def _places(norm: nn.Module, calls: list[ChildCall]) -> set[str]:
    places = [_place(calls, index) for index, call in enumerate(calls) if call.child is norm]
    return {place for place in places if place is not None} if places else {MAYBE_ON_PATH}


def _place(calls: list[ChildCall], index: int) -> str | None:
    call = calls[index]
    if call.result.added_at >= 0:
        return ON_PATH
    # The path goes around the norm if its input is added later, or handed on with its output.
    later = [other.inputs for other in calls[index + 1 :] if len(other.inputs) > 1]
    if any(
        value.added_at > index or any(value in inputs for inputs in later) for value in call.inputs
    ):
        return None
    if any(value.is_sum for value in call.inputs):
        return ON_PATH
    # A sublayer that begins with a norm leaves the sum to its caller.
    is_first = bool(call.inputs) and all(value.is_argument for value in call.inputs)
    return None if is_first and not call.result.is_returned else MAYBE_ON_PATH
