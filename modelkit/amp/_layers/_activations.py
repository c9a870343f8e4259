"""The functions whose result can be rebuilt from a norm's output: activations and dropout."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._ops import is_ordinary
from modelkit.amp._recompute import Follower, Recipe, VersionChecked, remember


def offer_recipe(output: Tensor, input: Tensor, make_recipe: Callable[[], Recipe | None]) -> None:
    """Let recompute rebuild a norm's `output`, and the activations after it."""
    remember(output, input, make_recipe, FOLLOWERS)


def _again(func: Any, before: Recipe, args: Any, kwargs: Any, saved: Any) -> Recipe | None:
    if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        return None
    return lambda: func(before(), *args, **kwargs)


def _prelu(func: Any, before: Recipe, args: Any, kwargs: Any, saved: Any) -> Recipe | None:
    weight = args[0] if args else kwargs["weight"]
    if not is_ordinary(weight):
        return None
    # A copy, since FSDP frees its weights after the forward pass.
    slope = weight.detach().to(autocast_dtype(weight) or weight.dtype, copy=True)
    return lambda: torch.prelu(before(), slope)


def _dropout(func: Any, before: Recipe, args: Any, kwargs: Any, saved: Any) -> Recipe | None:
    """Make the recipe for dropout's result from the mask or noise that dropout saved.

    No random numbers are drawn again.
    """
    if len(saved) != 1 or not (saved[0].is_floating_point() or saved[0].dtype == torch.bool):
        return None
    noise = VersionChecked(saved[0])
    if saved[0].dtype == torch.bool:
        return _masked(before, noise, 1 - kwargs["p"])

    def rebuild() -> Tensor:
        input = before()
        # For an input without a batch dimension, the noise has one.
        return (input * noise()).view_as(input)

    return rebuild


def _masked(before: Recipe, mask: VersionChecked, share: float) -> Recipe | None:
    """Make the recipe for a dropout that saved a boolean mask, and keeps `share` of the values.

    CUDA and the CPU round the factor 1 / share differently. Other devices get no recipe.
    """
    if mask.tensor.is_cuda:
        scale = 1 / ctypes.c_float(share).value
        return lambda: torch.ops.aten.native_dropout_backward(before(), mask(), scale)

    def on_cpu() -> Tensor:
        kept = before() * mask()
        return kept.mul_(kept.new_full((), 1 / share))

    return on_cpu if mask.tensor.is_cpu else None


# Each is deterministic, and keeps its input or its result and nothing else.
_ACTIVATIONS = (
    *(F.silu, F.gelu, F.mish, F.hardswish, F.elu, F.relu6, F.hardtanh, F.leaky_relu, F.leaky_relu_),
    *(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
)
FOLLOWERS: dict[Any, Follower] = {
    **dict.fromkeys(_ACTIVATIONS, _again),
    **dict.fromkeys((F.prelu, torch.prelu, Tensor.prelu), _prelu),
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), _dropout),
}
