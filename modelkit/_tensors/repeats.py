"""Sort gathered samples by their ids, and drop those that a sampler has repeated."""

from typing import Any

import torch
from torch import Tensor

from modelkit._tensors.cutting import pick
from modelkit._tensors.equality import same_data
from modelkit._tensors.fields import Field, Role, is_array
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.options import Option
from modelkit._tensors.reading import Reading


def id_field(reading: Reading, index: str) -> Field:
    option = Option("index", index, '"id"')
    counted = reading.with_role(Role.ROWS, Role.ITEMS)
    found = [field for field in counted if option.covering(field.name)]
    option.check_all_used("field with a value for each sample", reading.fields[0].values[0])
    # A MetaTensor's metadata lies below its name, and holds no ids unless it is named itself.
    first, *others = [field for field in found if field.holds is None] or found
    if others:
        raise ValueError(
            f"index={index!r} must name one field, but covers {first} and {others[0]}."
        )
    if first.lengths != reading.sizes and reading.sizes is not None:
        raise ValueError(f"index= needs one id for each sample, but {first} is empty.")
    return first


def rows_to_keep(field: Field, joined: dict[Field, Any], has_sampler: bool) -> Tensor:
    """The row at which each id first occurs, in the order of the ids.

    `has_sampler` is true in a group of several processes, where a sampler may have padded.
    """
    ids = _ids(field, joined[field])
    try:
        if any(each != each for each in ids):
            raise TypeError("one is NaN")
        first = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
        kept = [first[each] for each in sorted(first)]
    except TypeError as error:
        raise ValueError(
            f"index= must name numbers or strings that can be sorted: {error}"
        ) from None

    originals = [first[each] for each in ids]
    start = 0
    for rank, count in enumerate(field.lengths):
        end = start + count
        end = _where_padding_starts(originals, start, end) if has_sampler else end
        repeats = [row for row in range(start, end) if originals[row] != row]
        if _field_that_differs(joined, repeats, originals):
            row = next(row for row in repeats if _field_that_differs(joined, [row], originals))
            advice = " If a sampler gave that rank nothing but repeats, use fewer ranks."
            raise ValueError(
                f"{field} is {ids[row]!r} for two samples that differ in "
                f"{_field_that_differs(joined, [row], originals)}. The second is row {row - start} "
                f"of {field.label(rank)}. Give each sample an id that is unique in the whole "
                f"dataset.{advice * (len(repeats) == count)}"
            )
        start += count
    return _tensor(kept)


def _where_padding_starts(originals: list[int], start: int, end: int) -> int:
    """Find the row at which a sampler's padding starts, among a rank's rows `start` to `end`.

    Padding is the run of repeated ids at the end of those rows. Return `end` if there is none.
    `originals` has, for each row, the first row with the same id.
    """
    row = end
    while row > start and originals[row - 1] != row - 1:
        row -= 1
    # If all of a rank's rows are repeats, each rank may have numbered its own samples from 0. So
    # they do not count as padding, and the caller compares their values.
    return end if row == start else row


def _ids(field: Field, value: Any) -> list[Any]:
    ids = value.reshape(-1).tolist() if is_array(value) else value
    if len(ids) != sum(field.lengths):
        raise ValueError(f"index= needs one id for each sample, but each row of {field} has more.")
    # Tensors are hashed by identity, so equal ones in a list would all be kept.
    return [each.tolist() if is_array(each) else each for each in ids]


def _field_that_differs(joined: dict[Field, Any], rows: list[int], originals: list[int]) -> str:
    """The name of a field in which these rows differ from the first rows with their ids."""
    both = _tensor(rows), _tensor([originals[row] for row in rows])
    for field, value in joined.items() if rows else ():
        repeats, kept = (pick(field, value, indices) for indices in both)
        if not same_data(repeats, kept, open_container):
            return field.name
    return ""


def _tensor(rows: list[int]) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu")
