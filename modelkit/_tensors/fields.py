"""The parts that a value can play in a batch, and how to recognise them."""

from collections import UserList
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from torch import Size, Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds import open_container
from modelkit._tensors.tensordicts import is_non_tensor


class Role(Enum):
    ROWS = auto()
    """A tensor or an array whose first dimension counts the samples."""
    SCALAR = auto()
    """A tensor or an array with no dimension."""
    SAMPLES = auto()
    """A list that is known to hold one item for each sample."""
    PLAIN_LIST = auto()
    """A list without tensors. Its length decides whether it has one item for each sample."""
    CONSTANT = auto()


class Inside(Enum):
    """What a field belongs to, where that changes its role."""

    DATA = auto()
    METADATA = auto()
    """A `MetaTensor`'s metadata, which is never padded, and whose dtypes may differ."""
    DISTRIBUTION = auto()
    """A batch of distributions, whose scalars and lists are constants."""
    CONSTANT = auto()


@dataclass
class Field:
    """One value of each batch, all at the same place."""

    name: str
    values: Sequence[Any]
    role: Role
    inside: Inside

    @cached_property
    def lengths(self) -> list[int]:
        if self.role is Role.ROWS:
            return [value.shape[0] for value in self.values]
        return [len(value) for value in self.values]


def shown(name: str) -> str:
    """A field's name in an error."""
    return f"Item {name}" if name[:1].isdigit() else name or "The data"


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or is_a(value, "numpy", "ndarray")


def is_list(value: Any) -> bool:
    if not isinstance(value, tuple):
        return isinstance(value, (list, UserList))
    is_named = hasattr(type(value), "_fields") or hasattr(type(value), "n_fields")
    return not is_named and not isinstance(value, Size)


def slices_itself(value: Any) -> bool:
    """Whether this is a part of a `TensorDict` that only its own indexing can cut by sample."""
    return is_non_tensor(value) or is_a(value, "tensordict", "LazyStackedTensorDict")


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A list or tuple of the same type as `like`."""
    container = open_container(like)
    assert container is not None
    return container.rebuild(dict(enumerate(items)), container.attributes)
