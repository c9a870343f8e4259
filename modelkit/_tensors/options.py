"""The options that name fields, such as `dims=` and `pad=`: which pattern speaks for a field."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Integral, Real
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
        patterns = covering(tuple(self.values), name)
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


def read_options(per_sample: Any, dims: Any, pad: Any) -> tuple[Option, Option, Option]:
    """Check the types of the options that say how to read and join batches."""
    return (
        Option("per_sample", per_sample, '("boxes", "*.ids")'),
        Option.with_values(
            "dims", dims, '{"state": 1}', "a dict of dimensions, or None for a constant", _is_dim
        ),
        Option.with_values(
            "pad",
            pad if pad is None or isinstance(pad, Mapping) else {"*": pad},
            '{"labels": -100}',
            "a number, or a dict of numbers",
            lambda filler: isinstance(filler, Real),
        ),
    )


def declare_options(cls: Any, per_sample: Any, dims: Any, pad: Any, keep_dtype: Any) -> None:
    """Store an output class's keywords on it, together with those of its bases."""
    options = *read_options(per_sample, dims, pad), Option("keep_dtype", keep_dtype, '"timestep"')
    fields = cls.__modelkit_layout__.fields
    for option in options:
        for pattern in option.values:
            # What lies within a field is not known yet, so only the first part can be checked.
            if pattern and not any(matches(pattern.partition(".")[0], name) for name in fields):
                subject, listing = f"field of {cls.__name__}", "its annotations"
                raise no_match(option.option, pattern, fields, subject, listing)
    cls.__modelkit_keywords__ = {option.option: option.values for option in options}

    merged: dict[str, dict[str, Any]] = {option.option: {} for option in options}
    for base in reversed(cls.__mro__):
        own = vars(base).get("__modelkit_keywords__", {})
        # A subclass may turn its base's constant into a list of samples, or the reverse.
        for pattern in *own.get("per_sample", ()), *own.get("dims", ()):
            merged["per_sample"].pop(pattern, None)
            merged["dims"].pop(pattern, None)
        for name, values in own.items():
            merged[name].update(values)
    cls.__modelkit_options__ = {name: values for name, values in merged.items() if values}


def _is_dim(value: Any) -> bool:
    return value is None or (isinstance(value, Integral) and not isinstance(value, bool))


@called_not_traced
def covering(patterns: tuple[str, ...], name: str) -> tuple[str, ...]:
    """Those that cover `name`, from the most general to the most specific."""
    found = map(str, _indexed(patterns).covering(name))
    return tuple(sorted(found, key=lambda pattern: specificity(pattern, name)))


def specificity(pattern: str, name: str) -> tuple[int, bool, int]:
    """A key that sorts the patterns which cover `name`.

    A pattern is more specific if its first match lies deeper. Then a name goes before a glob, and a
    longer glob before a shorter one.
    """
    above = list(lineage(name))[::-1]
    depth = next(i for i, prefix in enumerate(above) if matches(pattern, prefix))
    return depth, not is_glob(pattern), len(pattern)


_indexed = lru_cache(maxsize=64)(PatternSet)


def is_glob(pattern: str) -> bool:
    return any(wildcard in pattern for wildcard in "*?[")


def escaped(name: str) -> str:
    """The pattern that matches `name` alone."""
    return "".join(f"[{c}]" if c in "*?[" else c for c in name)
