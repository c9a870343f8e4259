"""Keep a `ModelOutput` whole through MONAI's inferers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from monai.data import MetaTensor
from monai.inferers import (
    AvgMerger,
    Inferer,
    PatchInferer,
    SimpleInferer,
    SlidingWindowInferer,
    SlidingWindowInfererAdapt,
    ZarrAvgMerger,
)
from torch import Tensor

from modelkit._output.base import ModelOutput
from modelkit._tensors import find_tensors, map_arguments
from modelkit._tensors.equality import same_value


class OutputInferer(Inferer):  # type: ignore[misc]
    """Wraps a MONAI inferer, so that a network's `ModelOutput` comes back as one.

    Each tensor in it is stitched, and gets a `MetaTensor` input's metadata. Any other kind of
    result is passed on as the inferer gives it.

    `buffer_steps` works with any number of maps. MONAI can buffer only maps of the window's size,
    so an output with a map of another size is stitched without the buffer, which is slower.

    Args:
        inferer: A `SlidingWindowInferer`, `SliceInferer` or `PatchInferer`, or anything else that
            is called as `inferer(inputs, network)`.

    Raises:
        TypeError: `inferer` is a class or cannot be called.
        ValueError: In a call, a field cannot be stitched, such as a loss, a classification head or
            an integer mask. The error shows how to leave it out.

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
        if type(self.inferer) is SimpleInferer:
            return self.inferer(inputs, network, *args, **kwargs)
        if not isinstance(self.inferer, SlidingWindowInferer):
            return _Stitcher(self.inferer, network).run(inputs, args, kwargs)
        try:
            return _WindowStitcher(self.inferer, network).run(inputs, args, kwargs)
        except _CannotBuffer:
            unbuffered = copy.copy(self.inferer)
            unbuffered.buffer_steps = 0
            kwargs.pop("buffer_steps", None)
        return _WindowStitcher(unbuffered, network).run(inputs, args, kwargs)


class _CannotBuffer(Exception):
    """Stops the inferer at its first window, because its buffer would lose a map."""


