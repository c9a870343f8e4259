"""Find the entry of a training checkpoint that holds the model's weights, and never guess."""

import difflib
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from modelkit._checkpoint.match.entries import Entry, entries, is_tensor, joined, selected
from modelkit._checkpoint.match.names import Matcher, SourceKeys
from modelkit._checkpoint.match.rename import Parts, parts_of
from modelkit._checkpoint.match.renamed import Renamed
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.plan.values import shape_of
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.report import CheckpointError

# Making a Plan takes time in proportion to the model, and an optimiser may have an entry for each
# weight. So only this many of the largest entries get one, and the others get a count of their
# matching keys.
_MAX_PLANS = 8
_SHOWN = 12


class _Candidate:
    """An entry, and how many of the model's keys it has."""

    def __init__(self, entry: Entry, target: Target, *, is_large: bool) -> None:
        self.entry, self.size, self._target = entry, _size(entry), target
        self.fits: int
        """How many of its keys match one of the model's in name and shape."""
        self.name_matches: int
        """Breaks ties in `fits`, by also counting the keys that match in name only."""
        self.fits_under_prefix: Counter[Parts] = Counter()
        """A prefix -> how many of its unmatched keys would fit if that prefix were removed."""
        self.fits_in_submodule = 0
        """The most of its unmatched keys that would fit if one submodule's path were prepended."""
        if is_large:
            self._count_by_plan()
        else:
            self._count_by_names()

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self._target, Renamed(self._target, self.entry, self._target.options.rules))

    def _count_by_names(self) -> None:
        target, values = self._target, self.entry.values
        names = Matcher(values, target.keys, target.options.rules).bare
        shared = [(key, name) for key, name in names.items() if name in target.values]
        self.name_matches = len(shared)
        self.fits = sum(
            shape_of(values[key]) == shape_of(target.values[name])
            for key, name in shared
            if not target.is_ignored(name)
        )

    def _count_by_plan(self) -> None:
        plan, values = self.plan, self.entry.values
        self.fits, self.name_matches = len(plan.loads) + len(plan.colliding), len(plan.mismatched)
        theirs = {
            plan.renamed.matcher.keys.unwrapped(key): shape_of(values[key])
            for key in plan.unexpected
            if isinstance(key, str) and key in values
        }
        if theirs:
            ours = {parts_of(key): shape_of(value) for key, value in self._target.values.items()}
            self.fits_under_prefix = _prefixes(theirs, ours)
            self.fits_in_submodule = max(_prefixes(ours, theirs).values(), default=0)

    def fits_elsewhere(self) -> int:
        """The most of the model's keys that it has if a prefix is added or removed."""
        return max([self.fits_in_submodule, *self.fits_under_prefix.values()])

    def choices(self, threshold: float) -> Iterator[Entry]:
        """The ways to select it that give at least `threshold` of the model's keys."""
        if self.fits >= threshold or self.fits_in_submodule >= threshold:
            yield self.entry
        for prefix, count in self.fits_under_prefix.items():
            if count >= threshold:
                yield self.entry._replace(prefix=(*self.entry.prefix, *prefix))


def _size(entry: Entry) -> int:
    return sum(map(is_tensor, entry.values.values()))


def _prefixes(longer: Mapping[Parts, Any], shorter: Mapping[Parts, Any]) -> Counter[Parts]:
    """A prefix -> how many keys of `shorter` it turns into a key of `longer` of the same shape."""
    return Counter(
        parts[:cut]
        for parts, shape in longer.items()
        for cut in range(1, len(parts))
        if shorter.get(parts[cut:], ...) == shape
    )


