"""Join the batches that several processes hold."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from modelkit._tensors.concatenation import join
from modelkit._tensors.cutting import pick
from modelkit._tensors.equality import same_data
from modelkit._tensors.exchange import exchange
from modelkit._tensors.fields import Field, Role
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.map import map_tensors
from modelkit._tensors.reading import Reading, read
from modelkit._tensors.repeats import id_field, rows_to_keep
from modelkit._tensors.scopes import Scope

T = TypeVar("T")


def gather(
    data: T | None,
    *,
    index: str | None = None,
    pad: float | Mapping[str, float] | None = None,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> T:
    """Join each process's batch, as `concatenate` would, and return the whole on every rank.

    Every rank has to call it, with the same options. Ranks may have different numbers of samples.
    Without a process group, it gives what a single rank would.

    Tensors travel as bytes on the backend's device, and come back to the CPU or to this rank's
    accelerator, wherever they were. The rest is pickled, so the ranks must trust each other.

    Args:
        data: This rank's batch, or None if it has no samples.
        index: The name of a field with an id for each sample: numbers or strings. The result is
            sorted by it, and has each id once. A repeat is dropped if it equals the first sample
            with its id, or lies in the last rows of a rank, where samplers pad. Without `index`,
            the ranks' samples follow each other.
        pad: As in `concatenate`.
        per_sample: As in `concatenate`.
        dims: As in `concatenate`.
        group: The process group, if not the default one.

    Returns:
        One detached batch with memory of its own, of the type of the first rank that has one.
        None if no rank has.

    Raises:
        ValueError: On every rank, if a field differs between the ranks in a way that cannot be
            joined, a rank's batch cannot be sent, the ranks' options differ, `index` names no
            field of ids, or two different samples have one id.

    Examples:
        >>> import torch
        >>> gather({"id": torch.tensor([2, 0, 2]), "file": ["c", "a", "c"]}, index="id")
        {'id': tensor([0, 2]), 'file': ['a', 'c']}
    """
    reading = _read_all_ranks(data, index, (per_sample, dims, pad), group)
    if reading is None:
        return None  # type: ignore[return-value]
    ids = None if index is None else id_field(reading, index)
    values = {
        field: _joined(field, reading) for field in reading.fields if field.role is not Role.FIELDS
    }
    if ids is not None:
        for field in reading.fields:
            field.values = ()  # Free the ranks' tensors before the samples are copied once more.
        rows = rows_to_keep(ids, values, _is_distributed() and dist.get_world_size(group) > 1)
        for field, value in values.items():
            values[field] = pick(field, value, rows)
    result: T = reading.build(values.__getitem__)
    return result


def _joined(field: Field, reading: Reading) -> Any:
    is_rows = field.role is Role.ROWS and isinstance(field.values[0], Tensor)
    is_a_copy_already = is_rows and len(field.values) == 1
    return field.values[0] if is_a_copy_already else join(field, reading)


def _read_all_ranks(data: Any, index: Any, given: tuple[Any, ...], group: Any) -> Reading | None:
    # An error on one rank would leave the others waiting, so it is sent in place of the options.
    told: Any
    try:
        if index is not None and not isinstance(index, str):
            raise TypeError(
                f"index must be the name of a field, but got {type(index).__name__}. Put the ids "
                'into the data, and pass for example index="id".'
            )
        options = Scope("", *given)
        told = {"index": index, "per_sample": sorted(options.per_sample.values)}
        told |= {"dims": options.dims.values, "pad": options.pad.values}
    except TypeError as error:
        told = str(error)
    if _is_distributed():
        everyone = exchange((told, data), group)
    else:
        everyone = {0: (told, map_tensors(lambda tensor: tensor.detach().clone(), data))}

    # From here on, all ranks do the same work on the same data.
    _check_options({rank: pair[0] for rank, pair in everyone.items()})
    ranks = [rank for rank, (_, batch) in everyone.items() if batch is not None]
    batches = [everyone[rank][1] for rank in ranks]
    if not batches:
        return None
    return read(batches, options, cuts=index is not None, label=lambda i: f"rank {ranks[i]}")


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _check_options(ranks: dict[int, Any]) -> None:
    for told in ranks.values():
        if isinstance(told, str):
            raise TypeError(told)
    (first, expected), *others = ranks.items()
    for rank, told in others:
        for name, value in told.items():
            # A filler may be NaN, which does not equal itself.
            if value != expected[name] and not same_data(value, expected[name], open_container):
                raise ValueError(
                    f"{name}= is {value!r} on rank {rank}, but {expected[name]!r} on rank {first}. "
                    "Call gather with the same options on every rank."
                )
