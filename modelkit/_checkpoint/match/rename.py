"""The rules of `rename`: prefixes, and names at any depth."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from modelkit._modules.wrappers import wrapped_names

Parts = tuple[str, ...]
Span = tuple[int, int]


def parts_of(key: str) -> Parts:
    return tuple(key.split(".")) if key else ()


def match_at(parts: Parts, is_wrapper: Sequence[bool], start: int, wanted: Parts) -> Span | None:
    """Match `wanted` against `parts` from index `start`, and return the span, or None.

    Parts that `is_wrapper` flags may be skipped, so `wanted` need not name the wrappers.
    """
    end, matched = start, 0
    while matched < len(wanted) and end < len(parts):
        if parts[end] == wanted[matched]:
            matched += 1
        elif not is_wrapper[end]:
            return None
        elif matched == 0:
            start += 1
        end += 1
    return (start, end) if matched == len(wanted) else None


class _Rule(NamedTuple):
    written: str
    old: list[Parts]
    """The runs of names before, between and after the stars. A prefix rule has one."""
    new: list[Parts]


class Rules:
    """Every rule reads the source's name, and none reads what another has made of it."""

    def __init__(self, rename: object) -> None:
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(prefix, str) for pair in rename.items() for prefix in pair
        ):
            raise TypeError(
                f"rename must map old key prefixes to new ones, as strings, but got {rename!r}. "
                'Pass for example {"backbone": "encoder"}.'
            )
        self.given: dict[str, str] = dict(rename)
        rules = [_read(old, new) for old, new in self.given.items()]
        self.names = {part for rule in rules for run in rule.old for part in run}
        """The parts of names that the rules look for."""
        self._wrappers = wrapped_names()
        # The prefix rules, indexed by their parts without wrappers' names, so that finding a key's
        # rule takes one lookup for each of its parts.
        self._prefixes: dict[Parts, list[_Rule]] = defaultdict(list)
        for rule in rules:
            if len(rule.old) == 1:
                self._prefixes[self._without_wrappers(rule.old[0])].append(rule)
        globs = (rule for rule in rules if len(rule.old) > 1)
        self._globs = sorted(globs, key=lambda rule: -sum(map(len, rule.old)))

    def apply(self, parts: Parts, is_wrapper: Sequence[bool]) -> tuple[Parts, set[str]]:
        """The new name, and the rules that match the old one, whether or not they prevail."""
        matches = [*self._prefix_matches(parts, is_wrapper)]
        matched = {rule.written for rule, _ in matches}
        edits: dict[Span, Parts] = {}
        if matches:
            # The longest prefix wins. Wrappers' names only break a tie.
            rule, span = max(
                reversed(matches),
                key=lambda match: (is_wrapper[: match[1][1]].count(False), len(match[0].old[0])),
            )
            edits[span] = rule.new[0]
        for rule in self._globs:
            for spans in _glob_matches(parts, is_wrapper, rule.old):
                matched.add(rule.written)
                runs = zip(spans, rule.old, rule.new, strict=True)
                # Mark the rule's last parts as taken even if it leaves them unchanged. A rule such
                # as {"*.a.b": "*.a.b"} can then exempt them from a shorter one.
                wanted = {span: new for span, old, new in runs if old != new or span == spans[-1]}
                if not any(_clash(one, two) for one in wanted.items() for two in edits.items()):
                    edits.update(wanted)
        for (start, end), new in sorted(edits.items(), reverse=True):
            parts = (*parts[:start], *new, *parts[end:])
        return parts, matched

    def _prefix_matches(
        self, parts: Parts, is_wrapper: Sequence[bool]
    ) -> Iterator[tuple[_Rule, Span]]:
        names = self._without_wrappers(parts)
        for length in range(len(names) + 1):
            for rule in self._prefixes.get(names[:length], ()):
                if (span := match_at(parts, is_wrapper, 0, rule.old[0])) is not None:
                    yield rule, span

    def _without_wrappers(self, parts: Parts) -> Parts:
        return tuple(part for part in parts if part not in self._wrappers)


def _read(old: str, new: str) -> _Rule:
    sides = [[parts_of(run.strip(".")) for run in side.split("*")] for side in (old, new)]
    has_star_in_name = any("*" in p and p != "*" for side in (old, new) for p in parts_of(side))
    if has_star_in_name or len(sides[0]) != len(sides[1]):
        raise ValueError(
            f"Cannot read the rename rule {old!r}: {new!r}. A * stands for whole parts of a name, "
            'and both sides need the same number of them, as in {"*.linear1": "*.fc1"}.'
        )
    # A rule covers all that follows it anyway, so a star at the end of both sides adds nothing.
    while len(sides[0]) > 1 and not (sides[0][-1] or sides[1][-1]):
        sides = [side[:-1] for side in sides]
    if len(sides[0]) > 1 and not all(sides[0][1:]):
        raise ValueError(
            f"Cannot read the rename rule {old!r}: {new!r}. Put a name after each *, to say where "
            "it ends."
        )
    return _Rule(old, *sides)


def _glob_matches(
    parts: Parts, is_wrapper: Sequence[bool], runs: list[Parts]
) -> Iterator[list[Span]]:
    """Yield each way in which a rule with `*` matches `parts`, as one span for each run.

    `runs` are the names before, between and after the stars. The first run must match at the start
    of the key, and each middle run takes its earliest match. Every later match of the last run
    gives one result.
    """
    first = match_at(parts, is_wrapper, 0, runs[0])
    if first is None:
        return
    spans = [first]
    for index, run in enumerate(runs[1:], 2):
        starts = range(spans[-1][1], len(parts))
        found = [span for start in starts if (span := match_at(parts, is_wrapper, start, run))]
        if index == len(runs) or not found:
            yield from ([*spans, span] for span in found)
            return
        spans.append(found[0])


def _clash(one: tuple[Span, Parts], two: tuple[Span, Parts]) -> bool:
    (start, end), (other_start, other_end) = one[0], two[0]
    return one != two and (one[0] == two[0] or (start < other_end and other_start < end))
