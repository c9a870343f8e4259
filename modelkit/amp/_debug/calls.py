"""Write the `optimize` call to advise. It replaces any earlier call, so it repeats its options."""

import dataclasses
import glob
import importlib
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import nn

from modelkit._modules.patterns import lineage, matches_of
from modelkit._modules.walk import walk
from modelkit.amp._cast.convert import check_model
from modelkit.amp._cast.steps import cast_steps
from modelkit.amp._rules import CORE, supplier_for
from modelkit.amp._steps.forward import steps_of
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


class Code(str):
    """An expression, which a call shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def repeated_call(
    model: nn.Module,
    supplier: str | None = None,
    *,
    recompute: bool = False,
    functional: Collection[nn.Module] = (),
    float32: str | None = None,
) -> OptimizeCall | None:
    """The call that keeps what `model` has been given, and adds these. `float32` is a pattern.

    None if there is no such call: two adapters have had a part each, or the model was stored by a
    release that kept no options.
    """
    reach: dict[str, set[nn.Module]] = {"float32": set(), "functional": set(functional)}
    adapters = set()
    for name, module in walk(model, unwrap=True):
        if (given := options_of(module)) is None:
            if len(steps_of(module)) > len(cast_steps(module)):
                return None
            continue
        adapters |= {given.supplier} - {CORE}
        # If an adapter put this module in float32 unasked, it will do so again, and `float32=` need
        # not name it. That fails if the module that declared it lies above `model`.
        is_chosen_again = given.chosen_as is not None and name.endswith(given.chosen_as)
        for option in given.names - {"float32"} if is_chosen_again else given.names:
            reach.setdefault(option, set()).add(module)
    if len(adapters) > 1:
        return None
    supplier = next(iter(adapters), supplier) or supplier_for(module for _, module in walk(model))
    options: dict[str, Any] = {
        "float32": (*patterns_for(model, reach["float32"]), *filter(None, [float32])),
        "recompute": recompute or "recompute" in reach,
        "functional": patterns_for(model, reach["functional"]),
    }
    options |= dict.fromkeys(sorted(reach.keys() - options.keys()), True)
    return OptimizeCall(supplier, {name: value for name, value in options.items() if value})


def can_cast(model: nn.Module) -> bool:
    """False if `cast` would refuse it for being distributed or offloaded."""
    try:
        check_model(model)
    except ValueError:
        return False
    return True


def patterns_for(model: nn.Module, wanted: Collection[nn.Module]) -> tuple[str, ...]:
    """Names and globs that cover these modules and what they hold, and nothing else."""
    if not wanted:
        return ()
    by_name = list(walk(model, remove_duplicate=False, unwrap=True))
    names = dict.fromkeys(name for name, module in by_name if module in wanted)
    covered = {module for name, module in by_name if any(up in names for up in lineage(name))}
    # "blocks.*.norm" is shorter than a name for each block, if all of them are meant.
    groups = defaultdict(list)
    for name in names:
        if not any(up in names for up in list(lineage(name))[1:]):
            exact = glob.escape(name)
            groups[re.sub(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)", "*", exact)].append(exact)
    # A pattern matches names with wrappers in them too.
    found = matches_of(groups, [*by_name, *walk(model, remove_duplicate=False)])
    patterns = []
    for general, group in groups.items():
        is_safe = len(group) > 1 and all(module in covered for _, module in found[general])
        patterns += [general] if is_safe else group
    return tuple(patterns)
