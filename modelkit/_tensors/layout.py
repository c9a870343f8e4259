"""Read batches field by field, and build a batch from new values of those fields.

`concatenate` and `gather` read many batches side by side. `split` and `take` read one.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from operator import countOf
from typing import Any

from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage, matches
from modelkit._tensors.alignment import check_alike, line_up, open_others
from modelkit._tensors.fields import Field, Role, has_rows, is_array, is_list, is_one_object
from modelkit._tensors.kinds.containers import Columns, Container, Inside
from modelkit._tensors.kinds.metatensors import is_meta_tensor, share_their_metadata
from modelkit._tensors.kinds.table import ATOMS, open_container
from modelkit._tensors.levels import first_lists, parts
from modelkit._tensors.options import Option, is_glob
from modelkit._tensors.walk import check_nesting, name_below

USERS = Inside.DATA, Inside.KNOWN
"""Where the fields are the user's, for `per_sample=` to name."""


class Layout:
    """The fields of some batches, and the containers to put new values of them in.

    It gives each field the role that its type or an option shows. `reading.read` decides the rest.
    """

    def __init__(
        self,
        batches: Sequence[Any],
        per_sample: Any,
        dims: Any,
        *,
        cuts: bool,
        label: Callable[[int], str] = "batch {}".format,
        ids: str | None = None,
    ) -> None:
        self.per_sample = Option("per_sample", per_sample, '("boxes", "*.ids")')
        self.dims = Option.with_values(
            "dims", dims, '{"state": 1}', "a dict of dimensions, or None for a constant", _is_dim
        )
        self.batches, self.cuts, self._ids = batches, cuts, ids
        self.fields: list[Field] = []
        """All of them, branches too, each before those within it."""
        self.doubts: dict[str, str] = {}
        """For a field's name, the warning that its reading is a guess."""
        self.advice = ""
        """What to do if the fields disagree on the batch size, where the lists suggest a cause."""
        self._ancestors: dict[int, object] = {}
        self._search_path: dict[int, object] = {}
        # A container's id -> (the container, whether it holds an array). Holding the container
        # stops Python from reusing its id.
        self._searched: dict[int, tuple[Any, bool]] = {}
        self.root = self._read(Field("", batches, Inside.DATA, label))

    def with_role(self, *roles: Role) -> list[Field]:
        return [field for field in self.fields if field.role in roles]

    def doubt(self, field: Field, warning: str) -> None:
        """Note that a field's reading is a guess, unless that is known of one around it."""
        if field.inside is Inside.DATA and self.doubts.keys().isdisjoint(lineage(field.name)):
            self.doubts[field.name] = warning

    def warn(self) -> None:
        """Call this from a public function, so that the warnings point at its caller."""
        for doubt in self.doubts.values():
            warnings.warn(doubt, stacklevel=3)

    def build(self, value_of: Callable[[Field], Any]) -> Any:
        """The first batch, with `value_of(field)` in the place of each field that is no branch."""
        return _build(self.root, value_of)

    def fold_constants(self) -> None:
        """Make one constant of a branch of constants, so that `build` need not enter it."""
        for field in reversed(self.with_role(Role.BRANCH)):
            within = *field.items.values(), *field.attributes.values()
            if not field.container.is_always_rebuilt and all(
                each.role is Role.CONSTANT and each.values[0] is old
                for each, old in zip(within, _values(field.container), strict=True)
            ):
                field.role = Role.CONSTANT

    def _read(self, field: Field) -> Field:
        self.fields.append(field)
        first, inside = field.values[0], field.inside
        # Joining tensors fails if one is no tensor. Until then, reading each type is time lost.
        if type(first) is not Tensor and not _is_uniform(field.values):
            check_alike(field)
        if self.dims.values and inside is not Inside.METADATA:
            dim = self.dims.get(field.name, 0)
            field.dim, field.inside = int(dim or 0), Inside.CONSTANT if dim is None else inside
        field.role = self._role(field)
        if field.role is Role.BRANCH:
            self.open(field, inside)
        return field

    def open(self, field: Field, inside: Inside) -> None:
        """Make it a branch, or a constant if it is no container. `inside` is for its values."""
        container = open_container(field.values[0])
        if container is None:
            field.role = Role.CONSTANT
            return
        check_nesting(field.values[0], field.depth, self._ancestors)
        field.role, field.container = Role.BRANCH, container
        field.items, field.attributes = {}, {}
        items, attributes = self._columns(field, container)
        # What is known about a tuple or a list of ids does not hold for all that lies within it.
        inherited = (
            Inside.DATA if inside is Inside.KNOWN and not is_list(container.data) else inside
        )
        for fields, columns in (field.items, items), (field.attributes, attributes):
            for key, column in columns.items():
                own = None if inside is Inside.CONSTANT else container.inside(key, column[0])
                if own is Inside.BOOKKEEPING:
                    own = None if self.holds_arrays(column[0]) else Inside.CONSTANT
                name = name_below(field.name, key)
                below = Field(name, column, own or inherited, field.label, field.depth + 1)
                fields[key] = self._read(below)
        container.check(field.values, (each for each in field.leaves() if each.role is Role.ROWS))

    def _columns(self, field: Field, first: Container) -> tuple[Columns, Columns]:
        values, is_batch = field.values, field.inside is not Inside.CONSTANT
        if is_batch:
            first.as_batch(str(field), self.cuts)
        if _is_uniform(values) and (columns := first.columns(values)):
            return columns
        opened = [first, *open_others(field)]
        if is_batch:
            for container in opened[1:]:
                container.as_batch(str(field), self.cuts)
            if warning := first.align(str(field), opened):
                self.doubts[field.name] = warning
        return (
            line_up(field, [container.items for container in opened]),
            line_up(field, [container.attributes for container in opened]),
        )

    def _role(self, field: Field) -> Role:
        first, inside = field.values[0], field.inside
        if type(first) in ATOMS:
            if first is None and inside in USERS:
                self.per_sample.covering(field.name)  # An optional list may be None in every batch.
            return Role.CONSTANT
        if type(first) is Tensor or has_rows(first):
            return self._role_of_array(field)
        if inside is Inside.SAMPLES:
            self.per_sample.covering(field.name)  # It is no error to say so again.
            return Role.SAMPLES
        if is_list(first) and inside in USERS and self._is_named(field):
            return Role.SAMPLES
        if isinstance(first, (set, frozenset)):
            if inside in USERS and any(map(self.holds_arrays, field.values)):
                raise ValueError(
                    f"{field} is a set of tensors, which has no order. Make it a tuple."
                )
            return Role.CONSTANT
        if _is_config(first) and not self.holds_arrays(first):
            return Role.CONSTANT
        if self._is_handed_to_every_batch(field):
            return Role.CONSTANT
        if is_list(first) and inside in (*USERS, Inside.METADATA):
            is_plain = not any(map(self.holds_arrays, field.values)) or _are_records(field.values)
            if is_plain and not self._names_a_list_within(field):
                return Role.UNDECIDED
        is_flat = is_list(first) and all(map(_is_flat, field.values))
        return Role.CONSTANT if is_flat else Role.BRANCH

    def _role_of_array(self, field: Field) -> Role:
        first, inside = field.values[0], field.inside
        if inside is Inside.CONSTANT:
            return Role.CONSTANT
        if first.ndim == 0:
            return Role.SCALAR if is_array(first) and inside in USERS else Role.CONSTANT
        if self.cuts and getattr(first, "is_nested", False):
            raise ValueError(f"{field} is a nested tensor, which cannot be cut by sample.")
        if not -first.ndim <= field.dim < first.ndim:
            raise ValueError(
                f"dims= gives {field} dimension {field.dim}, but it has only {first.ndim}. "
                "Give it a dimension of its own in dims=."
            )
        field.dim %= first.ndim
        if type(first) is Tensor or not isinstance(first, Tensor):
            return Role.ROWS
        if is_meta_tensor(first):
            is_whole = field.dim != 0 or share_their_metadata(field.values)
        else:
            is_whole = not _is_uniform(field.values) or open_container(first) is None
        return Role.ROWS if is_whole else Role.BRANCH

    def _is_named(self, field: Field) -> bool:
        """Whether an option says that a list holds one item for each sample."""
        patterns = self.per_sample.covering(field.name)
        if self.dims.values.get(field.name) == 0 and not any(map(self.holds_arrays, field.values)):
            return True
        if self._ids is not None and matches(self._ids, field.name) and _is_flat(field.values[0]):
            return True
        if patterns and field.depth == 0 and all(map(is_glob, patterns)):
            return not _is_a_row_of_fields(field.values[0])
        return bool(patterns)

    def _names_a_list_within(self, field: Field) -> bool:
        """Whether an option names what lies in a list, which is then read position by position."""
        patterns = [*self.per_sample.values, *self.dims.values]
        if not patterns or len(set(map(len, field.values))) > 1 or _is_flat(field.values[0]):
            return False
        if self.dims.values.get(field.name) == 0:
            return True
        start = name_below(field.name, "")
        if any(p.startswith(start) and p[len(start) :][:1].isdigit() for p in patterns):
            return True
        names = (name_below(field.name, keys) for keys, _ in first_lists(field.values) if keys)
        return any(map(self.per_sample.covering, names))

    def _is_handed_to_every_batch(self, field: Field) -> bool:
        """Whether batches with samples of their own hold the very same plain value."""
        first = field.values[0]
        if field.inside not in (*USERS, Inside.CONSTANT) or not is_one_object(field.values):
            return False
        if self._is_one_batch_repeated or self.holds_arrays(first):
            return False
        if is_list(first):
            return not self._names_a_list_within(field)
        # It has to be opened if an option may name something in it.
        patterns = *self.per_sample.values, *self.dims.values
        if any(pattern.startswith(f"{field.name}.") for pattern in patterns):
            return False
        if not any(map(is_glob, patterns)):
            return True
        container = open_container(first)
        return container is None or (
            _is_flat(first) and all(v is not None for v in _values(container))
        )

    @cached_property
    def _is_one_batch_repeated(self) -> bool:
        """Whether the batches hold the very same tensors and lists."""
        pending = [self.batches]
        for column in pending:
            if not is_one_object(column):
                within = [part for _, part in parts(column)]
                if not within or (is_list(column[0]) and not self.holds_arrays(column[0])):
                    return False
                pending += within
        return True

    def holds_arrays(self, value: Any, depth: int = 0) -> bool:
        if type(value) in ATOMS or isinstance(value, Tensor):
            return isinstance(value, Tensor)
        if type(value) in (list, tuple) and set(map(type, value)).issubset(ATOMS):
            return False
        if id(value) not in self._searched:
            container, found = open_container(value), is_array(value)
            if container is not None:
                check_nesting(value, depth, self._search_path)
                for child in _values(container):
                    if found := self.holds_arrays(child, depth + 1):
                        break
            self._searched[id(value)] = value, found
        return self._searched[id(value)][1]


