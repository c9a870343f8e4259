"""LayerNorm and RMSNorm, which both normalise the trailing dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._forward import Call
from modelkit.amp._layers import _kernels
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._layers._kernels import can_stay, cast
from modelkit.amp._recompute import Recipe, Watched

# Without it, RMSNorm is a chain of float32 ops that each keep a tensor.
_HAS_FUSED_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


def layer_norm(layer: nn.LayerNorm, call: Call, /, input: Tensor) -> Tensor:
    shape = layer.normalized_shape
    return functional_layer_norm(input, shape, layer.weight, layer.bias, layer.eps)


def rms_norm(layer: nn.RMSNorm, call: Call, /, x: Tensor) -> Tensor:
    return functional_rms_norm(x, layer.normalized_shape, layer.weight, layer.eps)


def functional_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    # The CPU's half kernel sums the weights' gradients in half, up to 10% off in bfloat16.
    norm = TrailingNorm(tuple(normalized_shape), eps, dtype, centred=True)
    return _run_trailing(norm, input, weight, bias, has_kernel=not _kernels.is_cpu(input))


def functional_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    # Some versions of torch would default to the half dtype's epsilon, 8,192 times as large.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    norm = TrailingNorm(tuple(normalized_shape), eps, dtype, centred=False)
    return _run_trailing(norm, input, weight, None, input.is_cuda and _HAS_FUSED_RMS_NORM)


class TrailingNorm:
    """LayerNorm if `centred`, else RMSNorm, with a result in `dtype`."""

    def __init__(self, shape: tuple[int, ...], eps: float, dtype: torch.dtype, *, centred: bool):
        self.shape, self.eps, self.dtype, self.centred = shape, eps, dtype, centred

    def in_half(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._run(input, cast(weight, self.dtype), cast(bias, self.dtype))

    def in_float32(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._run(input.float(), cast(weight, torch.float32), cast(bias, torch.float32))

    def _run(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.centred:
            return F.layer_norm(input, self.shape, weight, bias, self.eps).to(self.dtype)
        return F.rms_norm(input, list(self.shape), weight, self.eps).to(self.dtype)


class KeepHalfInput(torch.autograd.Function):
    """Compute a norm and its gradients in float32, but keep only the half input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(norm: TrailingNorm, *tensors: Any) -> Tensor:
        return norm.in_float32(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.norm, input, weight, _ = inputs
        ctx.save_for_backward(input, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        norm, (input, weight), grad = ctx.norm, ctx.saved_tensors, grads[0].float()
        dims = tuple(range(-len(norm.shape), 0))
        normed = input.float()
        if norm.centred:
            normed = normed - normed.mean(dims, keepdim=True)
        scale = ((normed * normed).mean(dims, keepdim=True) + norm.eps) ** -0.5
        normed = normed * scale
        inner = grad if weight is None else grad * weight
        grad_input = inner - normed * (inner * normed).mean(dims, keepdim=True)
        if norm.centred:
            grad_input = grad_input - inner.mean(dims, keepdim=True)
        *_, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            None,
            grad_input * scale,
            (grad * normed).sum_to_size(norm.shape) if wants_weight else None,
            grad.sum_to_size(norm.shape) if wants_bias else None,
        )


def _run_trailing(
    norm: TrailingNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None, has_kernel: bool
) -> Tensor:
    stays = can_stay(input, norm.dtype)
    compute = norm.in_half if stays and has_kernel else norm.in_float32
    output: Tensor
    with torch.autocast(input.device.type, enabled=False):
        if stays and not has_kernel and not input.is_nested:
            output = KeepHalfInput.apply(norm, input, weight, bias)
        else:
            output = compute(input, weight, bias)
    # An input of the other half dtype is kept as a float32 copy, which the recipe would add to.
    if stays or input.dtype == torch.float32:
        offer_recipe(output, input, lambda: rerun_recipe(compute, input, weight, bias))
    return output


def rerun_recipe(
    compute: Callable[..., Tensor], input: Tensor, *weights: Tensor | None
) -> Recipe | None:
    """For norms over the last dimensions, whose kernel finds the statistics in the same pass."""
    watched = Watched(input)
    copies = [None if weight is None else weight.clone() for weight in weights]
    return lambda: compute(watched(), *copies)
