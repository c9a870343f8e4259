"""Check that a field has the same structure in all batches, and line up what is inside it."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from modelkit._tensors.fields import (
    Field,
    has_rows,
    is_array,
    is_list,
    is_number,
    is_plain,
    one_of_each_type,
)
from modelkit._tensors.kinds.containers import Container, OutputContainer, Values
from modelkit._tensors.kinds.table import open_container


class Mismatch(ValueError):
    """The batches differ in structure.

    For a field inside a list, this rules out that the list's items are fields, so they must be
    samples.
    """


def check_alike(field: Field) -> None:
    kinds = one_of_each_type(field.values)
    if len(kinds) == 1 or len(set(map(_family, kinds))) == 1:
        return
    absent = [value is None for value in field.values]
    if any(absent):
        raise Mismatch(
            f"{field} is None or missing in {field.label(absent.index(True))}, but not in "
            f"{field.label(absent.index(False))}. Give it a value in every batch, or in none."
        )
    first = field.values[0]
    index = next(i for i, value in enumerate(field.values) if _family(value) != _family(first))
    raise Mismatch(
        f"{field} is of type {type(field.values[index]).__name__} in {field.label(index)}, but "
        f"{type(first).__name__} in {field.label(0)}. Give it one type in every batch."
    )


def check_dimensions(field: Field) -> None:
    counts = [value.ndim for value in field.values]
    if len(set(counts)) > 1:
        index = next(i for i, count in enumerate(counts) if count != counts[0])
        advice = " If squeeze() took the batch dimension of one sample, give it a dim."
        raise Mismatch(
            f"{field} differs in its number of dimensions: {counts[index]} in "
            f"{field.label(index)}, but {counts[0]} in {field.label(0)}."
            + advice
            * (abs(counts[index] - counts[0]) == 1)
        )


def open_side_by_side(
    name: str, values: Sequence[Any], cuts: bool | None
) -> tuple[Container, list[tuple[Any, Sequence[Any]]]]:
    """The first container, and the key of each item and attribute with its value in each batch.

    `cuts` is as in `Container.prepare`, or None for a constant, which is not prepared.
    """
    first: Any = open_container(values[0])
    types = set(map(type, values))
    # The commonest containers are read column by column, which is several times faster.
    if types == {dict}:
        return first, _line_up(values)
    if types <= {list, tuple}:
        return first, list(enumerate(zip(*values, strict=True)))
    if len(types) == 1 and type(first) is OutputContainer:
        return first, [(name, list(map(attrgetter(name), values))) for name in first.items]
    containers: list[Any] = [first, *map(open_container, values[1:])]
    if cuts is not None:
        first.prepare(name, containers, cuts)
    items = _line_up([each.items for each in containers])
    return first, items + _line_up([each.attributes for each in containers])


def _line_up(rows: Sequence[Values]) -> list[tuple[Any, Sequence[Any]]]:
    """Pair each key with its value in each batch. A missing value counts as None.

    A key that the first batch lacks is dropped if it is None in all the others.
    """
    keys = rows[0] if rows[0].keys() >= set().union(*rows) else dict.fromkeys(chain(*rows))
    columns = ((key, list(map(dict.get, rows, repeat(key)))) for key in keys)
    return [
        (key, column)
        for key, column in columns
        if key in rows[0] or any(value is not None for value in column)
    ]


def _family(value: Any) -> Any:
    """Values of one family can be joined, whatever their exact types."""
    if isinstance(value, Tensor):
        # A subclass with a row in the table, such as MetaTensor, carries more than its values.
        container = open_container(value) if value.ndim else None
        return Tensor if container is None else type(value)
    if has_rows(value):
        return "array" if is_array(value) else "TensorDict entry"
    if is_plain(value):
        return "number" if is_number(value) else value is None
    return Mapping if isinstance(value, Mapping) else list if is_list(value) else type(value)
