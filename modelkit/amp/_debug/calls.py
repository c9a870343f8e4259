"""Spell out the `optimize` call to advise. A second call replaces the first, so it repeats it.

The patterns that the user wrote may have been given to a part of the model, so one is repeated only
if it means the same modules here.
"""

import dataclasses
import glob
import importlib
import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from modelkit._modules.patterns import lineage, matches
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import wrapped_name
from modelkit.amp._cast.steps import cast_steps
from modelkit.amp._rules import CORE, supplier_for
from modelkit.amp._steps.forward import is_callable, steps_of
from modelkit.amp._steps.options import options_of


@dataclasses.dataclass(frozen=True)
class OptimizeCall:
    """`str()` of it is code that does what `run` does, after `import modelkit`."""

    supplier: str
    options: dict[str, Any]

    def __str__(self) -> str:
        arguments = ["model", *(f"{name}={value!r}" for name, value in self.options.items())]
        return f"modelkit.{self.supplier}.optimize({', '.join(arguments)})"

    def run(self, model: nn.Module) -> None:
        importlib.import_module(f"modelkit.{self.supplier}").optimize(model, **self.options)


def repeated_call(
    model: nn.Module,
    supplier: str | None = None,
    *,
    recompute: bool = False,
    functional: Collection[nn.Module] = (),
    float32: str | None = None,
) -> OptimizeCall | None:
    """The call that keeps what `model` has been given, and adds these. `float32` is a name.

    None if there is no such call: two adapters have had a part each, or the model was stored by a
    release that kept no options.
    """
    reach: dict[str, set[nn.Module]] = {"float32": set(), "functional": set(functional)}
    written: dict[str, list[str]] = {"float32": [], "functional": []}
    adapters = set()
    for name, module in walk(model, unwrap=True):
        if (given := options_of(module)) is None:
            if len(steps_of(module)) > len(cast_steps(module)):
                return None
            continue
        adapters |= {given.supplier} - {CORE}
        # The adapter will choose it again, unless what told it to lies above `model`.
        is_chosen_again = given.chosen_as is not None and name.endswith(given.chosen_as)
        for option in given.names - {"float32"} if is_chosen_again else given.names:
            reach.setdefault(option, set()).add(module)
            if option in written:
                written[option] += given.patterns[option]
    if len(adapters) > 1:
        return None
    supplier = next(iter(adapters), supplier) or supplier_for(module for _, module in walk(model))
    in_float32 = patterns_for(model, reach["float32"], written["float32"])
    if float32 is not None:
        in_float32 = tuple(dict.fromkeys([*in_float32, glob.escape(float32)]))
    options: dict[str, Any] = {
        "float32": in_float32,
        "recompute": recompute or "recompute" in reach,
        "functional": patterns_for(model, reach["functional"], written["functional"]),
    }
    options |= dict.fromkeys(sorted(reach.keys() - options.keys()), True)
    return OptimizeCall(supplier, {name: value for name, value in options.items() if value})


def patterns_for(
    model: nn.Module, wanted: Collection[nn.Module], written: Iterable[str]
) -> tuple[str, ...]:
    """Strings that cover these modules and what they hold. The user's own are preferred."""
    if not wanted:
        return ()
    by_name = list(walk(model, remove_duplicate=False, unwrap=True))
    allowed = _wholly_within(by_name, wanted)
    # A pattern matches names with wrappers in them too.
    named = [*by_name, *walk(model, remove_duplicate=False)]
    selected: set[nn.Module] = set()
    patterns: list[str] = []
    tried: set[str] = set()

    def take(pattern: str, depth: int | None = None) -> bool:
        """With `depth`, it also has to match several names that have so many dots."""
        found = [] if pattern in tried else [pair for pair in named if matches(pattern, pair[0])]
        tried.add(pattern)
        is_useful = depth is None or len({n for n, _ in found if n.count(".") == depth}) > 1
        if not (found and is_useful and all(module in allowed for _, module in found)):
            return False
        selected.update(module for _, module in found)
        patterns.append(pattern)
        return True

    for pattern in written:
        take(pattern)
    covered: set[str] = set()
    for name, module in by_name:
        if module in wanted and module not in selected and covered.isdisjoint(lineage(name)):
            exact = glob.escape(name)
            # "blocks.*.norm" is shorter than a name for each block, if all of them are meant.
            general = re.sub(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)", "*", exact)
            if general == exact or not take(general, name.count(".")):
                selected.add(module)
                patterns.append(exact)
        if module in selected:
            covered.add(name)
    return tuple(patterns)


def _wholly_within(
    by_name: list[tuple[str, nn.Module]], wanted: Collection[nn.Module]
) -> set[nn.Module]:
    """The modules that a pattern may match without reaching further than `wanted` does."""
    roots = {name for name, module in by_name if module in wanted}
    outside = {module for name, module in by_name if roots.isdisjoint(lineage(name))}
    # Children come first. A list or a wrapper has no steps, and stands for what it holds.
    for _, module in reversed(by_name):
        is_holder = not is_callable(module) or wrapped_name(module) is not None
        if is_holder and outside.isdisjoint(module.children()):
            outside.discard(module)
    return {module for _, module in by_name} - outside
