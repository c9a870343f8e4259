"""Suggest `rename` rules where the evidence leaves one reading, and list the candidates elsewhere.

A wrong rule would load without an error, so only two things count as evidence: a name that both
sides share, and a shape that just one layer has on each side. The order of the keys never does.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from modelkit._checkpoint.match.rename import Parts, parts_of
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.plan.values import shape_of

# One rule can reveal another: once a renamed block is matched, so are the renamed layers in it.
_ROUNDS = 6
_GROUPS, _NAMES = 3, 6


class _Side:
    """The keys of the source or of the model, under the names that the model would use."""

    def __init__(self, shapes: Mapping[Parts, Hashable], unmatched: set[Parts]) -> None:
        self.shapes, self.unmatched = shapes, unmatched
        """The shape of each key, and the keys that have no counterpart yet."""
        self.below: dict[Parts, list[Parts]] = defaultdict(list)
        self.children: dict[Parts, dict[Parts, None]] = defaultdict(dict)
        self.endings: dict[tuple[Parts, Hashable], list[Parts]] = defaultdict(list)
        self.matched: set[Parts] = set()
        """The prefixes of the keys that have a counterpart."""
        for key, shape in shapes.items():
            for cut in range(len(key) + 1):
                self.below[key[:cut]].append(key)
                if key not in unmatched:
                    self.matched.add(key[:cut])
                if cut < len(key):
                    self.children[key[:cut]][key[: cut + 1]] = None
                    self.endings[key[cut:], shape].append(key)

    def contents(self, node: Parts) -> Hashable:
        """The shapes below a node, whatever their names."""
        return frozenset(Counter(self.shapes[key] for key in self.below[node]).items())

    def innermost(self, node: Parts) -> Parts:
        """Skip the containers that hold only one module."""
        while len(inner := self.children[node]) == 1 and (only := next(iter(inner))):
            if only in self.shapes:
                break
            node = only
        return node


class Hints(NamedTuple):
    rename: dict[str, str] | None
    """The user's rules and the suggested ones. None if there is no suggestion."""
    candidates: list[str]
    """Lines that list the layers of equal shapes, among which the user has to choose."""


def hints(plan: Plan) -> Hints:
    first = plan
    for _ in range(_ROUNDS):
        source, model, saved_as = _sides(plan)
        moves = list(_moves_by_name(source, model)) or list(_moves_by_shape(source, model))
        rules = dict(plan.renamed.rules.given)
        for old, new in moves:
            # A rule has to speak of the source's names, which earlier rules may have changed.
            key = source.below[old][0]
            saved, tail = saved_as[key], key[len(old) :]
            if saved[len(saved) - len(tail) :] == tail:
                rules[".".join(saved[: len(saved) - len(tail)])] = ".".join(new)
        if rules == plan.renamed.rules.given:
            break
        trial = plan.with_rules(rules)
        if not (trial.loads.items() > plan.loads.items()):
            break
        plan = trial
    return Hints(None if plan is first else _shortened(first, plan), _candidates(*_sides(plan)))


def _sides(plan: Plan) -> tuple[_Side, _Side, dict[Parts, Parts]]:
    """The source's keys, the model's, and the name under which each of the source's was saved."""
    names = plan.renamed.names
    keys = {parts_of(names[key]): key for key in plan.renamed.values if key in names}
    unexpected = set(plan.unexpected)
    source = _Side(
        {name: shape_of(plan.renamed.values[key]) for name, key in keys.items()},
        {name for name, key in keys.items() if key in unexpected},
    )
    shapes = {parts_of(key): shape_of(value) for key, value in plan.target.values.items()}
    model = _Side(shapes, {parts_of(key) for key in plan.missing})
    saved_as = {name: plan.renamed.matcher.keys.unwrapped(key) for name, key in keys.items()}
    return source, model, saved_as


