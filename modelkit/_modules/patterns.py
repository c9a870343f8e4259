"""The one grammar of options that name parts of a model or a batch, such as `float32=`.

A pattern is a dotted name, a glob over the whole name or, for modules, a class. It covers what it
matches and all that lies below that. One that covers nothing is an error with a suggestion.
"""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase, translate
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


class PatternSet:
    """All the patterns of an option, indexed so that a name is not tried against each of them.

    Examples:
        >>> patterns = PatternSet(["head", "*.norm?", nn.ReLU])
        >>> patterns.matching("body.norm1"), patterns.covering("head.weight")
        (['*.norm?'], ['head'])
    """

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.patterns = {pattern: position for position, pattern in enumerate(patterns)}
        self._classes = [pattern for pattern in self.patterns if not isinstance(pattern, str)]
        # A name that a glob matches contains each stretch of text between the glob's wildcards. So
        # a glob is filed under its rarest stretch, and tried only on the names that contain that.
        stretches = {
            pattern: re.split(r"(?s)\[.*\]|[*?]", pattern)
            for pattern in self.patterns
            if isinstance(pattern, str) and re.search(r"[*?[]", pattern)
        }
        counts = Counter(text for texts in stretches.values() for text in texts)
        self._globs: dict[str, list[tuple[str, re.Pattern[str]]]] = defaultdict(list)
        for glob, texts in stretches.items():
            rarest = min(texts, key=lambda text: (not text, counts[text]))
            self._globs[rarest].append((glob, re.compile(translate(glob))))
        self._lengths = {len(text) for text in self._globs}

    def matching(self, name: str, module: nn.Module | None = None) -> list[Pattern]:
        """The patterns that mean this very name, or the class of the module that has it."""
        return self._find(name, {name: module})

    def covering(self, name: str, modules: Mapping[str, nn.Module] | None = None) -> list[Pattern]:
        """The patterns that match `name` or a name above it. Classes are looked up in `modules`."""
        if not self.patterns:
            return []
        return self._find(name, {path: (modules or {}).get(path) for path in lineage(name)})

    def _find(self, longest: str, named: Mapping[str, nn.Module | None]) -> list[Pattern]:
        found: set[Pattern] = {name for name in named if name in self.patterns}
        texts = {longest[i : i + n] for n in self._lengths for i in range(len(longest) - n + 1)}
        for text in texts & self._globs.keys():
            found.update(glob for glob, regex in self._globs[text] if any(map(regex.match, named)))
        for cls in self._classes:
            if any(isinstance(module, cls) for module in named.values()):
                found.add(cls)
        return sorted(found, key=self.patterns.__getitem__)


def matches_of(
    patterns: Iterable[Pattern], named: Iterable[tuple[str, Any]]
) -> dict[Pattern, list[tuple[str, Any]]]:
    """Each pattern -> the pairs of a name and its module, or other value, that it matches."""
    index = PatternSet(patterns)
    found: dict[Pattern, list[tuple[str, Any]]] = {pattern: [] for pattern in index.patterns}
    for name, value in named:
        for pattern in index.matching(name, value):
            found[pattern].append((name, value))
    return found


def matches(pattern: Pattern, name: str, module: nn.Module | None = None) -> bool:
    """Whether `pattern` means this very name, or the class of the module that has it.

    For a whole option, use `PatternSet` or `matches_of`: a loop over this takes quadratic time.
    """
    if isinstance(pattern, str):
        return name == pattern or fnmatchcase(name, pattern)
    return isinstance(module, pattern)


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
