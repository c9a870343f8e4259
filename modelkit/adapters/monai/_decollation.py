"""Split a batch into samples as MONAI does, but keep each `ModelOutput` whole."""

from collections.abc import Mapping
from typing import Any, TypeVar

from monai.data import decollate_batch
from torch import Tensor

from modelkit._output.base import ModelOutput
from modelkit._tensors.fields import Field, Role
from modelkit._tensors.map import map_tensors, named_tensors
from modelkit._tensors.reading import read
from modelkit._tensors.scopes import Scope
from modelkit.adapters.monai._sample import with_field_keys

T = TypeVar("T")


def decollate(output: T) -> list[T]:
    """Split a batched `ModelOutput`, or a mapping that holds some, into one for each sample.

    As in `monai.data.decollate_batch`, tensors are detached and lose their batch dimension,
    metadata is split with them, a vector becomes Python numbers, and a scalar goes to every sample.
    Within an output, the samples are found as `split` finds them, so its class keywords hold.

    In a mapping, each field is also a key of the sample, such as "pred.logits", for MONAI's
    dictionary transforms. Those return a plain dict, and `sample.update(transform(sample))` writes
    their results into the output.

    Args:
        output: A batch.

    Returns:
        One value of the same type for each sample.

    Raises:
        ValueError: Fields disagree on the batch size, none has a batch dimension, or `split` would
            refuse an output.

    Examples:
        >>> import torch
        >>> class Out(ModelOutput):
        ...     score: Tensor
        ...     loss: Tensor
        >>> decollate(Out(score=torch.tensor([1, 2]), loss=torch.tensor(0.5)))
        [Out(score=1, loss=0.5), Out(score=2, loss=0.5)]
    """
    samples = split_samples(output, type(output).__name__)
    if not isinstance(samples, Samples):
        raise ValueError(
            f"{type(output).__name__} holds nothing with a batch dimension, so it cannot be split. "
            "Pass the output of a whole batch."
        )
    return [with_field_keys(sample) for sample in samples]


class Samples(list[Any]):
    """One value for each sample, as opposed to one value that is a list."""


def split_samples(data: Any, path: str) -> Any:
    """A `Samples` list, or one value if nothing in `data` has a batch dimension."""
    if isinstance(data, ModelOutput):
        return _split_as_split_does(data)
    # Around the outputs, the batch is laid out by MONAI's collation: lists of tensors are fields.
    is_list = isinstance(data, (list, tuple))
    if isinstance(data, Mapping):
        columns = {key: split_samples(value, f"{path}.{key}") for key, value in data.items()}
    elif is_list and any(isinstance(item, Mapping) or getattr(item, "ndim", 0) for item in data):
        columns = {
            index: split_samples(item, f"{path}[{index}]") for index, item in enumerate(data)
        }
    elif getattr(data, "ndim", 0) and not isinstance(data, Tensor):
        # MONAI would take a NumPy array for a list of batches, and transpose it.
        return Samples(data)
    elif (is_list and data) or isinstance(data, Tensor):
        rows = decollate_batch(data)
        return Samples(rows) if isinstance(rows, list) else rows
    else:  # A dataclass or a distribution may hold tensors, and anything else is a constant.
        return _split_as_split_does(data) if any(named_tensors(data)) else data

    sizes = {key: len(column) for key, column in columns.items() if isinstance(column, Samples)}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The entries of {path} disagree on the batch size: {sizes}. Give each a batch "
            "dimension first, or leave it out."
        )

    def sample(index: int) -> Any:
        values = {key: value[index] if key in sizes else value for key, value in columns.items()}
        return list(values.values()) if is_list else values

    return Samples(map(sample, range(max(sizes.values())))) if sizes else sample(0)


def _split_as_split_does(output: Any) -> Any:
    try:
        reading = read([output], Scope(""), cuts=True)
    except ValueError as error:
        raise ValueError(
            f"Cannot decollate {type(output).__name__}. {error}\nHere such an option goes into an "
            "output's class statement, as in: class Out(ModelOutput, dims=...)."
        ) from None
    if reading.sizes is None:
        return _values_by_sample(reading.fields[0], 1, as_numbers=True)[0]
    count = reading.sizes[0]
    return Samples(_values_by_sample(reading.fields[0], count, as_numbers=True) if count else ())


def _values_by_sample(field: Field, count: int, *, as_numbers: bool) -> list[Any]:
    """With `as_numbers`, a sample's scalar becomes a Python number, as it does in MONAI."""
    value = field.values[0]
    if isinstance(value, Tensor) and field.role in (Role.ROWS, Role.FIELDS):
        rows = value.detach().movedim(field.dim, 0) if field.dim else value.detach()
        return list(decollate_batch(rows, detach=as_numbers))
    if field.role is Role.ROWS:
        return [value[(slice(None),) * field.dim + (index,)] for index in range(count)]
    if field.role is Role.ITEMS and len(value):
        return [_detached(item, as_numbers) for item in value]
    if field.role is not Role.FIELDS:
        return [_detached(value, as_numbers)] * count

    container = field.container
    assert container is not None
    as_numbers &= isinstance(value, (dict, list, tuple))  # A distribution needs its tensors.
    columns = [_values_by_sample(child, count, as_numbers=as_numbers) for child in field.children]

    def sample(index: int) -> Any:
        values = (column[index] for column in columns)
        items = {key: next(values) for key in container.items}
        return container.rebuild(items, dict(zip(container.attributes, values, strict=True)))

    return [sample(index) for index in range(count)]


def _detached(value: Any, as_number: bool) -> Any:
    if as_number and isinstance(value, Tensor) and value.ndim == 0:
        return value.item()
    return map_tensors(Tensor.detach, value)
