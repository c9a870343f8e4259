"""Line batches up field by field, and say what part each field plays in a batch.

`concatenate` reads many batches in this way, and `split` reads one.
"""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from operator import countOf
from typing import Any, NoReturn, cast

from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence

from modelkit._modules.classes import is_a
from modelkit._modules.patterns import covers, no_match, read_patterns
from modelkit._tensors.containers import Columns, Container, Values
from modelkit._tensors.distributions import DistributionContainer, TransformContainer
from modelkit._tensors.kinds import ATOMS, Ancestors, name_below, open_container
from modelkit._tensors.metatensors import (
    MetaTensorContainer,
    is_meta_tensor,
    share_their_metadata,
)
from modelkit._tensors.tensordicts import is_non_tensor
from modelkit._tensors.walk import map_tensors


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


@dataclass
class Branch:
    """The first batch's container, with a field or a branch in place of each value."""

    container: Container
    items: dict[Any, "Branch | Field"]
    attributes: dict[Any, "Branch | Field"]


def shown(name: str) -> str:
    """A field's name in an error."""
    return f"Item {name}" if name[:1].isdigit() else name or "The data"


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or is_a(value, "numpy", "ndarray")


def with_items(like: Any, items: Sequence[Any]) -> Any:
    """A list or tuple of the same type as `like`."""
    container = open_container(like)
    assert container is not None
    return container.rebuild(dict(enumerate(items)), container.attributes)


class Layout:
    """The fields of some batches, and the containers to put new values of them in."""

    def __init__(self, batches: Sequence[Any], per_sample: Any) -> None:
        patterns: Any = read_patterns("per_sample", per_sample, '("boxes", "*.ids")', classes=False)
        self.patterns: list[str] = patterns
        self.batches = batches
        self.fields: list[Field] = []
        self._matched: set[str] = set()
        self._list_names: list[str] = []
        self._ancestors = Ancestors()
        # Whether a container holds an array, beside the container, which keeps its id taken.
        self._searched: dict[int, tuple[Any, bool]] = {}
        self._root = self._read("", batches, Inside.DATA)
        for pattern in self.patterns:
            if pattern not in self._matched:
                subject = f"list in {type(batches[0]).__name__}"
                listing = "named_tensors(data)"
                raise no_match("per_sample", pattern, self._list_names, subject, listing)

    def with_role(self, *roles: Role) -> list[Field]:
        return [field for field in self.fields if field.role in roles]

    def build(self, value_of: Callable[[Field], Any]) -> Any:
        """The first batch, with `value_of(field)` in the place of each field."""
        return _build(self._root, value_of)

    def _read(self, name: str, values: Sequence[Any], inside: Inside) -> Branch | Field:
        first = values[0]
        is_uniform = countOf(map(type, values), type(first)) == len(values)
        if not is_uniform:
            _check_alike(name, values)
        role = self._role(name, values, inside)
        container = None if role else _open(name, first, inside)
        if container is None:
            return self._add(name, values, role or Role.CONSTANT, inside)

        self._ancestors.enter(first)
        columns = container.columns(values) if is_uniform else None
        items, attributes = columns or _columns(name, container, values, inside)
        branch = Branch(container, {}, {})
        if isinstance(container, DistributionContainer) and inside is not Inside.CONSTANT:
            inside = Inside.DISTRIBUTION if first.batch_shape else Inside.CONSTANT
        first_field = len(self.fields)
        for key, column in items.items():
            branch.items[key] = self._read(name_below(name, key), column, inside)
        for key, column in attributes.items():
            below = name_below(name, key)
            if _is_list_of_samples(first, key, column):
                branch.attributes[key] = self._add(below, column, Role.SAMPLES, Inside.METADATA)
            else:
                owner = self._owner(first, key, column[0], inside)
                branch.attributes[key] = self._read(below, column, owner)
        if isinstance(container, DistributionContainer):
            _check_rows(values, self.fields[first_field:])
        self._ancestors.leave(first)
        return branch

    def _add(self, name: str, values: Sequence[Any], role: Role, inside: Inside) -> Field:
        self.fields.append(Field(name, values, role, inside))
        return self.fields[-1]

    def _role(self, name: str, values: Sequence[Any], inside: Inside) -> Role | None:
        """The role of values that stay whole, or None for those to open if they can be."""
        first = values[0]
        if is_array(first) or _slices_itself(first):
            if inside is Inside.CONSTANT:
                return Role.CONSTANT
            if first.ndim == 0:
                is_value = is_array(first) and inside is Inside.DATA
                return Role.SCALAR if is_value else Role.CONSTANT
            return None if is_meta_tensor(first) and not share_their_metadata(values) else Role.ROWS
        if isinstance(first, (set, frozenset)):
            if inside is Inside.DATA and any(map(self._holds_arrays, values)):
                raise ValueError(
                    f"{shown(name)} is a set of tensors, which has no order. Make it a tuple."
                )
            return Role.CONSTANT
        if inside is Inside.DATA and (is_list(first) or first is None):
            # A list that is optional may be None throughout, and its pattern is no mistake then.
            self._list_names.append(name)
            matched = {pattern for pattern in self.patterns if covers(pattern, name)}
            self._matched |= matched
            if matched and first is not None:
                return Role.SAMPLES
        if is_list(first):
            if inside in (Inside.DATA, Inside.METADATA) and all(map(self._is_plain, values)):
                return Role.PLAIN_LIST
            return Role.CONSTANT if all(map(_is_flat, values)) else None
        return Role.CONSTANT if _is_config(first) and not self._holds_arrays(first) else None

    def _is_plain(self, items: Any) -> bool:
        """Whether a list holds no array. A tuple must hold strings, as a `DataLoader`'s do."""
        if isinstance(items, tuple):
            return all(isinstance(item, (str, bytes)) for item in items)
        return not self._holds_arrays(items)

    def _holds_arrays(self, value: Any) -> bool:
        if type(value) in ATOMS or isinstance(value, Tensor):
            return isinstance(value, Tensor)
        if type(value) is list and set(map(type, value)).issubset(ATOMS):
            return False
        if id(value) not in self._searched:
            container = open_container(value)
            found = is_array(value)
            if container is not None:
                self._ancestors.enter(value)
                for child in *container.items.values(), *container.attributes.values():
                    found = found or self._holds_arrays(child)
                self._ancestors.leave(value)
            self._searched[id(value)] = value, found
        return self._searched[id(value)][1]

    def _owner(self, parent: Any, attribute: Any, value: Any, inside: Inside) -> Inside:
        """What the value of an attribute belongs to."""
        if is_meta_tensor(parent):
            return Inside.METADATA
        # Without arrays, these are a mapping's own machinery, such as a list of its keys.
        is_own = str(attribute).startswith("_") or attribute == "skip_tensor_conversion"
        if is_own and isinstance(parent, Mapping) and not self._holds_arrays(value):
            return Inside.CONSTANT
        return inside


