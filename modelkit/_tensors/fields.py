"""The parts that a value can play in a batch, and how to recognise them."""

from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import repeat
from operator import is_
from typing import Any

from torch import Size, Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.equality import same_value
from modelkit._tensors.kinds.containers import Container, Inside
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.kinds.tensordicts import is_lazy_stack, is_non_tensor


class Role(Enum):
    ROWS = auto()
    """A tensor or an array with a dimension that counts the samples."""
    SCALAR = auto()
    """A tensor or an array with no dimension."""
    SAMPLES = auto()
    """A list or tuple with one item for each sample."""
    CONSTANT = auto()
    BRANCH = auto()
    """A container whose values are fields of their own."""
    UNDECIDED = auto()
    """A list or tuple of plain values, until the batch size is known."""


class Field:
    """One value of each batch, all at the same place."""

    role = Role.CONSTANT
    dim = 0
    container: Container
    """Of a branch: the first batch's container, and a field for each of its values."""
    items: dict[Any, "Field"]
    attributes: dict[Any, "Field"]

    def __init__(
        self,
        name: str,
        values: Sequence[Any],
        inside: Inside,
        label: Callable[[int], str],
        depth: int = 0,
    ) -> None:
        self.name, self.values, self.inside, self.depth = name, values, inside, depth
        self.label = label
        """What an error calls the batch with an index, such as "batch 2" or "rank 3"."""
        self._lengths: list[int] | None = None

    def __str__(self) -> str:
        return f"Item {self.name}" if self.name[:1].isdigit() else self.name or "The data"

    @property
    def size(self) -> int:
        """Its length in the first batch, which is much faster to read than `lengths`."""
        first = self.values[0]
        size: int = first.shape[self.dim] if self.role is Role.ROWS else len(first)
        return size

    @property
    def lengths(self) -> list[int]:
        if self._lengths is None and self.role is Role.ROWS:
            from modelkit._tensors.alignment import rows_of  # It imports this file.

            self._lengths = rows_of(self)
        elif self._lengths is None:
            self._lengths = list(map(len, self.values))
        return self._lengths

    def become(self, role: Role, values: Sequence[Any]) -> None:
        self.role, self.values, self.dim, self._lengths = role, values, 0, None

    def leaves(self) -> Iterator["Field"]:
        """The fields at or below this one that are no branches."""
        pending = [self]
        while pending:
            field = pending.pop()
            if field.role is Role.BRANCH:
                pending += reversed([*field.items.values(), *field.attributes.values()])
            else:
                yield field


def first_difference(values: Sequence[Any]) -> int | None:
    """The index of a value that is not equal to the first."""
    if is_one_object(values):
        return None
    return next((i for i, value in enumerate(values) if not _equal(value, values[0])), None)


def _equal(a: Any, b: Any) -> bool:
    if is_a(a, "omegaconf"):  # Its own comparison does not resolve values, which may raise.
        return bool(a == b)
    return (is_number(a) and is_number(b) and a != a and b != b) or same_value(a, b)


def is_one_object(values: Sequence[Any]) -> bool:
    return all(map(is_, values, repeat(values[0])))


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or is_a(value, "numpy", "number", "bool", "bool_")


def is_array(value: Any) -> bool:
    # The first test is there for speed.
    return hasattr(type(value), "__array__") and (
        isinstance(value, Tensor) or is_a(value, "numpy", "ndarray")
    )


def has_rows(value: Any) -> bool:
    """Whether it is an array, or a part of a `TensorDict` that only its own indexing can cut."""
    if not hasattr(type(value), "ndim"):
        return False
    return is_array(value) or is_non_tensor(value) or is_lazy_stack(value)


def is_list(value: Any) -> bool:
    if not isinstance(value, tuple):
        return isinstance(value, (list, UserList))
    is_named = hasattr(type(value), "_fields") or hasattr(type(value), "n_fields")
    return not is_named and not isinstance(value, Size)


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A list or tuple of the same type as `like`."""
    if type(like) in (list, tuple):
        return type(like)(items)
    container = open_container(like)
    assert container is not None
    return container.rebuild(dict(enumerate(items)), container.attributes)
