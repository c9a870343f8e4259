"""Work out which value goes where and what is left over, without touching the model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from modelkit._checkpoint.match.bare import is_extra_state
from modelkit._checkpoint.match.metadata import versions
from modelkit._checkpoint.match.names import Matcher
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_same
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.plan.ties import Overlap
from modelkit._checkpoint.plan.values import is_cast, misfit, misread
from modelkit._checkpoint.read.stand_ins import left_out
from modelkit._checkpoint.report import LoadReport

Stream = Callable[[Mapping[str, Any]], Iterable[tuple[str, Any]]]
"""Gives the items of a mapping of the source's values, in any order."""


class Plan:
    """Goes by names and shapes. `check_values` then reads the values, for the chosen plan only."""

    def __init__(self, target: Target, source: Mapping[Any, Any], rules: Rules) -> None:
        self.target, self.given, self.rules = target, source, rules
        self.source = dict(source)
        """What was given, and what was converted from it."""
        self.matcher = Matcher(source, target.keys, rules)
        self.names = dict(self.matcher.bare)
        """The source's key -> what the model would call it."""
        self.loads: dict[str, str] = {}
        """The model's key -> the source's."""
        self.covered: set[str] = set()
        """The model's keys that get their values as views of another key's memory."""
        self.mismatched: dict[str, str] = {}
        """The model's key -> why."""
        self.colliding: dict[str, list[str]] = {}
        """The model's key -> the source's."""
        self.unexpected: list[Any] = []
        self.ignored = dict.fromkeys(key for key in target.values if target.is_ignored(key))
        self._claims: dict[str, list[str]] = {}
        """The first name of a weight -> the source's keys for it."""
        self._convert()
        self._assign()
        self.metadata = versions(source, self.matcher, self.loads, target.values)

    @property
    def missing(self) -> list[str]:
        settled = {*self.loads, *self.covered, *self.mismatched, *self.colliding, *self.ignored}
        settled |= self.conversion.optional
        return [key for key in self.target.values if key not in settled and self._is_needed(key)]

    @property
    def is_whole(self) -> bool:
        """Whether the source has what the model needs, whatever else it has."""
        return not (self.missing or self.mismatched or self.colliding)

    def report(self) -> LoadReport:
        faults = self.missing, self.unexpected, [*self.mismatched], [*self.colliding]
        return LoadReport(*faults, [*self.ignored])

    def values(self) -> dict[str, Any]:
        """The model's key -> the value to load."""
        return {name: self.source[key] for name, key in self.loads.items()}

    def check_values(self, stream: Stream) -> None:
        old, weights = self.target.values, self.target.weights
        for name, keys in self._claims.items():
            # One value serves all names of a tied weight. Its other names may only repeat it.
            first, *others = (self.source[key] for key in keys)
            if name in self.loads and not all(is_same(first, other) for other in others):
                self._withdraw(name, self.colliding, keys)
        casts = {
            name: value
            for name, value in self.values().items()
            if name in weights and not is_extra_state(name) and is_cast(value, old[name])
        }
        for name, value in stream(casts):
            if why := misread(name, value, old[name], is_buffer=name in self.target.buffers):
                self._withdraw(name, self.mismatched, why)
        for overlap in self.target.overlaps:
            self._check_overlap(overlap)

    def _check_overlap(self, overlap: Overlap) -> None:
        weights = self.target.weights
        loaded = {name: self.loads[name] for name in overlap.keys if name in self.loads}
        shared = list(overlap.shares({*loaded}))
        # With strict=False a faulty key is skipped, but loading a weight that shares its memory
        # would change it all the same.
        skipped = [name for name, _ in shared if name in self.mismatched or name in self.colliding]
        if skipped or overlap.overwritten({name: self.source[k] for name, k in loaded.items()}):
            for name in loaded:
                self._withdraw(name, self.colliding, [*loaded.values(), *skipped])
            return
        partly = {name for name, is_whole in shared if not is_whole}
        for name, _ in shared:
            self._check_left_alone(weights[name], next(iter(loaded)))
            if name not in partly:
                self.covered.update(weights[name])

    def _convert(self) -> None:
        # Of two keys with one bare name, only the last is converted. The first stays as it is.
        keys = {name: key for key, name in self.names.items()}
        values = {name: self.source[key] for name, key in keys.items()}
        self.conversion = result = self.target.convert(values)
        for name, key in keys.items():
            new = result.moved.get(name, name)
            if name in result.ignored or any(map(self.target.is_ignored, {name, new})):
                self.ignored[new] = None
                del self.source[key]
            elif name in result.used:
                del self.source[key]
            self.names[key] = new
        for name, value in result.made.items():
            if name not in self.ignored:
                key = f"{name} (converted)"
                self.source[key], self.names[key] = value, name

    def _assign(self) -> None:
        old = self.target.values
        by_name: dict[str, list[str]] = defaultdict(list)
        for key in self.source:
            name = self.names.get(key)
            if name is None or (name not in old and name not in self.ignored):
                self.unexpected.append(key)
            elif name not in self.ignored:
                by_name[name].append(key)
        for first, names in self.target.weights.items():
            keys = [key for name in names for key in by_name.get(name, [])]
            if not keys:
                continue
            self._claims[first] = keys
            self._check_left_alone(names, self.names[keys[0]])
            new = self.source[keys[0]]
            if not is_dtensor(new) and (lost := next(left_out(new), None)):
                self.mismatched.update(dict.fromkeys(names, f"needs a {lost}, which was left out"))
                self.conversion.refuse(
                    "Objects other than tensors and plain data are left out of a file, since "
                    "loading them could run code. If you trust a class that is needed, load inside "
                    "`with torch.serialization.safe_globals([TheClass]):`, and list what it is "
                    "made of too. torch.serialization.get_unsafe_globals_in_checkpoint(path) names "
                    "all that the file holds, apart from NumPy's dtypes, such as "
                    "numpy.dtypes.Float64DType."
                )
            elif any(len(by_name.get(name, [])) > 1 for name in names):
                self.colliding.update(dict.fromkeys(names, keys))
            elif not is_extra_state(first) and (why := self._misfit(first, new)):
                self.mismatched.update(dict.fromkeys(names, why))
            else:
                self.loads.update(dict.fromkeys(names, keys[0]))

    def _misfit(self, name: str, new: Any) -> str | None:
        takes_any_shape = name in self.conversion.resized and is_dense(new)
        return misfit(new, new if takes_any_shape else self.target.values[name])

    def _withdraw(self, first: str, faults: dict[str, Any], why: object) -> None:
        for name in self.target.weights[first]:
            del self.loads[name]
            faults[name] = why

    def _check_left_alone(self, names: list[str], written: str) -> None:
        for name in names:
            if name in self.ignored:
                self.conversion.refuse(
                    f"ignore covers {name}, but it shares its memory with {written}, and loading "
                    "that would change it. Ignore all names of a tied weight, or none."
                )
                return

    def _is_needed(self, key: str) -> bool:
        """As in torch, a checkpoint from before BatchNorm counted its batches need not do so."""
        path, _, name = key.rpartition(".")
        version = (self.metadata or {}).get(path, {}).get("version") or 1
        sibling = key.removesuffix(name) + "running_mean"
        return not (name == "num_batches_tracked" and version < 2 and sibling in self.loads)
