"""The one grammar of options that name parts of a model or a batch, such as `float32=`.

A pattern is a dotted name, a glob over the whole name or, for modules, a class. It covers what it
matches and all that lies below that. One that covers nothing is an error with a suggestion.
"""

import difflib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

Pattern = str | type[nn.Module]
Patterns = Pattern | Iterable[Pattern]


def read_patterns(option: str, given: Any, usage: str, *, classes: bool = True) -> list[Pattern]:
    """One pattern or several, as a list. `usage` is an example for the error."""
    is_many = isinstance(given, Iterable) and not isinstance(given, (str, nn.Module))
    patterns = list(given) if is_many else [given]
    for pattern in patterns:
        is_class = classes and isinstance(pattern, type) and issubclass(pattern, nn.Module)
        if not (is_class or isinstance(pattern, str)):
            found = pattern if isinstance(pattern, type) else type(pattern).__name__
            kinds = "names, glob patterns and module classes" if classes else "names and globs"
            raise TypeError(
                f"{option} takes {kinds}, but got {found}. Pass for example {option}={usage}."
            )
    return patterns


def matches(pattern: Pattern, name: str, module: nn.Module | None = None) -> bool:
    """Whether `pattern` means this very name, or the class of the module that has it."""
    if isinstance(pattern, str):
        return name == pattern or fnmatchcase(name, pattern)
    return isinstance(module, pattern)


def covers(pattern: str, name: str) -> bool:
    """Whether `pattern` matches `name` or a name above it."""
    return any(matches(pattern, prefix) for prefix in lineage(name))


def lineage(name: str) -> Iterator[str]:
    """A name and those above it: "a.b", "a", and "" for the root."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def no_match(
    option: str, pattern: Pattern, names: Iterable[str], subject: str, listing: str
) -> ValueError:
    """The error for a pattern that covers nothing.

    `subject` is what it should have matched, as in "module of UNet". `listing` is the call that
    shows the `names`, for when none of them is close.
    """
    advice = f"See {listing} for what there is."
    if isinstance(pattern, str):
        known = list(dict.fromkeys(prefix for name in names for prefix in lineage(name)))
        if any(fnmatchcase(name, f"*.{pattern}") for name in known):
            advice = f"A pattern has to match the whole name. Did you mean '*.{pattern}'?"
        elif close := difflib.get_close_matches(pattern, known, n=1):
            advice = f"Did you mean {close[0]!r}?"
    return ValueError(f"{option}={written(pattern)} matches no {subject}. {advice}")


def written(pattern: Pattern) -> str:
    """A pattern as a user would type it."""
    if isinstance(pattern, str):
        return repr(pattern)
    return f"nn.{pattern.__name__}" if pattern in vars(nn).values() else pattern.__name__
