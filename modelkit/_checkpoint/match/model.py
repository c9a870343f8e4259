"""The model's side of the renaming: its keys, what `ignore` covers, and the converters to try."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from modelkit._checkpoint.match.layouts import diffusers, torch_layers, transformers
from modelkit._checkpoint.match.layouts.conversion import Conversion, Converter, ModelAndSource
from modelkit._checkpoint.match.layouts.peft import Peft, refuse_unmatched_adapter
from modelkit._checkpoint.match.names import ModelKeys
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.save import State
from modelkit._modules.patterns import Pattern, PatternSet, no_match


class LoadOptions(NamedTuple):
    """The arguments of `load_state_dict`, and an adapter's conversion from other layouts."""

    rules: Rules
    strict: bool
    select: str | None
    ignore: list[Pattern]
    converter: Converter | None


class ModelSide:
    def __init__(self, state: State, source: Source, options: LoadOptions) -> None:
        self.state, self.values, self.source, self.options = state, state.values, source, options
        self.name = type(state.root).__name__
        self.keys = ModelKeys(self.values)
        self.modules = dict(state.modules)
        """By path. Where a wrapper and its model have the same path, this has the model."""
        self._patterns = PatternSet(options.ignore)
        self._covering: dict[str, list[Pattern]] = {}
        self._peft = Peft.of(self.modules, self.values)
        self._converters = [
            transformers.convert,
            diffusers.convert,
            torch_layers.convert,
            refuse_unmatched_adapter,
            *([options.converter] if options.converter else []),
        ]

    def convert(self, source: Mapping[str, Any]) -> Conversion:
        sides = ModelAndSource(self.modules, self.values, source, self.source)
        if self._peft is not None:
            return self._peft.convert(sides, self._converters, self.is_ignored)
        result = Conversion()
        for convert in self._converters:
            convert(sides, result)
        return result

    def is_ignored(self, name: str) -> bool:
        if self.options.ignore and name not in self._covering:
            self._covering[name] = self._patterns.covering(name, self.modules)
        return bool(self._covering.get(name))

    def patterns_for(self, names: Iterable[str]) -> set[Pattern]:
        """The patterns in `ignore` that cover any of `names`."""
        return {pattern for n in names if self.is_ignored(n) for pattern in self._covering[n]}

    def check_ignore(self, source_keys: Iterable[str]) -> None:
        keys = [*self.values, *source_keys] if self.options.ignore else []
        matched = self.patterns_for(keys)
        for pattern in self.options.ignore:
            if pattern not in matched:
                subject = f"key of {self.name} or of the source"
                raise no_match("ignore", pattern, keys, subject, "modelkit.state_dict(model)")
