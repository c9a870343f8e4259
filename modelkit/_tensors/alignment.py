"""Check that a field has the same structure in all batches, and line up what is inside it."""

from collections.abc import Mapping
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
from modelkit._tensors.kinds.containers import Values
from modelkit._tensors.kinds.table import open_container


class Mismatch(ValueError):
    """The batches differ in structure. Inside a list, this shows that its items are no fields."""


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


def line_up(rows: list[Values]) -> dict[Any, list[Any]]:
    """For each key, its value in each batch. A missing one counts as None."""
    keys = dict.fromkeys(rows[0])
    for row in rows:
        if row.keys() != keys.keys():
            keys.update({key: None for key, value in row.items() if value is not None})
    return {key: [row.get(key) for row in rows] for key in keys}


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
