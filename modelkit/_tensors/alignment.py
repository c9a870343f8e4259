"""Open the containers of several batches side by side, and refuse those that do not match."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from modelkit._tensors.fields import Field, has_rows, is_array, is_list
from modelkit._tensors.kinds.containers import Columns, Container, Values
from modelkit._tensors.kinds.metatensors import is_meta_tensor
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.options import escaped
from modelkit._tensors.walk import name_below


def open_others(field: Field) -> list[Container]:
    """The containers of all batches but the first."""
    opened = []
    for index, value in enumerate(field.values[1:], 1):
        container = open_container(value)
        if container is None:
            _refuse_type(field, index)
        if is_list(value) and len(value) != len(field.values[0]):
            _refuse_length(field, index)
        opened.append(container)
    return opened


def line_up(field: Field, rows: list[Values]) -> Columns:
    """For each key, its value in each batch. A missing one counts as None."""
    for row in rows:
        for key in row:
            if key not in rows[0] and row[key] is not None:
                values = [each.get(key) for each in rows]
                check_alike(Field(name_below(field.name, key), values, field.inside, field.label))
    return {key: [row.get(key) for row in rows] for key in rows[0]}


def check_alike(field: Field) -> None:
    absent = [value is None for value in field.values]
    if any(absent):
        raise ValueError(
            f"{field} is None or missing in {field.label(absent.index(True))}, but not in "
            f"{field.label(absent.index(False))}. Give it a value in every batch, or in none."
        ) from None
    family = _family(field.values[0])
    for index, value in enumerate(field.values):
        if _family(value) != family:
            _refuse_type(field, index)


def check_dimensions(field: Field) -> None:
    counts = [value.ndim for value in field.values]
    for index, count in enumerate(counts):
        if count != counts[0]:
            advice = " If squeeze() took the batch dimension of one sample, give it a dim."
            raise ValueError(
                f"{field} differs in its number of dimensions: {count} in {field.label(index)}, "
                f"but {counts[0]} in {field.label(0)}.{advice * (abs(count - counts[0]) == 1)}"
            ) from None


def rows_of(field: Field) -> list[int]:
    try:
        return [value.shape[field.dim] for value in field.values]
    except (AttributeError, IndexError):
        check_alike(field)
        check_dimensions(field)
        raise


def _family(value: Any) -> Any:
    """Values of one family can be joined, whatever their exact types."""
    if isinstance(value, Tensor):
        return "MetaTensor" if is_meta_tensor(value) and value.ndim else "tensor"
    if has_rows(value):
        return "array" if is_array(value) else "TensorDict entry"
    if isinstance(value, Mapping) or is_list(value):
        return "mapping" if isinstance(value, Mapping) else "list"
    return "constant" if open_container(value) is None else type(value)


def _refuse_length(field: Field, index: int) -> NoReturn:
    lists: Sequence[Any] = field.values
    # Tensors of one shape, such as the scores of each generated token, may be no samples at all.
    is_stack = all(
        all(is_array(item) and item.shape == items[0].shape for item in items) for items in lists
    )
    advice = f" If it holds one item for each sample, pass per_sample={escaped(field.name)!r}."
    raise ValueError(
        f"{field} has length {len(lists[index])} in {field.label(index)}, but {len(lists[0])} in "
        f"{field.label(0)}, so it cannot be joined position by position.{advice * (not is_stack)}"
    )


def _refuse_type(field: Field, index: int) -> NoReturn:
    raise ValueError(
        f"{field} is of type {type(field.values[index]).__name__} in {field.label(index)}, but "
        f"{type(field.values[0]).__name__} in {field.label(0)}. Give it one type in every batch."
    ) from None