def choose(target: Target) -> Plan:
    """The plan for the one entry of the source that fits the model."""
    found = list(_entries(target))
    largest = {*map(id, sorted(found, key=_size, reverse=True)[:_MAX_PLANS])}
    candidates = [_Candidate(entry, target, is_large=id(entry) in largest) for entry in found]
    # If no name matches anywhere, take the entry that comes closest, so the error describes it.
    best = max(candidates, key=lambda c: (c.fits, c.name_matches, c.fits_elsewhere(), c.size))
    if len(rivals := _rivals(candidates, best, target.options.strict)) > 1:
        labels = " and ".join(entry.label(target.source.label) for entry in rivals[:_SHOWN])
        raise CheckpointError(
            f"Several entries fit {target.name}, wholly or nearly: {labels}. Nothing was loaded. "
            f"Choose one:\n{_selectors(rivals)}"
        )
    return best.plan


def _rivals(candidates: list[_Candidate], best: _Candidate, strict: bool) -> list[Entry]:
    """The entries that the user may mean, the best among them."""
    most = max(max(one.fits, one.fits_elsewhere()) for one in candidates)
    if not most and best.plan.offered:
        # Only the model's own code could tell which entry fits, and it must not run for each. So
        # every entry of a similar size is a rival.
        return [one.entry for one in candidates if one.size * 2 >= best.size > 0]
    # The weights that the user wants may lack a key, while an EMA copy or an optimiser's moments
    # fit whole. So every entry with half as many matching keys as the best is a rival.
    threshold = max((best.fits or most) / 2, 1)
    rivals: list[Entry] = []
    for one in candidates:
        # If the best entry fits as it is, its own sub-networks are no rivals to it.
        rivals += [best.entry] if one is best and best.fits else one.choices(threshold)
    if not (strict or best.plan.is_whole):
        # A partial load would go through without an error, so any other match makes it a guess.
        rivals += [one.entry for one in candidates if 0 < one.fits < threshold]
    return rivals


def _entries(target: Target) -> Iterator[Entry]:
    source, select = target.source, target.options.select
    if select is None:
        yield from _all_entries(source.content, target)
        return
    found = selected(source.content, select)
    if not found:
        raise CheckpointError(_not_found(source, select))
    for entry in found:
        # Load the selected mapping itself if any of its keys is the model's. Otherwise join its
        # children's state dicts, or else search below it.
        names = Matcher(entry.values, target.keys, target.options.rules).bare.values()
        has_model_keys = entry.prefix or any(name in target.values for name in names)
        whole = entry if has_model_keys else joined(entry, _children(target))
        yield from [whole] if whole else entries(entry.values, entry.path)


def _all_entries(content: Mapping[Any, Any], target: Target) -> list[Entry]:
    """A checkpoint may hold a state dict for each child of the model. Those count as one entry."""
    children, found = _children(target), list(entries(content))
    whole = joined(found[0], children)
    if whole is None:
        return found
    return [whole, *(entry for entry in found[1:] if entry.path[0] not in children)]


def _children(target: Target) -> Collection[str]:
    return dict.fromkeys(key.partition(".")[0] for key in target.values)


def _selectors(choices: Iterable[Entry]) -> str:
    lines = list(dict.fromkeys(f"  select={entry.selector()!r}" for entry in choices))
    rest = [f"  and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "\n".join([*lines[:_SHOWN], *rest])


def _not_found(source: Source, select: str) -> str:
    known: dict[str, Entry] = {}
    for entry in entries(source.content):
        names = [key for key, v in entry.values.items() if isinstance(key, str) and is_tensor(v)]
        keys = SourceKeys(names)
        prefixes = [(), *(keys.unwrapped(name)[:-1][:1] for name in names)] if names else []
        for choice in (entry._replace(prefix=prefix) for prefix in prefixes):
            known[choice.selector()] = choice
    known.pop("", None)
    close = difflib.get_close_matches(select, known, n=1)
    listing = f"It has:\n{_selectors(known.values())}" if known else "Leave select out."
    advice = f"Did you mean select={close[0]!r}?" if close else listing
    return f"select={select!r} names no entry or prefix of {source.label}. {advice}"