def _build(field: Field, value_of: Callable[[Field], Any]) -> Any:
    if field.role is not Role.BRANCH:
        return value_of(field)
    container = field.container
    items = {key: _build(each, value_of) for key, each in field.items.items()}
    attributes = {key: _build(each, value_of) for key, each in field.attributes.items()}
    new = *items.values(), *attributes.values()
    is_same = all(a is b for a, b in zip(new, _values(container), strict=True))
    if is_same and not container.is_always_rebuilt:
        return container.data
    return container.rebuild(items, attributes)


def _values(container: Container) -> list[Any]:
    return [*container.items.values(), *container.attributes.values()]


def _is_dim(value: Any) -> bool:
    return value is None or (isinstance(value, Integral) and not isinstance(value, bool))


def _is_uniform(values: Sequence[Any]) -> bool:
    return countOf(map(type, values), type(values[0])) == len(values)


def _is_flat(value: Any) -> bool:
    """Whether no value in a container is an array or a container."""
    container = None if is_list(value) else open_container(value)
    items = _values(container) if container else value if is_list(value) else ()
    return not any(type(i) not in ATOMS and (has_rows(i) or open_container(i)) for i in items)


def _is_config(value: Any) -> bool:
    """Whether it is a model's settings, whose lists may be as long as a batch by chance."""
    if type(value) in (dict, list, tuple):
        return False
    is_transformers = is_a(value, "transformers", "PreTrainedConfig", "PretrainedConfig")
    return is_transformers or is_a(value, "diffusers", "FrozenDict")


def _are_records(lists: Sequence[Any]) -> bool:
    """Whether these are lists of one class of attrs, pydantic or pytree record."""
    items = next(filter(len, lists))
    container = None if isinstance(items[0], Tensor) else open_container(items[0])
    is_record = container is not None and container.has_identity and not container.is_batch
    return is_record and not isinstance(items, tuple) and _is_uniform(items)


def _is_a_row_of_fields(batch: Any) -> bool:
    """Whether a list or tuple is like `(images, targets)`, and no list of samples."""
    if not any(map(is_list, batch)):
        return False
    kinds = {type(item[0]) if is_list(item) else None for item in batch if not _is_empty(item)}
    return isinstance(batch, tuple) or len(kinds) > 1


def _is_empty(value: Any) -> bool:
    return is_list(value) and len(value) == 0
