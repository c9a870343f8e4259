"""How `default_collate` stacks outputs. Its rule for dicts keeps only the first item's keys."""

from collections.abc import Sequence
from typing import Any

from modelkit._torch.collation import collate, default_collate_fn_map


def register_collation(base: type) -> None:
    """The entry also holds for the subclasses of `base`."""
    default_collate_fn_map[base] = _collate_outputs


def _collate_outputs(items: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = items[0]
    for index, item in enumerate(items):
        if item.keys() != first.keys():
            fields = sorted(item.keys() ^ first.keys())
            # Not a TypeError, which torch catches in the containers around the output.
            raise ValueError(
                f"Cannot collate {type(first).__name__}: items 0 and {index} of the batch differ "
                f"in whether they have {', '.join(fields)}. Set an optional field in every item "
                "or in none."
            )
    columns = {key: [item[key] for item in items] for key in first}
    return first | {
        key: collate(column, collate_fn_map=collate_fn_map) for key, column in columns.items()
    }
