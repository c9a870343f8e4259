"""LayerNorm and RMSNorm, which both normalise the trailing dimensions. Autocast must be off."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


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
