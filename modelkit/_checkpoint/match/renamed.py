"""One state dict of the source, with the name that the model would give each of its keys."""

from collections import Counter
from collections.abc import Iterator

from modelkit._checkpoint.match.entries import Entry
from modelkit._checkpoint.match.model import ModelSide
from modelkit._checkpoint.match.names import Matcher
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.memory import Deferred


class Renamed:
    """Applies `rename`, drops wrappers' names, converts a library's layout, applies `ignore`."""

    def __init__(self, model: ModelSide, entry: Entry, rules: Rules) -> None:
        self._model, self.entry, self.rules = model, entry, rules
        self.values = dict(entry.values)
        """By the source's keys, without the ignored ones and with the converted values."""
        self.matcher = Matcher(entry.values, model.keys, rules)
        self.names = dict(self.matcher.bare)
        """The source's key -> what the model would call it."""
        self.ignored = dict.fromkeys(key for key in model.values if model.is_ignored(key))
        """The model's keys that are ignored."""
        self.passed_over: list[str] = []
        """The source's keys that are ignored and have no place in the model."""
        self._ignored_in_source: set[object] = set()
        """All of the source's keys that are ignored."""
        self._convert()

    def unused_rules(self) -> list[str]:
        return [old for old in self.rules.given if old not in self.matcher.matched_rules]

    def source_names(self) -> Iterator[str]:
        """Every name by which `ignore` can mean a key of the source."""
        yield from (*self.matcher.bare.values(), *self.names, *self.names.values())
        for key in self.entry.values:
            yield from self._spellings(key)

    def _spellings(self, key: object) -> set[str]:
        """The names under which an error may print a key of the source."""
        unwrapped = self.matcher.keys.unwrapped(key) if isinstance(key, str) else [str(key)]
        return {str(key), ".".join(unwrapped)}

    def _convert(self) -> None:
        # If two keys have the same name without wrappers, only the last is converted.
        keys = {name: key for key, name in self.names.items()}
        values = {name: self.values[key] for name, key in keys.items()}
        self.conversion = result = self._model.convert(values)
        for name, key in keys.items():
            self.names[key] = new = result.moved.get(name, name)
            if name in result.ignored or any(map(self._model.is_ignored, {name, new})):
                self._ignore(key, new)
        for name, value in result.made.items():
            key = f"{name} (converted)"
            self.values[key], self.names[key] = value, name
        if self._model.options.ignore:
            self._ignore_as_spelled({keys[name] for name in result.used & keys.keys()})
        for name in result.used & keys.keys():
            self.values.pop(keys[name], None)
        # A converted value is not loaded if any key that it is made from is ignored.
        for name, value in result.made.items():
            inputs = value.inputs if isinstance(value, Deferred) else ()
            is_ignored = [keys[part] in self._ignored_in_source for part in inputs]
            if self._model.is_ignored(name) or (is_ignored and all(is_ignored)):
                self.ignored[name] = None
            if name in self.ignored or any(is_ignored):
                self.values.pop(f"{name} (converted)", None)

    def _ignore_as_spelled(self, converted: set[str]) -> None:
        """Let `ignore` name a key as the source spells it, since that is what an error prints.

        If a pattern matches both an old name and a new one, it means the new one. So with
        rename={"a": "b", "b": "a"}, ignore="a" leaves the model's a alone, and still loads its b.
        """
        old = self._model.values
        after = self._model.patterns_for([*old, *self.matcher.bare.values(), *self.names.values()])
        claims = Counter(self.names.get(key) for key in self.values)
        for key in list(self.values):
            patterns, name = self._model.patterns_for(self._spellings(key)), self.names.get(key)
            has_place = name in old and claims[name] == 1
            if patterns - after or (patterns and not has_place and key not in converted):
                self._ignore(key, name if has_place else None)

    def _ignore(self, key: object, name: str | None) -> None:
        """Ignore a key of the source and, with `name`, the model's key of that name."""
        del self.values[key]
        self._ignored_in_source.add(key)
        if name is None:
            self.passed_over.append(str(key))
        else:
            self.ignored[name] = None
