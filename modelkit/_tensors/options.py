"""The options that name fields, such as `dims=` and `pad=`: which pattern speaks for a field."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from modelkit._modules.patterns import PatternSet, lineage, matches, no_match, read_patterns
from modelkit._torch.graphs import called_not_traced


class Option:
    """Patterns with a value each. It remembers the names that it was asked about."""

    def __init__(self, option: str, given: Any, usage: str) -> None:
        is_unset = type(given) is tuple and not given
        patterns: Any = () if is_unset else read_patterns(option, given, usage, classes=False)
        self.option = option
        self.values: dict[str, Any] = dict.fromkeys(patterns, True)
        self.used: set[str] = set()
        self.names: list[str] = []

    @classmethod
    def with_values(
        cls, option: str, given: Any, usage: str, wanted: str, is_valid: Callable[[Any], bool]
    ) -> "Option":
        """From a mapping, whose values have to be what `wanted` says."""
        if given is None:
            return cls(option, (), usage)
        is_mapping = isinstance(given, Mapping)
        wrong = (
            [value for value in given.values() if not is_valid(value)] if is_mapping else [given]
        )
        if wrong:
            raise TypeError(
                f"{option} must be {wanted}, but got {type(wrong[0]).__name__}. Pass for example "
                f"{option}={usage}."
            )
        new = cls(option, list(given), usage)
        new.values = dict(given)
        return new

    def covering(self, name: str) -> tuple[str, ...]:
        """The patterns that cover `name`, which count as used from now on. The last one wins."""
        if not self.values:
            return ()
        self.names.append(name)
        patterns = _covering(tuple(self.values), name)
        self.used.update(patterns)
        return patterns

    def get(self, name: str, default: Any = None) -> Any:
        patterns = self.covering(name)
        return self.values[patterns[-1]] if patterns else default

    def unused(self) -> list[str]:
        return [pattern for pattern in self.values if pattern not in self.used]

    def check_all_used(self, what: str, data: object) -> None:
        for pattern in self.unused():
            subject = f"{what} in {type(data).__name__}"
            raise no_match(self.option, pattern, self.names, subject, "named_tensors(data)")


@called_not_traced
def _covering(patterns: tuple[str, ...], name: str) -> tuple[str, ...]:
    """Those that cover `name`, from the most general to the most specific.

    A pattern is more specific if it first matches further down. Then a name goes before a glob,
    and a longer glob before a shorter one.
    """
    above = list(lineage(name))[::-1]

    def rank(pattern: str) -> tuple[int, bool, int]:
        depth = next(i for i, prefix in enumerate(above) if matches(pattern, prefix))
        return depth, not is_glob(pattern), len(pattern)

    return tuple(sorted(map(str, _indexed(patterns).covering(name)), key=rank))


_indexed = lru_cache(maxsize=64)(PatternSet)


def is_glob(pattern: str) -> bool:
    return any(wildcard in pattern for wildcard in "*?[")


def escaped(name: str) -> str:
    """The pattern that matches `name` alone."""
    return "".join(f"[{c}]" if c in "*?[" else c for c in name)
