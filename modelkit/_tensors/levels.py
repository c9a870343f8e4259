"""Questions about nested lists of plain values, asked of one such value from each batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from modelkit._tensors.fields import is_array, is_list, is_number
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.walk import Keys, leaves

Column = Sequence[Any]
"""One value from each batch."""
Fits = Callable[[list[int]], bool]
"""Tells whether these are the sizes of the batches."""


def parts(column: Column) -> Iterator[tuple[Any, Column]]:
    """The key and the column of each value in these containers. None if they do not line up."""
    if all(map(is_list, column)):
        if len(set(map(len, column))) == 1:
            yield from enumerate(zip(*column, strict=True))
    elif not is_array(column[0]) and not isinstance(column[0], (set, frozenset)):
        opened = [{**c.items, **c.attributes} for c in map(open_container, column) if c]
        if len(opened) == len(column) and all(row.keys() == opened[0].keys() for row in opened):
            yield from ((key, [row[key] for row in opened]) for key in opened[0])


def lies_here(column: Column, fits: Fits) -> bool:
    """Whether these are lists that are as long as their batches."""
    return all(map(is_list, column)) and fits(list(map(len, column)))


def lies_below(column: Column, fits: Fits) -> bool:
    """Whether the samples could lie further in.

    A tuple may hold fields of any sort, so one such item is enough. In a list, each item has to
    hold samples, as after a collation.
    """
    return _holds_samples(column, fits, in_part=isinstance(column[0], tuple))


def _holds_samples(column: Column, fits: Fits, in_part: bool) -> bool:
    found = False
    for _, part in parts(column):
        if lies_here(part, fits) or _holds_samples(part, fits, in_part and not _is_open_list(part)):
            found = True
        elif not in_part and leaves(part[0]):  # A collation passes empty containers on as they are.
            return False
    return found


def _is_open_list(column: Column) -> bool:
    return is_list(column[0]) and not isinstance(column[0], tuple)


def innermost(column: Column, fits: Fits) -> list[Keys]:
    """The keys that lead to each innermost list that is as long as the batch."""
    within = [(key, *keys) for key, part in parts(column) for keys in innermost(part, fits)]
    return within or [()] * lies_here(column, fits)


def first_lists(column: Column) -> Iterator[tuple[Keys, Column]]:
    """The lists at and in `column`, outermost first. Only a list's first few items are entered."""
    pending: list[tuple[Keys, Column]] = [((), column)]
    for keys, column in pending:
        are_lists = all(map(is_list, column))
        if are_lists:
            yield keys, column
        within = islice(parts(column), 4 if are_lists else None)
        pending += [((*keys, key), part) for key, part in within]


def is_collated(value: Any, in_list: bool = False) -> bool:
    """Whether default_collate could have made it: strings in a tuple, or in a mapping's list."""
    if is_list(value) and len(value) > 0 and all(isinstance(item, (str, bytes)) for item in value):
        return isinstance(value, tuple) or not in_list
    container = None if is_array(value) else open_container(value)
    if container is None:
        return False
    return all(is_collated(item, is_list(value)) for item in container.items.values())


def is_like_a_shape(value: Any) -> bool:
    """Whether it is a tuple such as (224, 224), (None, 3) or ((1, 1), (2, 2))."""
    return isinstance(value, tuple) and any(
        item is None or is_number(item) or is_like_a_shape(item) for item in value
    )
