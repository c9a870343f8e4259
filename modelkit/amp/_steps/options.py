"""What `optimize` was asked for, kept as data on each module that it reached.

A second call replaces the first, so advice has to repeat the earlier options. They lie on each
module and not on the model, because a part may be optimised, copied or audited by itself.
"""

import dataclasses
from collections.abc import Collection, Mapping

from torch import nn

from modelkit._modules.walk import walk
from modelkit._stored import reduce_by_id
from modelkit.amp._steps.float32 import Float32

_OPTIONS = "_modelkit_options"


@dataclasses.dataclass(frozen=True)
class Options:
    """What one module remembers of the call."""

    supplier: str
    """The call was `modelkit.<supplier>.optimize`."""
    names: frozenset[str]
    """The options that reach this module, such as "recompute" and "float32"."""
    chosen_as: str | None = None
    """If the adapter put this module in float32 unasked, its name in the model of that call."""

    __reduce__ = reduce_by_id


def options_of(module: nn.Module) -> Options | None:
    """Return the options that `optimize` recorded on `module`, or None if it recorded none.

    A module that was pickled by 0.1.0 or 0.2.0 also gives None, since those stored only its steps.
    """
    return vars(module).get(_OPTIONS)


def forget_options(module: nn.Module) -> None:
    vars(module).pop(_OPTIONS, None)


def store_options(
    model: nn.Module,
    supplier: str,
    changed: Collection[nn.Module],
    reach: Mapping[str, Collection[nn.Module]],
    in_float32: Mapping[nn.Module, Float32],
) -> None:
    """Record the call on each module that it reached.

    `changed` are the modules that got steps, and `reach` has the modules that each option affects.
    """
    for name, module in walk(model, unwrap=True):
        forget_options(module)
        names = frozenset(option for option, modules in reach.items() if module in modules)
        if names or module in changed:
            is_unasked = module in in_float32 and in_float32[module].pattern is None
            vars(module)[_OPTIONS] = Options(supplier, names, name if is_unasked else None)
