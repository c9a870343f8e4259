"""Work out which value goes where and what is left over, without touching the model."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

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
    may_be_misread,
    misfit,
    misread,
    shape_of,
)
from modelkit._checkpoint.read.stand_ins import left_out
from modelkit._checkpoint.report import LoadReport


class OpenKeys(NamedTuple):
    """The keys that do not fit, but that the model's own loading code may yet rename or resize."""

    offered: dict[str, str]
    """A name that the model lacks, or has in another shape -> the source's key."""
    wanted: list[str]
    """The model's keys that are missing or have another shape."""


class Settlement(NamedTuple):
    """What the model's own code did with the open keys."""

    loaded: set[str]
    """The model's keys that it gave a value from the source."""
    excused: set[str]
    """The model's keys that it lets the source lack."""
    mismatched: dict[str, str]
    """The model's keys for which it came up with a value that does not fit -> why."""
    used: set[str]
    """The source's keys that it read."""
    passed_over: list[str]
    """The source's keys that it dropped on purpose."""


class Plan:
    """Which of the source's values goes to which of the model's keys, and what is left over.

    It is made from names and shapes alone. `check_values` then reads the values.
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
        self.accepted: set[str] = set()
        """The open keys that the model's own code has loaded. Empty until that has run."""
        self._claims: dict[str, list[str]] = {}
        """The first name of a weight -> the source's keys for it."""
        self.weights = _without_ties(target.weights, self.renamed.conversion.untied)
        """The first name of each weight -> all of its names."""
        self._assign()
        self.metadata = versions(renamed.given, renamed.matcher, self.loads, target.values)

    def with_rules(self, rename: Mapping[str, str]) -> "Plan":
        """The plan for the same source with other `rename` rules, to try out a hint."""
        return Plan(self.target, Renamed(self.target, self.renamed.given, Rules(rename)))

    @property
    def missing(self) -> list[str]:
        return [key for key in self._absent() if key not in self.renamed.conversion.excused]

    def _absent(self) -> list[str]:
        settled = {
            *self.loads,
            *self.covered,
            *self.mismatched,
            *self.colliding,
            *self.renamed.ignored,
        }
        settled |= self.renamed.conversion.optional | self.accepted
        return [key for key in self.target.values if key not in settled and self._is_needed(key)]

    @property
    def is_whole(self) -> bool:
        """Whether the source has a fitting value for each of the model's keys."""
        return not (self.missing or self.mismatched or self.colliding)

    def open_keys(self) -> OpenKeys:
        paths, old = self.target.loaders.judge_keys, self.target.values
        if not paths:
            return OpenKeys({}, [])
        names = Counter(self.renamed.names.get(key) for key in self.unexpected)
        offered = {
            name: key
            for key in self.unexpected
            if (name := self.renamed.names.get(key)) and names[name] == 1 and lies_in(name, paths)
            if not any(left_out(self.renamed.values[key]))
        }
        wanted = [name for name in self.missing if lies_in(name, paths)]
        for first, (key, *others) in self._claims.items():
            new, tied = self.renamed.values[key], self.weights[first]
            is_plain = has_dense_data(new) and is_dense(old[first]) and not others
            if is_plain and shape_of(new) != shape_of(old[first]) and first in self.mismatched:
                reached = tied if all(lies_in(name, paths) for name in tied) else []
                offered.update(dict.fromkeys(reached, key))
                wanted += reached
        return OpenKeys(offered, wanted)

    def settle(self, outcome: Settlement) -> None:
        self.accepted = {n for tie in self.weights.values() if outcome.loaded & {*tie} for n in tie}
        self.renamed.conversion.excused |= outcome.excused
        faults = self.mismatched | outcome.mismatched
        self.mismatched = {name: why for name, why in faults.items() if name not in self.accepted}
        self.renamed.passed_over += outcome.passed_over
        gone = {*outcome.used, *outcome.passed_over}
        self.unexpected = [key for key in self.unexpected if key not in gone]

    def is_refused(self, strict: bool, pending: OpenKeys | None = None) -> bool:
        """The keys in `pending` do not count, since the model's own code has yet to see them."""
        offered, wanted = pending or ({}, [])
        faults = {*self.missing, *self.mismatched, *self.colliding} - {*wanted}
        surplus = {*self.unexpected} - {*offered.values()}
        has_work = self.loads or self.accepted or offered
        is_futile = not has_work and (self.target.source.content or self.target.values)
        is_wrong = is_futile or self.renamed.conversion.is_refused or self.renamed.unused_rules()
        return bool(is_wrong or (strict and (faults or surplus)))

    def report(self) -> LoadReport:
        excused = [key for key in self._absent() if key in self.renamed.conversion.excused]
        unexpected = [str(key) for key in self.unexpected]
        faults = self.missing, unexpected, [*self.mismatched], [*self.colliding]
        return LoadReport(
            *faults, [*dict.fromkeys((*self.renamed.ignored, *self.renamed.passed_over, *excused))]
        )

    def values(self) -> dict[str, Any]:
        """The model's key -> the value to load."""
        return {name: self.renamed.values[key] for name, key in self.loads.items()}

    def check_values(self) -> None:
        old, weights = self.target.values, self.weights
        for name, keys in self._claims.items():
            # One value serves all names of a tied weight. Its other names may only repeat it.
            first, *others = (self.renamed.values[key] for key in keys)
            if name in self.loads and not all(is_same(first, other) for other in others):
                self._withdraw(name, self.colliding, keys)
        for name, value in self.values().items():
            if name not in weights or is_extra_state(name) or not may_be_misread(value, old[name]):
                continue
            is_buffer = name in self.target.buffers
            if why := misread(name, computed(value), old[name], is_buffer=is_buffer):
                self._withdraw(name, self.mismatched, why)
        for overlap in self.target.overlaps:
            self._check_overlap(overlap)

    def _check_overlap(self, overlap: Overlap) -> None:
        weights = self.weights
        loaded = {name: self.loads[name] for name in overlap.keys if name in self.loads}
        shared = list(overlap.shares({*loaded}))
        # With strict=False a faulty key is skipped, but loading a weight that shares its memory
        # would change it all the same.
        skipped = [name for name, _ in shared if name in self.mismatched or name in self.colliding]
        if skipped or overlap.overwritten(
            {n: computed(self.renamed.values[k]) for n, k in loaded.items()}
        ):
            for name in loaded:
                self._withdraw(name, self.colliding, [*loaded.values(), *skipped])
            return
        partly = {name for name, is_whole in shared if not is_whole}
        for name, _ in shared:
            self._check_left_alone(weights[name], next(iter(loaded)))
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
            self._claims[first] = keys
            self._check_left_alone(names, self.renamed.names[keys[0]])
            new = self.renamed.values[keys[0]]
            if not is_one_ranks_shard(new) and (lost := next(left_out(new), None)):
                self.mismatched.update(dict.fromkeys(names, f"needs a {lost}, which was left out"))
                self.renamed.conversion.refuse(
                    "Objects other than tensors and plain data are left out of a file, since "
                    "loading them could run code. If you trust a class that is needed, load inside "
                    "`with torch.serialization.safe_globals([TheClass]):`, and list what it is "
                    "made of too. torch.serialization.get_unsafe_globals_in_checkpoint(path) names "
                    "all that the file holds, apart from NumPy's dtypes, such as "
                    "numpy.dtypes.Float64DType."
                )
            elif any(len(by_name.get(name, [])) > 1 for name in names):
                self.colliding.update(dict.fromkeys(names, keys))
            elif not is_extra_state(first) and (why := misfit(new, old[first])):
                self.mismatched.update(dict.fromkeys(names, why))
            else:
                self.loads.update(dict.fromkeys(names, keys[0]))

    def _withdraw(self, first: str, faults: dict[str, Any], why: object) -> None:
        for name in self.weights[first]:
            del self.loads[name]
            faults[name] = why

    def _check_left_alone(self, names: list[str], written: str) -> None:
        for name in names:
            if name in self.renamed.ignored:
                self.renamed.conversion.refuse(
                    f"ignore covers {name}, but it shares its memory with {written}, and loading "
                    "that would change it. Ignore all names of a tied weight, or none."
                )
                return

    def _is_needed(self, key: str) -> bool:
        """As in torch, a checkpoint with an old BatchNorm may lack `num_batches_tracked`."""
        path, _, name = key.rpartition(".")
        version = (self.metadata or {}).get(path, {}).get("version") or 1
        sibling = key.removesuffix(name) + "running_mean"
        return not (name == "num_batches_tracked" and version < 2 and sibling in self.loads)


def _without_ties(weights: dict[str, list[str]], untied: Collection[str]) -> dict[str, list[str]]:
    kept = ([name for name in names if name not in untied] for names in weights.values())
    return {names[0]: names for names in (*kept, *([name] for name in untied)) if names}