def _moves_by_name(source: _Side, model: _Side) -> Iterator[tuple[Parts, Parts]]:
    """Yield (old prefix, new prefix) pairs, found from how unmatched keys end.

    An ending counts if, with its shape, it occurs exactly once in the source and once in the model.
    """
    votes: dict[tuple[Parts, Parts], None] = {}
    for key, shape in source.shapes.items():
        endings = ((key[cut:], shape) for cut in range(len(key)) if key in source.unmatched)
        ending = next((ending for ending in endings if ending in model.endings), None)
        if ending is None or len(source.endings[ending]) > 1 or len(model.endings[ending]) > 1:
            continue
        [other], shared = model.endings[ending], len(ending[0])
        # A shared last part such as "weight" is no evidence, unless it is the whole key.
        if other in model.unmatched and (shared > 1 or shared in (len(key), len(other))):
            old, new = key[:-shared], other[:-shared]
            while old in source.matched:
                old, new = key[: len(old) + 1], other[: len(new) + 1]
            votes[old, new] = None
    olds, news = Counter(old for old, _ in votes), Counter(new for _, new in votes)
    for old, new in votes:
        if olds[old] > 1 or news[new] > 1:
            continue
        keys = {key: (*new, *key[len(old) :]) for key in source.below[old]}
        arrive = sum(model.shapes.get(to, ...) == source.shapes[key] for key, to in keys.items())
        places = sum(key in model.unmatched for key in model.below[new])
        if arrive * 2 > min(len(keys), places):
            yield old, new


def _moves_by_shape(source: _Side, model: _Side) -> Iterator[tuple[Parts, Parts]]:
    """Children of one parent that changed their name, and have no sibling of their shapes.

    A sibling counts even if both sides have its name: norm3 may have become norm2, and norm2
    something else. And if any sibling is left without a counterpart, layers were added or removed,
    so an equal shape may be chance.
    """
    parents: list[Parts] = [()]
    while parents:
        parent = parents.pop()
        alike: dict[Hashable, tuple[list[Parts], list[Parts]]] = defaultdict(lambda: ([], []))
        for index, side in enumerate((source, model)):
            for child in side.children[parent]:
                alike[side.contents(child)][index].append(child)
        has_orphan = any(
            child not in side.matched
            for olds, news in alike.values()
            for side, children in ((source, olds), (model, news))
            for child in children
            if len(olds) != len(news) and not (child in source.below and child in model.below)
        )
        for olds, news in alike.values():
            if len(olds) == len(news) == 1 and olds != news:
                if has_orphan:
                    continue
                old, new = olds[0], news[0]
                is_leaf = old in source.shapes, new in model.shapes
                if not (old in model.below or new in source.below or is_leaf[0] != is_leaf[1]):
                    yield source.innermost(old), model.innermost(new)
            # Go on into the children that both sides have. Skip them if the source has another
            # child of the same shapes, since that may be the real counterpart.
            elif all(child in model.below for child in olds):
                parents += [child for child in olds if child not in source.shapes]


def _shortened(given: Plan, plan: Plan) -> dict[str, str]:
    """Replace the same rule for many blocks by one rule with a star, if that loads the same."""
    rules = plan.renamed.rules.given
    ends = {
        old: (parts_of(old)[-1], parts_of(new)[-1])
        for old, new in rules.items()
        if old and new and old not in given.renamed.rules.given
    }
    counts = Counter(ends.values())
    short = {old: new for old, new in rules.items() if counts[ends.get(old, ("", ""))] < 2}
    short |= {f"*.{old}": f"*.{new}" for (old, new), n in counts.items() if n > 1 and old != new}
    is_same = short != rules and plan.with_rules(short).loads == plan.loads
    return short if is_same else rules


def _candidates(source: _Side, model: _Side, saved_as: Mapping[Parts, Parts]) -> list[str]:
    alike: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((source, model)):
        layers = {key[:-1] or key: key for key in side.shapes if key in side.unmatched}
        for layer, key in layers.items():
            name = key if side is model else saved_as[key]
            alike[side.contents(layer)][index].append(".".join(name[:-1] or name))
    groups = [(olds, news) for olds, news in alike.values() if olds and news]
    lines = [f"  {_some(olds)} in the source; {_some(news)} in the model" for olds, news in groups]
    return lines[:_GROUPS]


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    return ", ".join(names[:_NAMES]) + rest
