"""Work out which value goes where and what is left over, without touching the model."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.match.metadata import versions
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.match.renamed import Renamed
from modelkit._checkpoint.memory import computed, has_dense_data, is_dense, is_same
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.plan.ties import Overlap
from modelkit._checkpoint.plan.values import (
    is_one_ranks_shard,
    may_change_values,
    shape_of,
    why_values_change,
    why_wrong_shape,
)
from modelkit._checkpoint.read.stand_ins import left_out
from modelkit._checkpoint.report import LoadReport

_LEFT_OUT = (
    "Objects other than tensors and plain data are left out of a file, since loading them could "
    "run code. If you trust a class that is needed, load inside "
    "`with torch.serialization.safe_globals([TheClass]):`, and list what it is made of too. "
    "torch.serialization.get_unsafe_globals_in_checkpoint(path) names all that the file holds, "
    "apart from NumPy's dtypes, such as numpy.dtypes.Float64DType."
)


class Plan:
    """Which of the source's values goes to which of the model's keys, and what is left over.

    It is made from names and shapes alone. `check_values` then reads the values.

    A key that does not fit is *open* if the model's own loading code may yet rename or resize it.
    """

    def __init__(self, target: Target, renamed: Renamed) -> None:
        self.target, self.renamed = target, renamed
        self.loads: dict[str, str] = {}
        """The model's key -> the source's."""
        self.covered: set[str] = set()
        """The model's keys that the source lacks, but that share memory with a loaded one."""
        self.mismatched: dict[str, str] = {}
        """The model's key -> why."""
        self.colliding: dict[str, list[str]] = {}
        """The model's key -> the source's."""
        self.unexpected: list[Any] = []
        self.excused = renamed.conversion.excused
        """The model's keys that the source may lack."""
        self.passed_over = renamed.passed_over
        """The source's keys that need no place in the model."""
        self.refusals: set[str] = set()
        """Why the source is refused even with `strict=False`."""
        self.offered: dict[str, str] = {}
        """The source's open keys, by the names that the model would give them."""
        self.wanted: list[str] = []
        """The model's open keys."""
        self.accepted: set[str] = set()
        """The keys in `wanted` that the model's own code loaded, with their tied names.

        It is empty until that code has run.
        """
        self._keys_for: dict[str, list[str]] = {}
        """The first name of a weight -> the source's keys for it."""
        self.weights = _without_ties(target.weights, self.renamed.conversion.untied)
        """The first name of each weight -> all of its names."""
        self._assign()
        self.metadata = versions(renamed.entry.values, renamed.matcher, self.loads, target.values)
        self._find_open_keys()

    def with_rules(self, rename: Mapping[str, str]) -> "Plan":
        """The plan for the same source with other `rename` rules, to try out a hint."""
        return Plan(self.target, Renamed(self.target, self.renamed.entry, Rules(rename)))

    def without_open_keys(self) -> "Plan":
        """A copy in which every key that does not fit is a fault."""
        plan = copy.copy(self)
        plan.offered, plan.wanted = {}, []
        return plan

    @property
    def missing(self) -> list[str]:
        return [key for key in self._absent() if key not in self.excused]

    def _absent(self) -> list[str]:
        found = {*self.loads, *self.covered, *self.accepted, *self.mismatched, *self.colliding}
        found.update(self.renamed.ignored, self.renamed.conversion.optional)
        return [key for key in self.target.values if key not in found and self._is_needed(key)]

    @property
    def is_whole(self) -> bool:
        """Whether the source has a fitting value for each of the model's keys."""
        return not (self.missing or self.mismatched or self.colliding)

    def _find_open_keys(self) -> None:
        paths, old = self.target.loaders.key_editors, self.target.values
        if not paths:
            return
        names = Counter(self.renamed.names.get(key) for key in self.unexpected)
        self.offered = {
            name: key
            for key in self.unexpected
            if (name := self.renamed.names.get(key)) and names[name] == 1 and lies_in(name, paths)
            if not any(left_out(self.renamed.values[key]))
        }
        self.wanted = [name for name in self.missing if lies_in(name, paths)]
        for first, (key, *others) in self._keys_for.items():
            new, tied = self.renamed.values[key], self.weights[first]
            is_plain = has_dense_data(new) and is_dense(old[first]) and not others
            if is_plain and shape_of(new) != shape_of(old[first]) and first in self.mismatched:
                reached = tied if all(lies_in(name, paths) for name in tied) else []
                self.offered.update(dict.fromkeys(reached, key))
                self.wanted += reached

    @property
    def is_refused(self) -> bool:
        """Open keys do not count, since the model's own code has yet to see them."""
        if self.refusals or self.renamed.conversion.is_refused or self.renamed.unused_rules():
            return True
        if not (self.loads or self.accepted or self.offered):
            # A load of nothing is right only if both sides are empty.
            return bool(self.target.source.content or self.target.values)
        faults = {*self.missing, *self.mismatched, *self.colliding} - {*self.wanted}
        surplus = {*self.unexpected} - {*self.offered.values()}
        return self.target.options.strict and bool(faults or surplus)

    def report(self) -> LoadReport:
        excused = [key for key in self._absent() if key in self.excused]
        return LoadReport(
            missing_keys=self.missing,
            unexpected_keys=[str(key) for key in self.unexpected],
            mismatched_keys=[*self.mismatched],
            colliding_keys=[*self.colliding],
            ignored_keys=[*dict.fromkeys((*self.renamed.ignored, *self.passed_over, *excused))],
        )

    def check_values(self) -> None:
        """Withdraw the values that contradict each other, or do not fit in the model's dtypes."""
        old, weights = self.target.values, self.weights
        for name, keys in self._keys_for.items():
            # One value serves all names of a tied weight. Its other names may only repeat it.
            first, *others = (self.renamed.values[key] for key in keys)
            if name in self.loads and not all(is_same(first, other) for other in others):
                self._withdraw(name, self.colliding, keys)
        for name, key in list(self.loads.items()):
            value = self.renamed.values[key]
            if (
                name not in weights
                or is_extra_state(name)
                or not may_change_values(value, old[name])
            ):
                continue
            is_buffer = name in self.target.buffers
            if why := why_values_change(name, computed(value), old[name], is_buffer=is_buffer):
                self._withdraw(name, self.mismatched, why)
        for overlap in self.target.overlaps:
            self._check_overlap(overlap)
        self._find_open_keys()

    def _check_overlap(self, overlap: Overlap) -> None:
        weights = self.weights
        loaded = {name: self.loads[name] for name in overlap.keys if name in self.loads}
        shared = list(overlap.also_changed_by({*loaded}))
        # With strict=False a faulty key is skipped, but loading a weight that shares its memory
        # would change it all the same.
        skipped = [name for name, _ in shared if name in self.mismatched or name in self.colliding]
        values = {name: computed(self.renamed.values[key]) for name, key in loaded.items()}
        if skipped or overlap.disagree(values):
            for name in loaded:
                self._withdraw(name, self.colliding, [*loaded.values(), *skipped])
            return
        partly = {name for name, is_whole in shared if not is_whole}
        for name, _ in shared:
            self._refuse_if_ignored(weights[name], next(iter(loaded)))
            if name not in partly:
                self.covered.update(weights[name])

    def _assign(self) -> None:
        old = self.target.values
        by_name: dict[str, list[str]] = defaultdict(list)
        for key in self.renamed.values:
            name = self.renamed.names.get(key)
            if name is None or (name not in old and name not in self.renamed.ignored):
                self.unexpected.append(key)
            elif name not in self.renamed.ignored:
                by_name[name].append(key)
        for first, names in self.weights.items():
            keys = [key for name in names for key in by_name.get(name, [])]
            if not keys:
                continue
            self._keys_for[first] = keys
            self._refuse_if_ignored(names, self.renamed.names[keys[0]])
            new = self.renamed.values[keys[0]]
            if not is_one_ranks_shard(new) and (lost := next(left_out(new), None)):
                self.mismatched.update(dict.fromkeys(names, f"needs a {lost}, which was left out"))
                self.refusals.add(_LEFT_OUT)
            elif any(len(by_name.get(name, [])) > 1 for name in names):
                self.colliding.update(dict.fromkeys(names, keys))
            elif not is_extra_state(first) and (why := why_wrong_shape(new, old[first])):
                self.mismatched.update(dict.fromkeys(names, why))
            else:
                self.loads.update(dict.fromkeys(names, keys[0]))

    def _withdraw(self, first: str, faults: dict[str, Any], why: object) -> None:
        for name in self.weights[first]:
            del self.loads[name]
            faults[name] = why

    def _refuse_if_ignored(self, names: list[str], written: str) -> None:
        for name in names:
            if name in self.renamed.ignored:
                self.refusals.add(
                    f"ignore covers {name}, but it shares its memory with {written}, and loading "
                    "that would change it. Ignore all names of a tied weight, or none."
                )
                return

    def _is_needed(self, key: str) -> bool:
        """Whether the source must have `key`.

        As in torch, a checkpoint with an old BatchNorm may lack `num_batches_tracked`.
        """
        path, _, name = key.rpartition(".")
        version = (self.metadata or {}).get(path, {}).get("version") or 1
        sibling = key.removesuffix(name) + "running_mean"
        return not (name == "num_batches_tracked" and version < 2 and sibling in self.loads)


def _without_ties(weights: dict[str, list[str]], untied: Collection[str]) -> dict[str, list[str]]:
    kept = ([name for name in names if name not in untied] for names in weights.values())
    return {names[0]: names for names in (*kept, *([name] for name in untied)) if names}
