"""The model to load into, and the options. All that does not depend on the source's keys."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from modelkit._checkpoint.match.layouts import pretrained, torch_layers
from modelkit._checkpoint.match.layouts.conversion import Conversion, Converter, Layout
from modelkit._checkpoint.match.layouts.peft import Peft, without_a_place
from modelkit._checkpoint.match.names import ModelKeys
from modelkit._checkpoint.plan.ties import aliases, overlaps
from modelkit._checkpoint.save import State
from modelkit._modules.iterators import named_buffers, named_modules
from modelkit._modules.patterns import Pattern, covers, lineage, matches, no_match


class Target:
    def __init__(
        self, state: State, ignore: list[Pattern], converter: Converter | None, folder: Path | None
    ) -> None:
        self.state, self.values = state, state.values
        self.name = type(state.root).__name__
        self.keys = ModelKeys(self.values)
        self.buffers = dict(named_buffers(state.root, remove_duplicate=False, unwrap=True)).keys()
        self.weights = {names[0]: names for names in aliases(self.values)}
        """The first name of each weight -> all of its names."""
        self.overlaps = overlaps({name: self.values[name] for name in self.weights})
        self._ignore = ignore
        modules = named_modules(state.root, remove_duplicate=False, unwrap=True)
        self._modules = dict(modules) if ignore else {}
        self._folder, self._peft = folder, Peft.of(state.root, self.values)
        self._converters = [
            pretrained.convert,
            torch_layers.convert,
            without_a_place,
            *([converter] if converter else []),
        ]

    def convert(self, source: Mapping[str, Any]) -> Conversion:
        layout = Layout(self.state.root, self.values, source, self._folder)
        if self._peft is not None:
            return self._peft.convert(layout, self._converters, self.is_ignored)
        result = Conversion()
        for convert in self._converters:
            convert(layout, result)
        return result

    def is_ignored(self, key: str) -> bool:
        return any(self._covers(pattern, key) for pattern in self._ignore)

    def check_ignore(self, source_keys: Iterable[str]) -> None:
        keys = [*self.values, *source_keys]
        for pattern in self._ignore:
            if not any(self._covers(pattern, key) for key in keys):
                subject = f"key of {self.name} or of the source"
                raise no_match("ignore", pattern, keys, subject, "modelkit.state_dict(model)")

    def _covers(self, pattern: Pattern, key: str) -> bool:
        if isinstance(pattern, str):
            return covers(pattern, key)
        return any(matches(pattern, path, self._modules.get(path)) for path in lineage(key))
