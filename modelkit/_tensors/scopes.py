"""Look up the options for a field: those of the call, or of an output class that contains it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkit._modules.patterns import lineage, matches
from modelkit._tensors.options import escaped, is_glob, read_options, specificity


class Scope:
    """The options of a call, or those that the class of the output called `start` declares."""

    def __init__(self, start: str, per_sample: Any = (), dims: Any = None, pad: Any = None) -> None:
        self.start = start
        self.per_sample, self.dims, self.pad = read_options(per_sample, dims, pad)
        self.patterns = [*self.per_sample.values, *self.dims.values]
        self.parents = {
            above: pattern[len(above) :].removeprefix(".")
            for pattern in self.patterns
            for above in list(lineage(pattern))[1:]
        }
        """Each proper prefix of a pattern -> the rest of it, as in "views" -> "0" for "views.0"."""

    @classmethod
    def declared(cls, start: str, options: Mapping[str, Any]) -> "Scope":
        return cls(start, options.get("per_sample", ()), options.get("dims"), options.get("pad"))

    def relative(self, name: str) -> str:
        return name[len(self.start) :].removeprefix(".")


class Instruction(NamedTuple):
    """What one pattern of `per_sample=` or `dims=` says about a field."""

    pattern: str
    is_per_sample: bool
    dim: int | None
    is_exact: bool
    """The pattern matches the field's own name, and not only one above it."""
    depth: int
    """The number of dotted parts in the outermost name that the pattern matches."""


def instruction(scopes: Sequence[Scope], name: str, allows_per_sample: bool) -> Instruction | None:
    """Find the pattern of `per_sample=` or `dims=` that applies to the field called `name`.

    `scopes` starts with the call's options, and an outer scope wins over an inner one.
    """
    found = None
    for scope in scopes:
        own = _most_specific(scope, name, allows_per_sample) if scope.patterns else None
        # An exception: dims={"views": 0} on a list of outputs only says that its items are fields.
        # The options that the outputs' own class declares still apply inside each.
        if own and (found is None or (found.dim == 0 and found.depth < _depth(scope.start))):
            found = own
    return found


def _most_specific(scope: Scope, name: str, allows_per_sample: bool) -> Instruction | None:
    name = scope.relative(name)
    per_sample = scope.per_sample.covering(name)[-1:]
    patterns = [*(per_sample if allows_per_sample else ()), *scope.dims.covering(name)[-1:]]
    if not patterns:
        return None
    pattern = max(patterns, key=lambda each: specificity(each, name))
    is_per_sample = allows_per_sample and pattern in per_sample
    dim = None if is_per_sample else scope.dims.values[pattern]
    depth = _depth(scope.start) + specificity(pattern, name)[0]
    return Instruction(pattern, is_per_sample, dim, matches(pattern, name), depth)


def _depth(name: str) -> int:
    return name.count(".") + 1 if name else 0


def names_an_item(scopes: Sequence[Scope], name: str) -> bool:
    """Whether a pattern goes into the list called `name`, as "views.0" and "views.*" do."""
    rests = (scope.parents.get(scope.relative(name), "") for scope in scopes)
    return any(rest[:1].isdigit() or (name != "" and rest[:1] == "*") for rest in rests)


def may_name_a_part(scopes: Sequence[Scope], name: str, pattern: str) -> bool:
    """Whether a pattern other than the given one could match something below `name`."""
    return any(
        scope.relative(name) in scope.parents or set(filter(is_glob, scope.patterns)) - {pattern}
        for scope in scopes
    )


def is_named_in_pad(scopes: Sequence[Scope], name: str) -> bool:
    return any(escaped(scope.relative(name)) in scope.pad.values for scope in scopes)


def filler(scopes: Sequence[Scope], name: str) -> float | None:
    """What `pad=` gives a field, if anything."""
    found = (scope.pad.get(scope.relative(name)) for scope in scopes)
    return next((value for value in found if value is not None), None)
