"""What a converter is given, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn


class Layout(NamedTuple):
    """A model and a source to fit to it. All keys are free of wrappers, and already renamed."""

    root: nn.Module
    model: Mapping[str, Any]
    source: Mapping[str, Any]
    folder: Path | None
    """The folder of the source's file."""


@dataclass
class Conversion:
    moved: dict[str, str] = field(default_factory=dict)
    """The source's key -> the model's."""
    made: dict[str, Any] = field(default_factory=dict)
    """New values for the model's keys."""
    used: set[str] = field(default_factory=set)
    """The source's keys that went into those, or that are known to have had no effect."""
    optional: set[str] = field(default_factory=set)
    """The model's keys that a source of this kind never holds."""
    ignored: set[str] = field(default_factory=set)
    """The source's keys that the model's library passes over. The report lists them."""
    resized: set[str] = field(default_factory=set)
    """The model's keys that take the shape of whatever is loaded into them."""
    advice: set[str] = field(default_factory=set)
    """Sentences for the error, if there is one. They take the place of hints about `rename`."""
    is_refused: bool = False
    """Whether it is an error even with `strict=False`."""

    def refuse(self, why: str) -> None:
        self.is_refused = True
        self.advice.add(why)


Converter = Callable[[Layout, Conversion], None]
"""Adds what it knows about the layout to the conversion."""
