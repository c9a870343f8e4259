"""The one way into a user's containers: which objects are opened, and as what."""

from collections import UserList, deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform

from modelkit._modules.classes import is_a
from modelkit._output.base import ModelOutput
from modelkit._tensors.containers import (
    Container,
    DictContainer,
    OutputContainer,
    SequenceContainer,
)
from modelkit._tensors.distributions import DistributionContainer, TransformContainer
from modelkit._tensors.mappings import WrapperContainer, open_mapping
from modelkit._tensors.tensordicts import (
    LazyStackContainer,
    TensorDictContainer,
    is_non_tensor,
    is_tensorclass,
)

# A walk takes at most two of Python's 1,000 stack frames for each level.
MAX_DEPTH = 350
ATOMS = (type(None), bool, int, float, str, bytes)


def open_container(data: Any) -> Container | None:
    """Take `data` apart, or return None for an object that is passed on whole."""
    if type(data) in ATOMS or isinstance(data, (type, nn.Module, torch.Size)):
        return None
    if isinstance(data, ModelOutput):
        return OutputContainer(data)
    if isinstance(data, dict):
        return DictContainer(data)
    if isinstance(data, (list, tuple, deque, set, frozenset)):
        return SequenceContainer(data)
    if isinstance(data, UserList):
        return WrapperContainer(data, "data", SequenceContainer(data.data))
    if isinstance(data, Distribution):
        return DistributionContainer(data)
    if isinstance(data, Transform):
        return TransformContainer(data)
    if isinstance(data, SimpleNamespace) or is_distribution(data):
        return Container(data)
    if isinstance(data, Mapping) or is_dataclass(type(data)):
        return _open_mapping_or_dataclass(data)
    return None


def _open_mapping_or_dataclass(data: Any) -> Container | None:
    # Reading an OmegaConf value resolves it, and raises if it is still to be filled in.
    if is_a(data, "omegaconf") or is_non_tensor(data):
        return None
    if is_a(data, "tensordict", "LazyStackedTensorDict"):
        return LazyStackContainer(data)
    if is_a(data, "tensordict", "TensorDictBase"):
        return TensorDictContainer(data)
    if isinstance(data, Mapping):
        return open_mapping(data)
    storage = open_container(data._tensordict) if is_tensorclass(data) else None
    return Container(data) if storage is None else WrapperContainer(data, "_tensordict", storage)


def is_distribution(data: Any) -> bool:
    """Whether it is one of torch's, or one of diffusers', which have no base class in common."""
    for cls in type(data).__mro__[:-1]:
        if cls.__name__.endswith("Distribution") and cls.__module__.startswith("diffusers."):
            return True
    return isinstance(data, Distribution)


class Ancestors:
    """The containers that a walk is inside. Refuses one that is too deep, or inside itself."""

    def __init__(self) -> None:
        self.depth = 0
        self.ids: set[int] = set()

    def enter(self, data: object) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(
                f"The data is nested more than {MAX_DEPTH} containers deep, which is the limit. "
                "Pass only the part that holds the tensors."
            )
        # The compiler cannot trace id().
        if not torch.compiler.is_compiling():
            if id(data) in self.ids:
                raise ValueError(
                    f"A {type(data).__name__} in the data contains itself, so it cannot be "
                    "rebuilt. Remove that reference, or pass only the part that holds the tensors."
                )
            self.ids.add(id(data))

    def leave(self, data: object) -> None:
        self.depth -= 1
        if not torch.compiler.is_compiling():
            self.ids.remove(id(data))


def name_below(name: str, key: Any) -> str:
    """The dotted name of what lies under `key` in the container called `name`."""
    if isinstance(key, tuple):
        for part in key:
            name = name_below(name, part)
        return name
    if isinstance(key, Enum):
        key = key.value if isinstance(key, str) else key.name
    if not isinstance(key, (str, int)):
        key = "".join(c if c.isalnum() or c in "._-" else "_" for c in str(key))
    return f"{name}.{key}" if name else f"{key}"
