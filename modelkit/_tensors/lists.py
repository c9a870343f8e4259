"""Whether a list holds samples or fields, as far as the types of its items can tell."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from modelkit._tensors.fields import (
    Field,
    Role,
    has_rows,
    is_list,
    is_plain,
    may_hold_samples,
    one_of_each_type,
)
from modelkit._tensors.kinds.containers import Holds
from modelkit._tensors.kinds.table import open_container


def is_flat(field: Field) -> bool:
    """Whether its lists hold only plain values."""
    return all(map(is_plain, one_of_each_type([*chain.from_iterable(field.values)])))


def is_tuple_of_fields(field: Field) -> bool:
    """Whether it is a tuple like `(x, y)` or `hidden_states`, which has no item for each sample."""
    if not isinstance(field.values[0], tuple) or not (field.depth == 0 or field.is_in_output):
        return False
    items = one_of_each_type([*chain.from_iterable(field.values)])
    return any(not is_plain(item) or may_hold_samples(item) for item in items)


def role_by_types(field: Field) -> Role:
    if is_tuple_of_fields(field):
        return Role.FIELDS
    if is_flat(field):
        return Role.ITEMS
    items = [item for item in chain.from_iterable(field.values) if item is not None]
    if len(set(map(_kind, items))) > 1:
        return Role.FIELDS
    if len(set(field.lengths)) > 1 or not _could_hold_batches(items):
        return Role.ITEMS
    return Role.FIELDS if field.holds is Holds.METADATA else Role.ITEMS_OR_FIELDS


def is_pair_of_lists(batch: Any) -> bool:
    """Whether a whole batch is like `(images, targets)`, so that "*" means the lists in it."""
    filled = (item for item in batch if not is_list(item) or len(item))
    kinds = {type(item[0]) if is_list(item) else None for item in filled}
    return any(map(is_list, batch)) and (isinstance(batch, tuple) or len(kinds) > 1)


def _kind(item: Any) -> Any:
    if has_rows(item):
        # The dtype of a NumPy array of strings includes the length of the longest.
        dtype = getattr(item, "dtype", None)
        return "text" if getattr(dtype, "kind", "") in ("U", "S") else dtype, item.ndim
    return list if is_list(item) else object if is_plain(item) else Mapping


def _could_hold_batches(items: list[Any]) -> bool:
    """Whether each item could be a whole batch, as a collate function or a model makes one.

    An item cannot if it holds a scalar tensor, a container of a single sample, or a plain value
    such as a number. None and lists of strings are allowed.
    """
    pending, seen = items[::-1], {}
    while pending:
        value = pending.pop()
        if value is None or id(value) in seen:
            continue
        seen[id(value)] = value  # Holding the value stops Python from reusing its id.
        if has_rows(value):
            if value.ndim == 0:
                return False
        elif is_list(value):
            # A collation keeps the samples' strings in a tuple, or after pin_memory in a list.
            if not all(isinstance(item, (str, bytes)) for item in value):
                pending += value
        elif is_plain(value):
            return False
        elif (container := open_container(value)) is not None and not container.is_batch:
            if container.holds_one_sample:
                return False
            pending += [*container.items.values(), *container.attributes.values()]
    return True