def _build(node: Branch | Field, value_of: Callable[[Field], Any]) -> Any:
    if isinstance(node, Field):
        return value_of(node)
    container = node.container
    items = {key: _build(child, value_of) for key, child in node.items.items()}
    attributes = {key: _build(child, value_of) for key, child in node.attributes.items()}
    for new, old in (items, container.items), (attributes, container.attributes):
        if any(value is not old[key] for key, value in new.items()):
            return container.rebuild(items, attributes)
    # A transform is always rebuilt, to leave its cache of the whole batch behind.
    is_transform = isinstance(container, TransformContainer)
    return container.rebuild(items, attributes) if is_transform else container.data


def _open(name: str, value: Any, inside: Inside) -> Container | None:
    """`open_container`, with everything that belongs to a sample laid out along the batch."""
    if is_meta_tensor(value):
        return MetaTensorContainer(value, shown(name))
    if isinstance(value, PackedSequence):
        raise ValueError(
            f"{shown(name)} is a PackedSequence, whose rows are time steps and not samples. "
            "Unpack it with pad_packed_sequence(packed, batch_first=True)."
        )
    container = open_container(value)
    if isinstance(container, TransformContainer):
        container.forget()
    elif isinstance(container, DistributionContainer) and inside is not Inside.CONSTANT:
        container.broadcast(map_tensors)
    return container


