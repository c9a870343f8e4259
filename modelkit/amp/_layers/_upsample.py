"""Upsampling, which returns what stock autocast returns unless we know what reads its result.

On CUDA that is float32, and the caller may need it: a loss that sums a half result overflows, and
rounded coordinates sample the wrong pixels. Before a convolution, which rounds it anyway, it is
half.

Sums are always in float32. CUDA's half backward for the linear and cubic modes adds into a half
tensor, and so do the CPU's kernels for the area mode. Such a sum stops growing after a few hundred
terms.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelkit._torch.autograd import adaptive_avg_pool_backward, is_transformed
from modelkit.amp._autocast import autocast_dtype, autocast_off
from modelkit.amp._layers._kernels import apply_function, stock_dtype
from modelkit.amp._steps.attached import Call
from modelkit.amp._steps.patches import knows_forward


@knows_forward
def upsample(layer: nn.Upsample, call: Call, /, input: Tensor) -> Tensor:
    return interpolate(input, *_options(layer))


@knows_forward
def half_upsample(layer: nn.Upsample, call: Call, /, input: Tensor) -> Tensor:
    return half_interpolate(input, *_options(layer))


@knows_forward
def with_half_upsampling(block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The step of a block that gives each result of `F.interpolate` to a convolution."""
    with _HalfUpsampling():
        return call(*args, **kwargs)


def _options(layer: nn.Upsample) -> tuple[Any, ...]:
    sizes = layer.size, layer.scale_factor
    return *sizes, layer.mode, layer.align_corners, layer.recompute_scale_factor


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`F.interpolate`, with the dtype that stock autocast gives it."""
    resize = _resizer(size, scale_factor, mode, *args, **kwargs)
    if mode != "area" or input.dtype != autocast_dtype(input):
        return resize(input)
    pool = "adaptive_avg_pool3d" if input.dim() == 5 else "adaptive_avg_pool2d"
    return _summed_in_float32(input, resize, mode, stock_dtype(pool, input))


def half_interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`F.interpolate`, with a half result for a half input."""
    resize = _resizer(size, scale_factor, mode, *args, **kwargs)
    # A float32 input may hold what only a later norm brings into range, so it is never narrowed.
    if input.dtype != autocast_dtype(input):
        return resize(input)
    if mode in ("nearest", "nearest-exact"):
        with autocast_off(input):
            return resize(input)
    return _summed_in_float32(input, resize, mode, input.dtype)


Resize = Callable[[Tensor], Tensor]


def _resizer(*args: Any, **kwargs: Any) -> Resize:
    return lambda tensor: F.interpolate(tensor, *args, **kwargs)


def _summed_in_float32(input: Tensor, resize: Resize, mode: str, dtype: torch.dtype) -> Tensor:
    with autocast_off(input):
        if mode == "area" and not (torch.compiler.is_compiling() or is_transformed()):
            return apply_function(_Area, input, resize, dtype)
        # These ops keep no tensor for backward, so the float32 copies are gone at once.
        return resize(input.float()).to(dtype)


class _Area(torch.autograd.Function):
    """Averages in float32. torch's own node would keep the float32 input, only for its shape."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, resize: Resize, dtype: torch.dtype) -> Tensor:
        ctx.shape = input.shape
        return resize(input.float()).to(dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return adaptive_avg_pool_backward(grads[0].float(), ctx.shape), None, None


class _HalfUpsampling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (half_interpolate if func is F.interpolate else func)(*args, **(kwargs or {}))
