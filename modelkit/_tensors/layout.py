"""Read batches field by field, and build a batch from new values of those fields.

`concatenate` reads many batches in this way, and `split` reads one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import countOf
from typing import Any

from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._modules.patterns import covers, no_match, read_patterns
from modelkit._tensors.alignment import check_alike, check_rows, line_up, open_batch
from modelkit._tensors.containers import Container
from modelkit._tensors.distributions import DistributionContainer, TransformContainer
from modelkit._tensors.fields import Field, Inside, Role, is_array, is_list, shown, slices_itself
from modelkit._tensors.kinds import ATOMS, Ancestors, name_below, open_container
from modelkit._tensors.metatensors import (
    is_meta_tensor,
    share_their_metadata,
)


@dataclass
class Branch:
    """The first batch's container, with a field or a branch in place of each value."""

    container: Container
    items: dict[Any, "Branch | Field"]
    attributes: dict[Any, "Branch | Field"]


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
        # A cache: a container's id -> (the container, whether it holds an array). Holding the
        # container stops Python from reusing its id.
        self._searched: dict[int, tuple[Any, bool]] = {}
        # The names of the lists for which _is_collated_strings is true.
        self._collated: set[str] = set()
        self._root = self._read("", batches, Inside.DATA)
        self._collated = {field.name for field in self.fields if self._is_collated_strings(field)}
        if self._collated:
            self.fields = []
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
            check_alike(name, values)
        role = self._role(name, values, inside)
        container = None if role else open_batch(name, first, inside)
        if container is None:
            return self._add(name, values, role or Role.CONSTANT, inside)

        self._ancestors.enter(first)
        columns = container.columns(values) if is_uniform else None
        items, attributes = columns or line_up(name, container, values, inside)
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
                context = self._context_of(first, key, column[0], inside)
                branch.attributes[key] = self._read(below, column, context)
        if isinstance(container, DistributionContainer):
            check_rows(values, self.fields[first_field:])
        self._ancestors.leave(first)
        return branch

    def _add(self, name: str, values: Sequence[Any], role: Role, inside: Inside) -> Field:
        self.fields.append(Field(name, values, role, inside))
        return self.fields[-1]

    def _role(self, name: str, values: Sequence[Any], inside: Inside) -> Role | None:
        """The role of values that stay whole, or None for those to open if they can be."""
        first = values[0]
        if is_array(first) or slices_itself(first):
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
            # An optional list may be None in every batch. A pattern that names it still counts as
            # matched.
            self._list_names.append(name)
            matched = {pattern for pattern in self.patterns if covers(pattern, name)}
            self._matched |= matched
            if matched and first is not None:
                return Role.SAMPLES
            if name in self._collated:
                return None
        if is_list(first):
            if inside in (Inside.DATA, Inside.METADATA) and all(map(self._is_plain, values)):
                return Role.PLAIN_LIST
            return Role.CONSTANT if all(map(_is_flat, values)) else None
        return Role.CONSTANT if _is_config(first) and not self._holds_arrays(first) else None

    def _is_collated_strings(self, field: Field) -> bool:
        """Whether a list of tuples is what a `DataLoader` makes of samples with several strings.

        From N samples of K strings it makes K tuples of N. A list with a tuple for each sample
        looks the same, so this goes by which of the two lengths is the batch size.
        """
        if field.role is not Role.PLAIN_LIST or field.inside is not Inside.DATA:
            return False
        widths = [_width_of_string_tuples(value) for value in field.values]
        if None in widths or len(set(field.lengths)) > 1:
            return False
        names = tuple(name_below(field.name, index) for index in range(field.lengths[0]))
        if any(covers(pattern, names[0]) for pattern in self.patterns):
            return True
        sizes = [other.lengths for other in self.with_role(Role.ROWS, Role.SAMPLES)]
        as_collated, as_samples = widths in sizes, field.lengths in sizes
        if sizes and not (as_collated and as_samples):
            return as_collated
        raise ValueError(
            f"{shown(field.name)} is a list of tuples of strings, whose lengths do not show where "
            f"the samples are. Pass per_sample={names!r} if each tuple has a string for each "
            f"sample, as from a DataLoader, or per_sample={field.name!r} if each is one sample."
        )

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

    def _context_of(self, parent: Any, attribute: Any, value: Any, inside: Inside) -> Inside:
        """Whether an attribute holds data, a MONAI `MetaTensor`'s metadata, or a constant."""
        if is_meta_tensor(parent):
            return Inside.METADATA
        # A mapping's private attributes without arrays, such as a list of its keys, are not data.
        # Nor is that option of transformers' BatchFeature.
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
    # A distribution's transform is always rebuilt, which drops its cached values of the whole
    # batch.
    is_transform = isinstance(container, TransformContainer)
    return container.rebuild(items, attributes) if is_transform else container.data


def _is_list_of_samples(parent: Any, attribute: Any, column: Sequence[Any]) -> bool:
    if attribute == "_encodings" and is_a(parent, "transformers", "BatchEncoding"):
        return all(value is not None for value in column)
    return attribute == "applied_operations" and is_meta_tensor(parent) and all(column)


def _width_of_string_tuples(items: Any) -> int | None:
    """The length of a list's items, if they are all tuples of equally many strings."""
    if not all(type(item) is tuple and {*map(type, item)} == {str} for item in items):
        return None
    widths = {*map(len, items)}
    return widths.pop() if len(widths) == 1 else None


def _is_flat(items: Any) -> bool:
    return not any(is_array(item) or slices_itself(item) or open_container(item) for item in items)


def _is_config(value: Any) -> bool:
    """Whether it is a model's settings, whose lists may be as long as a batch by chance."""
    is_transformers = is_a(value, "transformers", "PreTrainedConfig", "PretrainedConfig")
    return is_transformers or is_a(value, "diffusers", "FrozenDict")
