"""Split a batch into samples as MONAI does, but keep each `ModelOutput` whole."""

from collections.abc import Mapping
from typing import Any, TypeVar

from monai.data import decollate_batch
from torch import Tensor

from modelkit._output.base import ModelOutput
from modelkit._tensors import map_tensors
from modelkit._tensors.cutting import split
from modelkit._tensors.kinds.distributions import is_distribution
from modelkit.adapters.monai._sample import with_field_keys

T = TypeVar("T")


def decollate(output: T) -> list[T]:
    """Split a batched `ModelOutput`, or a mapping that holds some, into one for each sample.

    Values are split as `monai.data.decollate_batch` does: tensors are detached, metadata is split
    with them, a vector becomes Python numbers, and a scalar goes to every sample. A distribution is
    split by sample too.

    Args:
        output: A batch, whose first dimension counts the samples.

    Returns:
        One value of the same type for each sample.

    Raises:
        ValueError: Fields disagree on the batch size, or none has a batch dimension.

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
    elif is_distribution(data) and getattr(data, "batch_shape", True):
        return Samples(map_tensors(_only_row, part) for part in split(data, 1))
    else:
        return data

    sizes = {key: len(column) for key, column in columns.items() if isinstance(column, Samples)}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The entries of {path} disagree on the batch size: {sizes}. Give each a batch "
            "dimension first, or leave it out."
        )

    def sample(index: int) -> Any:
        values = {key: value[index] if key in sizes else value for key, value in columns.items()}
        if isinstance(data, ModelOutput):
            return data | values
        return list(values.values()) if is_list else values

    return Samples(map(sample, range(max(sizes.values())))) if sizes else sample(0)


def _only_row(tensor: Tensor) -> Tensor:
    return tensor.detach()[0] if tensor.ndim else tensor.detach()
