"""A converter fits the keys that some library saves to the model's. This is its interface."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from modelkit._checkpoint.memory import Deferred
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage


class ModelAndSource(NamedTuple):
    """A model and a source to fit to it. All keys are free of wrappers, and already renamed."""

    modules: Mapping[str, nn.Module]
    """Each module by its path. The path of the model itself is ""."""
    model: Mapping[str, Any]
    source: Mapping[str, Any]
    origin: Source
    prefix: str = ""
    """What was cut from the front of all names, if this is a part of a larger model."""

    def parts(self, is_wanted: Callable[[nn.Module], bool]) -> Iterator["ModelAndSource"]:
        """Each outermost wanted module, with the keys of both sides that lie below it."""
        found = {path for path, module in self.modules.items() if is_wanted(module)}
        parts: dict[str, list[dict[str, Any]]] = defaultdict(lambda: [{}, {}, {}])
        for side, named in enumerate((self.modules, self.model, self.source) if found else ()):
            for name, value in named.items():
                if above := [path for path in lineage(name) if path in found]:
                    inner = name.removeprefix(above[-1]).removeprefix(".")
                    parts[above[-1]][side][inner] = value
        for path, (modules, model, source) in parts.items():
            yield ModelAndSource(modules, model, source, self.origin, f"{path}." if path else "")


@dataclass
class Conversion:
    moved: dict[str, str] = field(default_factory=dict)
    """The source's key -> the model's."""
    made: dict[str, Any] = field(default_factory=dict)
    """New values for the model's keys: tensors, or `Deferred` ones."""
    used: set[str] = field(default_factory=set)
    """The source's keys that need no loading: inputs of `made`, duplicates, or without effect."""
    ignored: set[str] = field(default_factory=set)
    """The source's keys that the model's library passes over. The report lists them."""
    optional: set[str] = field(default_factory=set)
    """The model's keys that a source of this kind never holds."""
    excused: set[str] = field(default_factory=set)
    """The model's keys that its library allows to be missing. If so, they count as ignored."""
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

    @contextlib.contextmanager
    def asking(self, package: str, task: str) -> Iterator[None]:
        """Refuse the source if a library's code raises. Another entry of it may still load."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            self.refuse(failure_in(package, task, error))

    def add(
        self, part: "Conversion", in_source: Callable[[str], str], in_model: Callable[[str], str]
    ) -> None:
        """Take in the conversion of a part, whose keys have other names in the whole."""
        self.moved |= {in_source(key): in_model(name) for key, name in part.moved.items()}
        for name, value in part.made.items():
            if isinstance(value, Deferred):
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


Converter = Callable[[ModelAndSource, Conversion], None]
"""Adds what it knows about the source's layout to the conversion."""


def convert_parts(
    sides: ModelAndSource, result: Conversion, package: str, base_class: str, convert: Converter
) -> None:
    """Convert each of a library's models under its own prefix, wherever in the model it lies."""
    for part in sides.parts(lambda module: is_a(module, package, base_class)):
        conversion = Conversion()
        with conversion.asking(package, "read the source's keys"):
            convert(part, conversion)
        result.add(conversion, part.prefix.__add__, part.prefix.__add__)


def failure_in(package: str, task: str, error: Exception) -> str:
    """The message for an error in another library's code, which modelkit called to do `task`."""
    version = getattr(sys.modules.get(package), "__version__", "")
    return (
        f"modelkit asked {package} {version} to {task}, which failed with "
        f"{type(error).__name__}: {error}. That version may have changed its API. Load with its "
        "own from_pretrained instead."
    )
