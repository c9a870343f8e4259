"""What a converter is given, and what it answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.read.stream import Derived
from modelkit._modules.patterns import lineage


class Layout(NamedTuple):
    """A model and a source to fit to it. All keys are free of wrappers, and already renamed."""

    modules: Mapping[str, nn.Module]
    """By their paths. The model's own is empty."""
    model: Mapping[str, Any]
    source: Mapping[str, Any]
    origin: Source

    def parts(self, is_wanted: Callable[[nn.Module], bool]) -> Iterator[tuple[str, "Layout"]]:
        """Each outermost wanted module: the prefix of its keys, and its layout without that."""
        found = {path for path, module in self.modules.items() if is_wanted(module)}
        sides: dict[str, list[dict[str, Any]]] = defaultdict(lambda: [{}, {}, {}])
        for side, named in enumerate((self.modules, self.model, self.source) if found else ()):
            for name, value in named.items():
                if above := [path for path in lineage(name) if path in found]:
                    inner = name.removeprefix(above[-1]).removeprefix(".")
                    sides[above[-1]][side][inner] = value
        for path, (modules, model, source) in sides.items():
            yield f"{path}." if path else "", Layout(modules, model, source, self.origin)


@dataclass
class Conversion:
    moved: dict[str, str] = field(default_factory=dict)
    """The source's key -> the model's."""
    made: dict[str, Any] = field(default_factory=dict)
    """New values for the model's keys: tensors, or `Derived` ones."""
    used: set[str] = field(default_factory=set)
    """The source's keys that went into those, or that are known to have had no effect."""
    ignored: set[str] = field(default_factory=set)
    """The source's keys that the model's library passes over. The report lists them."""
    optional: set[str] = field(default_factory=set)
    """The model's keys that a source of this kind never holds."""
    excused: set[str] = field(default_factory=set)
    """The model's keys that its library lets a source lack. The report lists those that it does."""
    untied: dict[str, nn.Module] = field(default_factory=dict)
    """The model's keys that leave their tie and get a parameter of their own -> their module."""
    warnings: set[str] = field(default_factory=set)
    advice: set[str] = field(default_factory=set)
    """Sentences for the error, if there is one. They take the place of hints about `rename`."""
    is_refused: bool = False
    """Whether it is an error even with `strict=False`."""

    def refuse(self, why: str) -> None:
        self.is_refused = True
        self.advice.add(why)

    def add(
        self, part: "Conversion", in_source: Callable[[str], str], in_model: Callable[[str], str]
    ) -> None:
        """Take in the conversion of a part, whose keys have other names in the whole."""
        self.moved |= {in_source(key): in_model(name) for key, name in part.moved.items()}
        for name, value in part.made.items():
            if isinstance(value, Derived):
                value = replace(value, inputs={in_source(k): v for k, v in value.inputs.items()})
            self.made[in_model(name)] = value
        self.used |= {*map(in_source, part.used)}
        self.ignored |= {*map(in_source, part.ignored)}
        self.optional |= {*map(in_model, part.optional)}
        self.excused |= {*map(in_model, part.excused)}
        self.untied |= {in_model(name): module for name, module in part.untied.items()}
        self.warnings |= part.warnings
        self.advice |= part.advice
        self.is_refused |= part.is_refused


Converter = Callable[[Layout, Conversion], None]
"""Adds what it knows about the layout to the conversion."""


def convert_parts(
    layout: Layout, result: Conversion, is_wanted: Callable[[nn.Module], bool], convert: Converter
) -> None:
    """Convert each of a library's models under its own prefix, wherever in the model it lies."""
    for prefix, part in layout.parts(is_wanted):
        convert(part, conversion := Conversion())
        result.add(conversion, prefix.__add__, prefix.__add__)
