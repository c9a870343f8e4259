"""Work out which value goes where and what is left over, without touching the model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkit._checkpoint.bare import EXTRA_STATE
from modelkit._checkpoint.names import Matcher, Parts
from modelkit._checkpoint.report import LoadReport
from modelkit._checkpoint.save import State
from modelkit._checkpoint.values import misfit, place_of
from modelkit._modules.iterators import named_buffers
from modelkit._output.equality import same_value


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE


@dataclass
class Conversion:
    """What an adapter makes of a source in another layout. Keys are bare."""

    made: dict[str, Any] = field(default_factory=dict)
    """Values for the model's keys."""
    used: set[str] = field(default_factory=set)
    """The source's keys that went into those, or that are known to have had no effect."""
    advice: set[str] = field(default_factory=set)
    """Sentences for the error, if there is one."""
    is_refused: bool = False
    """Whether it is an error even with `strict=False`."""


Converter = Callable[[State, Mapping[str, Any]], Conversion]


class Plan:
    def __init__(
        self,
        model: State,
        source: Mapping[Any, Any],
        rename: dict[Parts, Parts],
        convert: Converter | None = None,
    ):
        self.given, self.convert = source, convert
        self.source = dict(source)
        """What was given, and what was converted from it."""
        self.matcher = Matcher(
            (key for key in source if isinstance(key, str)), model.values, rename
        )
        self.metadata = self._read_metadata()
        self.loads: dict[str, str] = {}
        """The model's key -> the source's."""
        self.mismatched: dict[str, str] = {}
        """The model's key -> why."""
        self.colliding: dict[str, list[str]] = {}
        """The model's key -> the source's."""
        self.unexpected: list[Any] = []

        self._bare = {key: self.matcher.bare(key) for key in source if isinstance(key, str)}
        self.conversion = Conversion()
        if convert is not None:
            self._convert(model, convert)
        claims: dict[str, list[str]] = defaultdict(list)
        for key in self.source:
            if self._bare.get(key) in model.values:
                claims[self._bare[key]].append(key)
            else:
                self.unexpected.append(key)
        self.claimed = 0
        """How many of the model's keys the source has a value for, right or wrong."""
        buffers = dict(named_buffers(model.root, remove_duplicate=False, unwrap=True))
        for names in _aliases(model.values):
            keys = [key for name in names for key in claims.get(name, [])]
            if keys:
                self.claimed += len(names)
                self._assign(names, keys, model.values[names[0]], is_buffer=names[0] in buffers)
        settled = self.loads.keys() | self.mismatched.keys() | self.colliding.keys()
        self.missing = [key for key in model.values if key not in settled and self._is_needed(key)]

    def report(self) -> LoadReport:
        return LoadReport(self.missing, self.unexpected, [*self.mismatched], [*self.colliding])

    def _convert(self, model: State, convert: Converter) -> None:
        # Of two keys with one bare name, the first stays unexpected.
        keys = {bare: key for key, bare in self._bare.items()}
        self.conversion = convert(model, {bare: self.source[key] for bare, key in keys.items()})
        for bare in self.conversion.used & keys.keys():
            del self.source[keys[bare]]
        for bare, value in self.conversion.made.items():
            key = f"{bare} (converted)"
            self.source[key], self._bare[key] = value, bare

    def _assign(self, names: list[str], keys: list[str], old: Any, *, is_buffer: bool) -> None:
        """One value serves all names of a tied weight. Its other names may only repeat it."""
        new = self.source[keys[0]]
        is_repeated = len({self._bare[key] for key in keys}) < len(keys)
        if is_repeated or not all(_is_equal(self.source[key], new) for key in keys[1:]):
            self.colliding.update(dict.fromkeys(names, keys))
        elif not is_extra_state(names[0]) and (why := misfit(new, old, is_buffer=is_buffer)):
            self.mismatched.update(dict.fromkeys(names, why))
        else:
            self.loads.update(dict.fromkeys(names, keys[0]))

    def _read_metadata(self) -> dict[str, Any] | None:
        stored = getattr(self.given, "_metadata", None)
        if stored is None:
            return None
        # A wrapper comes before its model, whose entry therefore stays.
        return {self.matcher.bare(path): entry for path, entry in stored.items()}

    def _is_needed(self, key: str) -> bool:
        """As in torch, a checkpoint from before BatchNorm counted its batches need not do so."""
        path, _, name = key.rpartition(".")
        version = (self.metadata or {}).get(path, {}).get("version") or 1
        sibling = key.removesuffix(name) + "running_mean"
        return not (name == "num_batches_tracked" and version < 2 and sibling in self.loads)


def _aliases(values: Mapping[str, Any]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key, value in values.items():
        groups[(not is_extra_state(key) and place_of(value)) or key].append(key)
    return list(groups.values())


def _is_equal(a: Any, b: Any) -> bool:
    # The first test saves reading the values, and lets a tied weight hold NaN.
    return (place_of(a) is not None and place_of(a) == place_of(b)) or same_value(a, b)
