"""Find the modules that an option's patterns name."""

from typing import NamedTuple

from torch import nn

from modelkit._modules.patterns import Patterns, matches_of, no_match, read_patterns, written
from modelkit._modules.walk import walk


class Match(NamedTuple):
    name: str
    pattern: str
    """As it was written."""


def select(model: nn.Module, option: str, patterns: Patterns, usage: str) -> dict[nn.Module, Match]:
    """The modules that the patterns match, by their names with or without wrappers."""
    named = [
        pair for bare in (True, False) for pair in walk(model, remove_duplicate=False, unwrap=bare)
    ]
    chosen: dict[nn.Module, Match] = {}
    for pattern, found in matches_of(read_patterns(option, patterns, usage), named).items():
        if not found:
            subject = f"module of {type(model).__name__}"
            listing = "modelkit.named_modules(model, unwrap=True)"
            raise no_match(option, pattern, dict(named), subject, listing)
        for name, module in found:
            chosen.setdefault(module, Match(name or type(module).__name__, written(pattern)))
    return chosen
