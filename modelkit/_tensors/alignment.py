"""Open the containers of several batches side by side, and refuse those that do not match."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from modelkit._tensors.containers import Columns, Container, Values
from modelkit._tensors.distributions import DistributionContainer, TransformContainer
from modelkit._tensors.fields import Field, Inside, Role, is_array, is_list, shown, slices_itself
from modelkit._tensors.kinds import name_below, open_container
from modelkit._tensors.metatensors import (
    MetaTensorContainer,
    is_meta_tensor,
)
from modelkit._tensors.walk import map_tensors


def open_batch(name: str, value: Any, inside: Inside) -> Container | None:
    """`open_container`, with everything that belongs to a sample laid out along the batch."""
    if is_meta_tensor(value):
        return MetaTensorContainer(value, shown(name))
    if isinstance(value, PackedSequence):
        raise ValueError(
            f"{shown(name)} is a PackedSequence, whose rows are time steps and not samples. "
            "Unpack it with pad_packed_sequence(packed, batch_first=True)."
        )
    container = open_container(value)
    if isinstance(container, TransformContainer):
        container.forget()
    elif isinstance(container, DistributionContainer) and inside is not Inside.CONSTANT:
        container.broadcast(map_tensors)
    return container


def line_up(
    name: str, first: Container, values: Sequence[Any], inside: Inside
) -> tuple[Columns, Columns]:
    """Open every batch's container, and line their values up. A missing one counts as None."""
    opened = [first]
    for index, value in enumerate(values[1:], 1):
        container = open_batch(name, value, inside)
        if container is None:
            _refuse_type(name, values, index)
        if is_list(value) and len(value) != len(values[0]):
            _refuse_length(name, values, index)
        opened.append(container)
    if isinstance(first, DistributionContainer):
        first.drop_cached(opened)
        for container in opened[1:]:
            cast(DistributionContainer, container).drop_cached([first])
    if isinstance(first, MetaTensorContainer):
        # Files differ in their headers. As in MONAI's collation, the keys that all have are kept.
        metas = [container.attributes["meta"] for container in opened]
        common = [key for key in metas[0] if all(key in meta for meta in metas)]
        for container, meta in zip(opened, metas, strict=True):
            container.attributes["meta"] = {key: meta[key] for key in common}
    return (
        _by_key(name, [container.items for container in opened]),
        _by_key(name, [container.attributes for container in opened]),
    )


def _by_key(name: str, rows: list[Values]) -> Columns:
    for row in rows:
        for key in row:
            if key not in rows[0] and row[key] is not None:
                check_alike(name_below(name, key), [each.get(key) for each in rows])
    return {key: [row.get(key) for row in rows] for key in rows[0]}


def check_alike(name: str, values: Sequence[Any]) -> None:
    absent = [value is None for value in values]
    if any(absent):
        raise ValueError(
            f"{shown(name)} is None or missing in batch {absent.index(True)}, but not in batch "
            f"{absent.index(False)}. Give it a value in every batch, or in none."
        )
    family = _family(values[0])
    for index, value in enumerate(values):
        if _family(value) != family:
            _refuse_type(name, values, index)


def _family(value: Any) -> Any:
    """Values of one family can be joined, whatever their exact types."""
    if isinstance(value, Tensor):
        return "MetaTensor" if is_meta_tensor(value) and value.ndim else "tensor"
    if is_array(value) or slices_itself(value):
        return "array" if is_array(value) else "TensorDict entry"
    if isinstance(value, Mapping) or is_list(value):
        return "mapping" if isinstance(value, Mapping) else "list"
    return "constant" if open_container(value) is None else type(value)


def _refuse_length(name: str, lists: Sequence[Any], index: int) -> NoReturn:
    # Tensors of one shape, such as the scores of each generated token, may be no samples at all.
    is_stack = all(
        all(is_array(item) and item.shape == items[0].shape for item in items) for items in lists
    )
    advice = f" If it holds one item for each sample, pass per_sample={name!r}."
    raise ValueError(
        f"{shown(name)} has length {len(lists[index])} in batch {index}, but {len(lists[0])} in "
        f"batch 0, so it cannot be joined position by position.{'' if is_stack else advice}"
    )


def _refuse_type(name: str, values: Sequence[Any], index: int) -> NoReturn:
    raise ValueError(
        f"{shown(name)} is of type {type(values[index]).__name__} in batch {index}, but "
        f"{type(values[0]).__name__} in batch 0. Give it one type in every batch."
    )


def check_rows(distributions: Sequence[Any], fields: list[Field]) -> None:
    for field in fields:
        if field.role is Role.ROWS:
            for index, value in enumerate(field.values):
                if value.shape[:1] != distributions[index].batch_shape[:1]:
                    raise ValueError(
                        f"{field.name} has shape {tuple(value.shape)} in batch {index}, but the "
                        f"distribution's batch_shape is {tuple(distributions[index].batch_shape)}. "
                        "Expand the parameters to that shape when you build it."
                    )
