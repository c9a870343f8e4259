"""Join the batches that several processes hold."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from modelkit._tensors.concatenation import Joiner
from modelkit._tensors.cutting import pick
from modelkit._tensors.equality import same_value
from modelkit._tensors.exchange import exchange
from modelkit._tensors.fields import Field, Role, is_array
from modelkit._tensors.layout import USERS, Layout
from modelkit._tensors.options import Option, escaped
from modelkit._tensors.reading import read
from modelkit._tensors.walk import map_tensors

T = TypeVar("T")


def gather(
    data: T | None,
    *,
    index: str | None = None,
    pad: float | Mapping[str, float] | None = None,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> T:
    """Join each process's batch, as `concatenate` would, and return the whole on every rank.

    Every rank has to call it, with the same options. Ranks may have different numbers of samples.
    Without a process group, it gives what a single rank would.

    Tensors travel as bytes on the backend's device, and come back to the CPU or to this rank's
    accelerator, wherever they were. The rest is pickled, so the ranks must trust each other.

    Args:
        data: This rank's batch, or None if it has no samples.
        index: The name of a field with an id for each sample: numbers or strings. The result is
            sorted by it, and of the samples with one id only the first is kept. That drops those
            which `DistributedSampler` repeats. Without it, the ranks' samples follow each other.
        pad: As in `concatenate`.
        per_sample: As in `concatenate`.
        dims: As in `concatenate`.
        group: The process group, if not the default one.

    Returns:
        One detached batch, of the type of the first rank that has one. None if no rank has.

    Raises:
        ValueError: On every rank, if a field differs between the ranks in a way that cannot be
            joined, a rank's batch cannot be sent, or `index` names no field of ids.

    Examples:
        >>> import torch
        >>> gather({"id": torch.tensor([2, 0, 2]), "file": ["c", "a", "c"]}, index="id")
        {'id': tensor([0, 2]), 'file': ['a', 'c']}
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        everyone = exchange(data, group)
    else:
        everyone = [map_tensors(Tensor.detach, data)]
    # Nothing is checked before the exchange, where an error on one rank would leave the others
    # waiting. From here on, all ranks do the same work on the same data.
    if index is not None and not isinstance(index, str):
        raise TypeError(
            f"index must be the name of a field, but got {type(index).__name__}. Put the ids into "
            'the data, and pass for example index="id".'
        )
    joiner = Joiner(pad)
    ranks = [rank for rank, batch in enumerate(everyone) if batch is not None]
    if not ranks:
        return None  # type: ignore[return-value]
    batches = [everyone[rank] for rank in ranks]
    cuts = index is not None
    layout = read(
        batches, per_sample, dims, cuts=cuts, label=lambda i: f"rank {ranks[i]}", ids=index
    )
    joiner.check_patterns(layout)
    ids = None if index is None else _ids(layout, index)
    rows = None if ids is None else _first_of_each_id(ids)

    def join(field: Field) -> Any:
        joined = joiner.join(field)
        if ids is None or rows is None:
            return joined
        # A sampler repeats few samples. Ids that count from 0 on each rank repeat half or more.
        if 0 < 2 * len(rows) <= len(ids) and not _are_repeats(field, joined, ids):
            layout.doubts["index="] = (
                f"index={index!r} drops half of the samples or more, and those with one id are "
                "not equal. Give each sample an id that is unique in the whole dataset."
            )
        return pick(field, joined, rows)

    result: T = layout.build(join)
    if cuts or len(batches) > 1:
        layout.warn()
    return result


def _ids(layout: Layout, index: str) -> list[Any]:
    """All ranks' ids, after checking that each field has as many samples."""
    option, counted = Option("index", index, '"id"'), layout.with_role(Role.ROWS, Role.SAMPLES)
    found = [field for field in counted if field.inside in USERS and option.covering(field.name)]
    option.check_all_used("field with a value for each sample", layout.batches[0])
    ids = found[0]
    if len(found) > 1:
        raise ValueError(f"index={index!r} must name one field, but covers {ids} and {found[1]}.")
    if is_array(ids.values[0]) and math.prod(ids.values[0].shape) != ids.size:
        raise ValueError(f"index= needs one id for each sample, but each row of {ids} has more.")
    for field in counted:
        for position, (size, count) in enumerate(zip(field.lengths, ids.lengths, strict=True)):
            if size != count:
                advice = layout.advice or (
                    f"If it is a constant, pass dims={{{escaped(field.name)!r}: None}}. If it has "
                    "a value for each batch, name it in the per_sample= of concatenate."
                )
                raise ValueError(
                    f"{field} has {size} samples in {field.label(position)}, but {ids.name} has "
                    f"{count}. {advice}"
                )
    lists = (value.reshape(-1).tolist() if is_array(value) else value for value in ids.values)
    # Tensors are hashed by identity, so equal ones in a list would all be kept.
    return [each.tolist() if is_array(each) else each for each in chain.from_iterable(lists)]


def _first_of_each_id(ids: list[Any]) -> Tensor:
    """The row at which each id first occurs, in the order of the ids."""
    try:
        if any(each != each for each in ids):
            raise TypeError("one is NaN")
        first = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
        rows = [first[each] for each in sorted(first)]
    except TypeError as error:
        raise ValueError(
            f"index= must name numbers or strings that can be sorted: {error}"
        ) from None
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def _are_repeats(field: Field, value: Any, ids: list[Any]) -> bool:
    """Whether a field is the same in the first and the last sample with the last id."""
    rows = torch.tensor([[ids.index(ids[-1])], [len(ids) - 1]], device="cpu")
    return same_value(pick(field, value, rows[0]), pick(field, value, rows[1]))
