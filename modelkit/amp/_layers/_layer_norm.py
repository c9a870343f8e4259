"""LayerNorm and RMSNorm, which both normalise the trailing dimensions.

They keep their half input, and return the dtype that stock autocast would. Their output may be a
transformer's residual path, which stock autocast never rounds. Only in a block that is known to
compute `x + f(norm(x))` do they return the half dtype, to which `f` would round it anyway.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit._stored import old_names
from modelkit._torch.autograd import HAS_FUSED_RMS_NORM, is_transformed
from modelkit.amp._autocast import autocast_dtype, autocast_off
from modelkit.amp._layers import _kernels
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._layers._kernels import (
    apply_function,
    can_stay,
    rerun_recipe,
    stock_dtype,
    to_dtype,
)
from modelkit.amp._steps.attached import Call
from modelkit.amp._steps.patches import knows_forward


@knows_forward
def layer_norm(layer: nn.LayerNorm, call: Call, /, input: Tensor) -> Tensor:
    shape = layer.normalized_shape
    return functional_layer_norm(input, shape, layer.weight, layer.bias, layer.eps)


@knows_forward
def rms_norm(layer: nn.RMSNorm, call: Call, /, x: Tensor) -> Tensor:
    return functional_rms_norm(x, layer.normalized_shape, layer.weight, layer.eps)


@knows_forward
def half_layer_norm(layer: nn.LayerNorm, call: Call, /, input: Tensor) -> Any:
    if (dtype := autocast_dtype(input)) is None:
        return call(input)
    norm = _TrailingNorm(layer.normalized_shape, layer.eps, dtype, centred=True)
    return norm.run(input, layer.weight, layer.bias)


@knows_forward
def half_rms_norm(layer: nn.RMSNorm, call: Call, /, x: Tensor) -> Any:
    if (dtype := autocast_dtype(x)) is None:
        return call(x)
    return rms_norm_in(dtype, x, layer.normalized_shape, layer.weight, layer.eps)


def functional_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if autocast_dtype(input) is None:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    norm = _TrailingNorm(normalized_shape, eps, stock_dtype("layer_norm", input), centred=True)
    return norm.run(input, weight, bias)


def functional_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if autocast_dtype(input) is None:
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    return rms_norm_in(stock_dtype("rms_norm", input), input, normalized_shape, weight, eps)


def rms_norm_in(
    dtype: torch.dtype,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
) -> Tensor:
    """Under autocast, an RMSNorm whose result is in `dtype`."""
    return _TrailingNorm(shape, eps, dtype, centred=False).run(input, weight, None)


class _TrailingNorm:
    """LayerNorm if `centred`, else RMSNorm, with a result in `dtype`."""

    def __init__(
        self, shape: Sequence[int], eps: float | None, dtype: torch.dtype, *, centred: bool
    ):
        self.shape, self.dtype, self.centred = list(shape), dtype, centred
        # Some versions of torch would default to the half dtype's epsilon, 8,192 times as large.
        self.eps = torch.finfo(torch.float32).eps if eps is None else eps

    def run(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        stays = can_stay(input, autocast_dtype(input))
        has_kernel = self.dtype == input.dtype and self._has_half_kernel(input)
        compute = self.in_half if stays and has_kernel else self.in_float32
        output: Tensor
        with autocast_off(input):
            if stays and not (has_kernel or input.is_nested or is_transformed()):
                output = apply_function(_KeepHalfInput, input, weight, bias, self)
            else:
                output = compute(input, weight, bias)
        # If the input is float16 under bfloat16 autocast, or the reverse, autograd saves a float32
        # copy of it. A recipe would keep the half input as well, so none is offered.
        if stays or input.dtype == torch.float32:
            offer_recipe(output, input, lambda: rerun_recipe(compute, input, weight, bias))
        return output

    def _has_half_kernel(self, input: Tensor) -> bool:
        if self.centred:
            # The CPU's half kernel sums the weights' gradients in half: up to 10% off in bfloat16.
            return not _kernels.is_cpu(input)
        return input.is_cuda and HAS_FUSED_RMS_NORM

    def in_half(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._compute(input, to_dtype(weight, self.dtype), to_dtype(bias, self.dtype))

    def in_float32(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._compute(
            input.float(), to_dtype(weight, torch.float32), to_dtype(bias, torch.float32)
        )

    def _compute(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.centred:
            return F.layer_norm(input, self.shape, weight, bias, self.eps).to(self.dtype)
        return F.rms_norm(input, self.shape, weight, self.eps).to(self.dtype)


class _KeepHalfInput(torch.autograd.Function):
    """Compute a norm and its gradients in float32, but keep only the half input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, norm: _TrailingNorm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(input, weight, bias)
        return norm.in_float32(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        norm, grad, wanted = ctx.norm, grads[0].float(), ctx.needs_input_grad[:3]
        input, weight, bias = (to_dtype(tensor, torch.float32) for tensor in ctx.saved_tensors)
        assert input is not None
        with autocast_off(input):
            if norm.centred:
                _, *statistics = torch.native_layer_norm(
                    input.detach(), norm.shape, None, None, norm.eps
                )
                backward = torch.ops.aten.native_layer_norm_backward.default
                return *backward(grad, input, norm.shape, *statistics, weight, bias, wanted), None
            dims = tuple(range(-len(norm.shape), 0))
            scale = ((input * input).mean(dims, keepdim=True) + norm.eps) ** -0.5
            normed = input * scale
            inner = grad if weight is None else grad * weight
            grad_input = (inner - normed * (inner * normed).mean(dims, keepdim=True)) * scale
            grad_weight = (grad * normed).sum_to_size(norm.shape) if wanted[1] else None
        return grad_input, grad_weight, None, None


__getattr__ = old_names(__name__)
