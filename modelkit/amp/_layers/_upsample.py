"""Upsampling that takes and returns the autocast dtype, and adds up in float32.

CUDA's half backward for the linear and cubic modes adds into a half tensor, and so do the CPU's
kernels for the area mode. Such a sum stops growing after a few hundred terms.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit._torch.autograd import adaptive_avg_pool_backward, is_transformed
from modelkit.amp._autocast import autocast_dtype, autocast_off
from modelkit.amp._layers._kernels import apply_function
from modelkit.amp._steps.forward import Call


def upsample(layer: nn.Upsample, call: Call, /, input: Tensor) -> Tensor:
    options = layer.size, layer.scale_factor, layer.mode, layer.align_corners
    return interpolate(input, *options, layer.recompute_scale_factor)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def resize(tensor: Tensor) -> Tensor:
        resized: Tensor = F.interpolate(tensor, size, scale_factor, mode, *args, **kwargs)
        return resized

    # A float32 input may hold what only a later norm brings into range, so it is never narrowed.
    if input.dtype != autocast_dtype(input):
        return resize(input)
    with autocast_off(input):
        if mode in ("nearest", "nearest-exact"):
            return resize(input)
        if mode == "area" and not (torch.compiler.is_compiling() or is_transformed()):
            return apply_function(_Area, input, resize)
        # These ops keep no tensor for backward, so the float32 copies are gone at once.
        return resize(input.float()).to(input.dtype)


class _Area(torch.autograd.Function):
    """Averages in float32. torch's own node would keep the float32 input, only for its shape."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, resize: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.shape = input.shape
        return resize(input.float()).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return adaptive_avg_pool_backward(grads[0].float(), ctx.shape), None