class _Stitcher:
    """One run of an inferer, which sees each `ModelOutput` as a flat dict of tensors."""

    def __init__(self, inferer: Any, network: Callable[..., Any]) -> None:
        self.inferer, self.network = inferer, network
        self.first: ModelOutput | None = None
        """The first window's output. The result has its structure."""

    def run(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.inferer(inputs, self.predict, *args, **kwargs)
        if self.first is None or not isinstance(result, Mapping):
            return result
        stitched, names = self.unpack(result), _flatten(self.first)
        if lost := [name for name in names if name not in stitched]:
            raise ValueError(
                f"{type(self.inferer).__name__} dropped {', '.join(lost)} from "
                f"{type(self.first).__name__}. If it has output_keys, leave them unset."
            )
        in_order = (with_metadata(stitched[name], inputs) for name in names)
        return map_arguments(lambda _: next(in_order), self.first)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        output = self.network(*args, **kwargs)
        if not isinstance(output, ModelOutput):
            return output
        if self.first is None:
            self.first = output
        _check_alike(self.first, output)
        return self.pack(output, args[0] if args else None)

    def pack(self, output: ModelOutput, window: Any) -> dict[Any, Tensor]:
        """What the inferer gets in the place of `output`."""
        if isinstance(self.inferer, PatchInferer) and issubclass(
            self.inferer.merger_cls, (AvgMerger, ZarrAvgMerger)
        ):
            _check_averaged(output, "(batch, channels, ...)", lambda tensor: tensor.ndim >= 2)
        # MONAI weights a window in place, and two fields may share their memory.
        return {name: tensor.clone() for name, tensor in _flatten(output).items()}

    def unpack(self, result: Mapping[Any, Tensor]) -> Mapping[str, Tensor]:
        """The inferer's tensors, under the names that `_flatten` gives them."""
        return result


class _WindowStitcher(_Stitcher):
    """One run of a `SlidingWindowInferer`.

    With `buffer_steps` it can buffer only one tensor, so the fields are then concatenated along the
    channels, and split again afterwards.
    """

    def run(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = kwargs.get("buffer_steps", self.inferer.buffer_steps)
        self.buffers = steps is not None and steps > 0
        # This inferer starts to buffer by itself when the GPU's memory runs out.
        self.may_start_to_buffer = steps is None and isinstance(
            self.inferer, SlidingWindowInfererAdapt
        )
        return super().run(inputs, args, kwargs)

    def pack(self, output: ModelOutput, window: Any) -> dict[Any, Tensor]:
        def is_map(tensor: Tensor) -> bool:
            return bool(tensor.ndim == window.ndim and len(tensor) == len(window))

        _check_averaged(output, "(batch, channels, *space)", is_map)
        maps = _flatten(output)
        resized = [name for name in maps if maps[name].shape[2:] != window.shape[2:]]
        if (self.buffers and resized) or (self.may_start_to_buffer and (resized or len(maps) > 1)):
            raise _CannotBuffer
        # MONAI goes by sorted keys, and fails unless the maps of the window's size come first.
        self.channels = {name: maps[name].shape[1] for name in sorted(maps, key=resized.count)}
        if self.buffers:
            return {0: torch.cat([maps[name] for name in self.channels], dim=1)}
        # It also weights a window in place, and two fields may share their memory.
        return {index: maps[name].clone() for index, name in enumerate(self.channels)}

    def unpack(self, result: Mapping[Any, Tensor]) -> Mapping[str, Tensor]:
        maps = list(result.values())
        if self.buffers and len(self.channels) > 1:
            # A view would keep the other fields' memory alive, and write it into any saved file.
            maps = [part.clone() for part in torch.split(maps[0], [*self.channels.values()], dim=1)]
        return dict(zip(self.channels, maps, strict=True))


def _flatten(output: ModelOutput) -> dict[str, Tensor]:
    """Each tensor, in the order in which `map_arguments` meets them, under its field's name."""
    flat = {}
    for name, value in output.items():
        for index, tensor in enumerate(find_tensors(value)):
            flat[name if tensor is value else f"{name}[{index}]"] = tensor
    return flat


def _check_alike(first: ModelOutput, output: ModelOutput) -> None:
    a, b = (map_arguments(lambda _: "tensor", each) for each in (first, output))
    if names := [name for name in {**a, **b} if not same_value(a.get(name), b.get(name))]:
        _refuse(
            names,
            f"{type(output).__name__}.{names[0]} differs between windows in more than its tensors' "
            "values, so it cannot be stitched.",
        )


def _check_averaged(output: ModelOutput, shape: str, has_shape: Callable[[Tensor], bool]) -> None:
    unfit = {
        name: tensor
        for name, value in output.items()
        for tensor in find_tensors(value)
        if not (tensor.is_floating_point() and has_shape(tensor))
    }
    if unfit:
        name, tensor = next(iter(unfit.items()))
        _refuse(
            list(unfit),
            f"{type(output).__name__}.{name} holds {tensor.dtype} of shape {tuple(tensor.shape)}, "
            f"but the inferer can only average floating maps of shape {shape}.",
        )


def _refuse(fields: list[str], cause: str) -> NoReturn:
    raise ValueError(
        f"{cause} To leave {', '.join(fields)} out, call this function in the place of your "
        "inferer, or pass it to the engine as one:\n\n"
        "def infer(inputs, network):\n"
        f"    without = lambda *args: network(*args) | {dict.fromkeys(fields)}\n"
        "    return OutputInferer(inferer)(inputs, without)"
    )


def with_metadata(value: Any, inputs: Any) -> Any:
    """Give a batch of results the metadata of the batch of images that it came from."""
    if not (isinstance(inputs, MetaTensor) and isinstance(value, Tensor) and value.ndim):
        return value
    return (value if isinstance(value, MetaTensor) else MetaTensor(value)).copy_meta_from(inputs)
