"""Read batches: find the one reading in which all fields have the same number of samples.

`concatenate` and `gather` read many batches side by side. `split` and `take` read one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

from torch import Tensor

from modelkit._tensors import advice
from modelkit._tensors.alignment import Mismatch
from modelkit._tensors.fields import Field, Role, Sizes, is_array
from modelkit._tensors.options import is_glob
from modelkit._tensors.roles import assign_role
from modelkit._tensors.scopes import Scope
from modelkit._tensors.walk import check_nesting


@dataclass
class Reading:
    fields: list[Field]
    """All of them, each before those within it."""
    sizes: Sizes | None
    """None if no field counts the samples, as in a dict of scalars."""

    def with_role(self, *roles: Role) -> list[Field]:
        return [field for field in self.fields if field.role in roles]

    def build(self, value_of: Callable[[Field], Any]) -> Any:
        """The first batch, with `value_of(field)` in place of each field that is no container."""
        built = {field: value_of(field) for field in self.fields if field.role is not Role.FIELDS}
        for field in reversed(self.with_role(Role.FIELDS)):
            old = field.container
            assert old is not None
            new = [built.pop(child) for child in field.children]
            is_same = all(map(is_, new, [*old.items.values(), *old.attributes.values()]))
            if is_same and not old.is_always_rebuilt:
                built[field] = old.data
            else:
                items = dict(zip(old.items, new, strict=False))
                attributes = dict(zip(old.attributes, new[len(items) :], strict=True))
                built[field] = old.rebuild(items, attributes)
        return built[self.fields[0]]


def read(
    batches: Sequence[Any],
    options: Scope,
    *,
    cuts: bool,
    label: Callable[[int], str] = "batch {}".format,
) -> Reading:
    """Give each field of `batches` a role, and find the batch sizes. Raise if that is ambiguous.

    Also raise if the fields disagree on the sizes, or if a field is refused. `cuts` is true if
    samples will be taken out, and false if the batches are only joined.
    """
    root = Field("", batches, (options,), label)
    fields = _assign_roles(root, cuts)
    for field in reversed(fields):
        field.sizes = _possible_sizes(field, cuts)

    _raise_first_problem(root)
    for field in fields if options.pad.values else ():
        options.pad.covering(field.name)
    for option in options.per_sample, options.dims, options.pad:
        option.check_all_used("field", batches[0])
    if root.sizes == frozenset():
        raise advice.sizes_disagree(root, cuts)

    for field in root.descend(Role.FIELDS):
        if field.role is Role.ITEMS_OR_FIELDS:
            field.role = _the_role_that_fits(field, root.sizes)
    _raise_first_problem(root)
    reading = Reading([*root.descend(Role.FIELDS)], next(iter(root.sizes or ()), None))
    _repeat_named_scalars(reading)
    return reading


def _assign_roles(root: Field, cuts: bool) -> list[Field]:
    """Every field that any reading has, each before those within it."""
    fields, ancestors = [], dict[int, object]()
    for field in root.descend(Role.FIELDS, Role.ITEMS_OR_FIELDS):
        fields.append(field)
        try:
            assign_role(field, cuts)
        except ValueError as error:
            field.role, field.problem = Role.REFUSED, error
        if field.children:
            check_nesting(field.values[0], field.depth, ancestors)
    return fields


def _possible_sizes(field: Field, cuts: bool) -> frozenset[Sizes] | None:
    if field.role is Role.REFUSED:
        return frozenset() if isinstance(field.problem, Mismatch) else None
    if field.role in (Role.ROWS, Role.ITEMS):
        # A collation makes an empty list of the samples' empty lists, whatever their number.
        is_empty_list = field.role is Role.ITEMS and not any(field.lengths)
        is_free = (is_empty_list and field.named_by is None) or (
            field.rows_are_not_samples and not cuts
        )
        return None if is_free else frozenset([field.lengths])
    as_fields = _sizes_of_children(field)
    if field.role is not Role.ITEMS_OR_FIELDS:
        return as_fields
    if as_fields is not None:
        return as_fields | {field.lengths}
    below = field.descend(Role.FIELDS, Role.ITEMS_OR_FIELDS)
    if any(each.role in (Role.ROWS, Role.REFUSED) for each in below):
        return None
    field.role = Role.ITEMS  # Its items are empty, and so are not batches.
    return frozenset([field.lengths])


def _sizes_of_children(field: Field) -> frozenset[Sizes] | None:
    found = [child.sizes for child in field.children if child.sizes is not None]
    return frozenset.intersection(*found) if found else None


def _the_role_that_fits(field: Field, sizes: frozenset[Sizes] | None) -> Role:
    as_fields = _sizes_of_children(field)
    items_fit = sizes is None or field.lengths in sizes
    fields_fit = sizes is None or as_fields is None or bool(as_fields & sizes)
    if items_fit and fields_fit:
        raise advice.two_readings(field, sizes)
    return Role.ITEMS if items_fit else Role.FIELDS


def _raise_first_problem(root: Field) -> None:
    for field in root.descend(Role.FIELDS):
        if field.problem is not None:
            raise ValueError(*field.problem.args) from None


def _repeat_named_scalars(reading: Reading) -> None:
    """Repeat each scalar that `per_sample=` names, once for each sample of its batch.

    A scalar is not repeated if its pattern is a glob, or also covers a list of samples.
    """
    for_lists = {field.named_by for field in reading.with_role(Role.ITEMS)}
    for field in reading.with_role(Role.SCALAR):
        if field.named_by is None or field.named_by in for_lists or is_glob(field.named_by):
            field.role = Role.CONSTANT if isinstance(field.values[0], (str, bool)) else Role.SCALAR
            continue
        if reading.sizes is None:
            raise ValueError(
                f"{field} cannot be repeated for each sample, because no other field gives the "
                "batch size. Add one with a value for each sample, such as the labels."
            )
        field.role = Role.ROWS if is_array(field.values[0]) else Role.ITEMS
        field.values = list(map(_repeated, field.values, reading.sizes))
        field.lengths = tuple(map(len, field.values))
        for index, (length, size) in enumerate(zip(field.lengths, reading.sizes, strict=True)):
            if length != size:
                raise ValueError(
                    f"{field} has {length} values in {field.label(index)}, which has {size} "
                    "samples. Give it one for each sample, or make it a scalar."
                )


def _repeated(value: Any, count: int) -> Any:
    if not is_array(value):
        return [value] * count
    if value.ndim:
        return value
    # A loss that is a MetaTensor has the metadata of its whole batch, which says nothing about it.
    return (value.as_subclass(Tensor) if isinstance(value, Tensor) else value).repeat(count)