def _columns(
    name: str, first: Container, values: Sequence[Any], inside: Inside
) -> tuple[Columns, Columns]:
    """Open every batch's container, and line their values up. A missing one counts as None."""
    opened = [first]
    for index, value in enumerate(values[1:], 1):
        container = _open(name, value, inside)
        if container is None:
            _refuse_type(name, values, index)
        if is_list(value) and len(value) != len(values[0]):
            _refuse_length(name, values, index)
        opened.append(container)
    if isinstance(first, DistributionContainer):
        first.drop_cached(opened)
        for container in opened[1:]:
            cast(DistributionContainer, container).drop_cached([first])
    if isinstance(first, MetaTensorContainer):
        # Files differ in their headers. As in MONAI's collation, the keys that all have are kept.
        metas = [container.attributes["meta"] for container in opened]
        common = [key for key in metas[0] if all(key in meta for meta in metas)]
        for container, meta in zip(opened, metas, strict=True):
            container.attributes["meta"] = {key: meta[key] for key in common}
    return (
        _line_up(name, [container.items for container in opened]),
        _line_up(name, [container.attributes for container in opened]),
    )


def _line_up(name: str, rows: list[Values]) -> Columns:
    for row in rows:
        for key in row:
            if key not in rows[0] and row[key] is not None:
                _check_alike(name_below(name, key), [each.get(key) for each in rows])
    return {key: [row.get(key) for row in rows] for key in rows[0]}


def _is_list_of_samples(parent: Any, attribute: Any, column: Sequence[Any]) -> bool:
    if attribute == "_encodings" and is_a(parent, "transformers", "BatchEncoding"):
        return all(value is not None for value in column)
    return attribute == "applied_operations" and is_meta_tensor(parent) and all(column)


def _slices_itself(value: Any) -> bool:
    """Whether this is a part of a `TensorDict` that only its own indexing can cut by sample."""
    return is_non_tensor(value) or is_a(value, "tensordict", "LazyStackedTensorDict")


def is_list(value: Any) -> bool:
    if not isinstance(value, tuple):
        return isinstance(value, (list, UserList))
    is_named = hasattr(type(value), "_fields") or hasattr(type(value), "n_fields")
    return not is_named and not isinstance(value, Size)


def _is_flat(items: Any) -> bool:
    return not any(is_array(item) or _slices_itself(item) or open_container(item) for item in items)


def _is_config(value: Any) -> bool:
    """Whether it is a model's settings, whose lists may be as long as a batch by chance."""
    is_transformers = is_a(value, "transformers", "PreTrainedConfig", "PretrainedConfig")
    return is_transformers or is_a(value, "diffusers", "FrozenDict")


def _family(value: Any) -> Any:
    """Values of one family can be joined, whatever their exact types."""
    if isinstance(value, Tensor):
        return "MetaTensor" if is_meta_tensor(value) and value.ndim else "tensor"
    if is_array(value) or _slices_itself(value):
        return "array" if is_array(value) else "TensorDict entry"
    if isinstance(value, Mapping) or is_list(value):
        return "mapping" if isinstance(value, Mapping) else "list"
    return "constant" if open_container(value) is None else type(value)


def _check_alike(name: str, values: Sequence[Any]) -> None:
    absent = [value is None for value in values]
    if any(absent):
        raise ValueError(
            f"{shown(name)} is None or missing in batch {absent.index(True)}, but not in batch "
            f"{absent.index(False)}. Give it a value in every batch, or in none."
        )
    family = _family(values[0])
    for index, value in enumerate(values):
        if _family(value) != family:
            _refuse_type(name, values, index)


def _refuse_length(name: str, lists: Sequence[Any], index: int) -> NoReturn:
    # Tensors of one shape, such as the scores of each generated token, may be no samples at all.
    is_stack = all(
        all(is_array(item) and item.shape == items[0].shape for item in items) for items in lists
    )
    advice = f" If it holds one item for each sample, pass per_sample={name!r}."
    raise ValueError(
        f"{shown(name)} has length {len(lists[index])} in batch {index}, but {len(lists[0])} in "
        f"batch 0, so it cannot be joined position by position.{'' if is_stack else advice}"
    )


def _refuse_type(name: str, values: Sequence[Any], index: int) -> NoReturn:
    raise ValueError(
        f"{shown(name)} is of type {type(values[index]).__name__} in batch {index}, but "
        f"{type(values[0]).__name__} in batch 0. Give it one type in every batch."
    )


def _check_rows(distributions: Sequence[Any], fields: list[Field]) -> None:
    for field in fields:
        if field.role is Role.ROWS:
            for index, value in enumerate(field.values):
                if value.shape[:1] != distributions[index].batch_shape[:1]:
                    raise ValueError(
                        f"{field.name} has shape {tuple(value.shape)} in batch {index}, but the "
                        f"distribution's batch_shape is {tuple(distributions[index].batch_shape)}. "
                        "Expand the parameters to that shape when you build it."
                    )
