"""Spell out the `optimize` call to advise. A second call replaces the first, so it repeats it.

The earlier options are read from the steps on each module. The patterns that the user wrote may
have been given to a part of the model, or may name a class that the advice cannot import, so one
is repeated only if it means the same modules here.
"""

import ast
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
from modelkit.amp._recompute import recompute_inside
from modelkit.amp._rules import supplier_for
from modelkit.amp._steps.forward import is_callable, steps_of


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


def options_by_module(model: nn.Module) -> dict[str, dict[nn.Module, Any]]:
    """Each option that the model was given -> the modules that it reached, with their steps."""
    found: dict[str, dict[nn.Module, Any]] = {}
    for _, module in walk(model):
        for step in steps_of(module):
            if option := "recompute" if step is recompute_inside else getattr(step, "option", ""):
                found.setdefault(option, {})[module] = step
    return found


def repeated_call(
    model: nn.Module,
    supplier: str | None = None,
    *,
    recompute: bool = False,
    functional: Collection[nn.Module] = (),
) -> OptimizeCall:
    """The call that keeps what `model` has been given, and adds these."""
    given = options_by_module(model)
    steps = [step for reached in given.values() for step in reached.values()]
    required = next((step.supplier for step in steps if hasattr(step, "supplier")), None)
    supplier = required or supplier or supplier_for(module for _, module in walk(model))
    in_float32, rerouted = given.get("float32", {}), given.get("functional", {})
    chosen_again = _chosen_by_adapter(model, supplier, given)
    in_float32 = {module: step for module, step in in_float32.items() if module not in chosen_again}
    options: dict[str, Any] = {
        "float32": _patterns(model, in_float32.keys(), in_float32.values()),
        "recompute": recompute or "recompute" in given,
        "functional": _patterns(model, {*rerouted, *functional}, rerouted.values()),
    }
    options |= dict.fromkeys(sorted(given.keys() - options.keys()), True)
    return OptimizeCall(supplier, {name: value for name, value in options.items() if value})


def optimize_call(model: nn.Module, *, float32: str | None = None, recompute: bool = False) -> str:
    """`repeated_call` as code. `float32` is the name of one more module to run in float32."""
    call = repeated_call(model, recompute=recompute)
    if float32 is None:
        return str(call)
    options = dict(call.options)
    patterns = tuple(dict.fromkeys([*options.pop("float32", ()), glob.escape(float32)]))
    return str(OptimizeCall(call.supplier, {"float32": patterns, **options}))


def _chosen_by_adapter(
    model: nn.Module, supplier: str, given: dict[str, dict[nn.Module, Any]]
) -> set[nn.Module]:
    """The float32 modules that the call will choose by itself, and that need not be named."""
    unasked = {m for m, step in given.get("float32", {}).items() if step.pattern is None}
    by_name = dict(walk(model, remove_duplicate=False, unwrap=True)) if unasked else {}
    chosen = set()
    for name, module in by_name.items():
        listed = ["time_embed"] if "upcast_embeddings" in given else []
        for above in list(lineage(name))[1:] if supplier == "adapters.diffusers" else ():
            listed += getattr(by_name[above], "_keep_in_fp32_modules", None) or ()
        if name.rpartition(".")[2] in listed:
            chosen |= {part for _, part in walk(module)}
    return chosen & unasked


def _patterns(
    model: nn.Module, wanted: Collection[nn.Module], steps: Iterable[Any]
) -> tuple[str, ...]:
    """Strings that cover these modules and what they hold. `steps` know what the user wrote."""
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

    for step in steps:
        if step.pattern is not None and step.pattern.startswith(("'", '"')):
            take(ast.literal_eval(step.pattern))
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
