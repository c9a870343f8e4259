"""A field of a batch, the roles that it can have, and the kinds of value that decide those."""

import gc
from collections import UserList, deque
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

from torch import Size, Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import ATOMS, Container, Holds
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.kinds.tensordicts import is_lazy_stack, is_non_tensor
from modelkit._tensors.scopes import Scope

Sizes = tuple[int, ...]
"""A number of samples for each batch."""


class Role(Enum):
    ROWS = auto()
    """A tensor or an array with a dimension that counts the samples."""
    ITEMS = auto()
    """A list with one item for each sample."""
    SCALAR = auto()
    """A number, or a tensor with no dimension. Joining gives one for each batch."""
    CONSTANT = auto()
    FIELDS = auto()
    """A container whose values are fields of their own."""
    ITEMS_OR_FIELDS = auto()
    """A list whose type allows both readings, until the batch size rules one out."""
    REFUSED = auto()


@dataclass(eq=False, repr=False)
class Field:
    """One place in a batch, such as `batch["image"]`, with its value in each of the batches."""

    name: str
    values: Sequence[Any]
    scopes: tuple[Scope, ...]
    label: Callable[[int], str]
    """What an error calls the batch with an index, such as "batch 2" or "rank 3"."""
    depth: int = 0
    holds: Holds | None = None
    keys_beside: Sequence[Any] = ()
    """The keys of the container that it is in."""
    is_in_output: bool = False
    rows_are_not_samples: bool = False
    """Its row count may differ from the batch size if batches are joined, but not if cut."""
    role: Role = Role.CONSTANT
    dim: int = 0
    lengths: Sizes = ()
    """How many rows or items it has in each batch."""
    sizes: frozenset[Sizes] | None = None
    """The batch sizes that are possible under any role that it may have. None allows every size."""
    named_by: str | None = None
    """The pattern of `per_sample=` that covers it."""
    problem: ValueError | None = None
    """Why it is refused. That is raised only if the batch is not read in another way."""
    container: Container | None = None
    """The first batch's container. `children` are its items, and then its attributes."""
    children: Sequence["Field"] = ()

    def __str__(self) -> str:
        return f"Item {self.name}" if self.name[:1].isdigit() else self.name or "The data"

    def fits(self, sizes: Sizes) -> bool:
        return self.sizes is None or sizes in self.sizes

    def descend(self, *roles: Role) -> Iterator["Field"]:
        """This field and, in order, those below it that are reached through fields with `roles`."""
        pending = [self]
        while pending:
            yield (field := pending.pop())
            if field.role in roles:
                pending += reversed(field.children)


def is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, (bool, Enum))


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
    """Whether it is a list or the like. A named tuple is a record, and a `Size` is a constant."""
    if not isinstance(value, tuple):
        return isinstance(value, (list, UserList, deque, range))
    is_named = hasattr(type(value), "_fields") or hasattr(type(value), "n_fields")
    return not is_named and not isinstance(value, Size)


def is_plain(value: Any) -> bool:
    """Whether it is neither an array nor a container that has fields."""
    if type(value) in ATOMS or isinstance(value, (set, frozenset)):
        return True
    if is_config(value) and not may_hold_samples(value):
        return True
    return not (has_rows(value) or is_list(value) or open_container(value))


def is_config(value: Any) -> bool:
    is_transformers = is_a(value, "transformers", "PreTrainedConfig", "PretrainedConfig")
    return is_transformers or is_a(value, "diffusers", "FrozenDict") or is_a(value, "omegaconf")


def may_hold_samples(value: Any) -> bool:
    """Whether a plain value has a length or holds a tensor, so that it need not be a constant."""
    if isinstance(value, (*ATOMS, Size, Enum)) or is_a(value, "omegaconf"):
        return False
    return (isinstance(value, Sized) and not is_config(value)) or holds_an_array(value)


def holds_an_array(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        if is_array(each := pending.pop()):
            return True
        # Classes, functions and modules lead to everything in the program.
        if id(each) not in seen and not isinstance(each, (type, FunctionType, ModuleType)):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return False


def one_of_each_type(values: Sequence[Any]) -> list[Any]:
    if len(set(map(type, values))) == 1:
        return [values[0]]
    return list(dict(zip(map(type, values), values, strict=True)).values())


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A list or tuple of the same type as `like`. A range becomes a list."""
    if type(like) in (list, tuple, range):
        return tuple(items) if type(like) is tuple else list(items)
    container = open_container(like)
    assert container is not None
    return container.rebuild(dict(enumerate(items)), container.attributes)
