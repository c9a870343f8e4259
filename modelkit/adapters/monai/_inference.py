"""Keep a `ModelOutput` whole through MONAI's inferers and its decollation."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from monai.data import MetaTensor, decollate_batch
from monai.inferers import Inferer, SlidingWindowInferer
from torch import Tensor

from modelkit._output.base import ModelOutput
from modelkit._tensors import find_tensors, map_tensors
from modelkit._tensors.cutting import split
from modelkit._tensors.equality import same_value
from modelkit._tensors.kinds.distributions import is_distribution

T = TypeVar("T")


class OutputInferer(Inferer):  # type: ignore[misc]
    """Wraps a MONAI inferer, so that a network's `ModelOutput` comes back as one.

    Each tensor in it is stitched, and gets a `MetaTensor` input's metadata. Any other kind of
    result is passed on as the inferer gives it.

    Args:
        inferer: Any of MONAI's inferers, such as a `SlidingWindowInferer`.

    Raises:
        TypeError: `inferer` is a class or cannot be called.
        ValueError: In a call, a field cannot be stitched from windows, such as a scalar, an
            integer mask or a value that differs between them. Or the inferer drops one, as
            `buffer_steps` does with all but one.

    Examples:
        >>> import torch
        >>> from modelkit import ModelOutput
        >>> from monai.inferers import SlidingWindowInferer
        >>> class Out(ModelOutput):
        ...     logits: torch.Tensor
        >>> inferer = OutputInferer(SlidingWindowInferer(roi_size=2))
        >>> inferer(torch.ones(1, 1, 4, 4), lambda window: Out(logits=window * 2))
        Out(logits=Tensor(shape=(1, 1, 4, 4), dtype=float32, device=cpu))
    """

    __module__ = "modelkit.adapters.monai"

    def __init__(self, inferer: Inferer) -> None:
        if isinstance(inferer, type) or not callable(inferer):
            raise TypeError(
                f"Expected an inferer, but got {inferer!r}. Pass an instance, such as "
                "SlidingWindowInferer(roi_size=96)."
            )
        super().__init__()
        self.inferer = inferer

    def __call__(self, inputs: Any, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        first: ModelOutput | None = None
        order: list[str] = []

        def predict(*args: Any, **kwargs: Any) -> Any:
            nonlocal first
            output = network(*args, **kwargs)
            if not isinstance(output, ModelOutput):
                return output
            if first is None:
                first = output
            _check_alike(first, output)
            tensors = _flatten(output)
            if not isinstance(self.inferer, SlidingWindowInferer):
                return tensors
            _check_stitchable(output, tensors)
            # MONAI goes by sorted keys, and fails unless maps of the window's size come first.
            window = args[0].shape[2:]
            order[:] = sorted(tensors, key=lambda key: (tensors[key].shape[2:] != window, key))
            # It also weights them in place, and two fields may share their memory.
            return {index: tensors[key].clone() for index, key in enumerate(order)}

        result = self.inferer(inputs, predict, *args, **kwargs)
        if first is None or not isinstance(result, Mapping):
            return result
        if order:
            result = {order[index]: tensor for index, tensor in result.items()}
        before = _flatten(first)
        if lost := [key for key in before if key not in result]:
            raise ValueError(
                f"{type(self.inferer).__name__} dropped {', '.join(lost)} from "
                f"{type(first).__name__}. Leave buffer_steps and output_keys unset, or return only "
                "the fields that you need."
            )
        stitched = (
            result[key] if result[key] is before[key] else with_metadata(result[key], inputs)
            for key in before
        )
        return map_tensors(lambda _: next(stitched), first)


def _flatten(output: ModelOutput) -> dict[str, Tensor]:
    """Each tensor, in the order in which `map_tensors` meets them, under its field's name."""
    flat = {}
    for name, value in output.items():
        for index, tensor in enumerate(find_tensors(value)):
            flat[name if tensor is value else f"{name}[{index}]"] = tensor
    return flat


def _check_alike(first: ModelOutput, output: ModelOutput) -> None:
    frames = [map_tensors(lambda _: "tensor", each) for each in (first, output)]
    for name in dict.fromkeys(itertools.chain(*frames)):
        if not same_value(frames[0].get(name), frames[1].get(name)):
            raise ValueError(
                f"{type(output).__name__}.{name} differs between windows in more than its tensors' "
                "values, so it cannot be stitched. Leave it out during inference."
            )


def _check_stitchable(output: ModelOutput, tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.dim() < 3 or not tensor.is_floating_point():
            raise ValueError(
                f"{type(output).__name__}.{key} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                "but sliding windows can only average floating maps of shape (batch, channels, "
                "*space). Leave it None during inference, and compute it from the stitched fields."
            )


def with_metadata(value: Any, inputs: Any) -> Any:
    if not (isinstance(inputs, MetaTensor) and isinstance(value, Tensor)):
        return value
    return (value if isinstance(value, MetaTensor) else MetaTensor(value)).copy_meta_from(inputs)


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
    return list(samples)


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
