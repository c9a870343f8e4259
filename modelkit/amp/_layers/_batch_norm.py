"""BatchNorm already runs in half precision, so its step only offers a recipe.

The layer's own `forward` runs, once, and the recipe never touches the running statistics.
"""

from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import saved_by
from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._layers._kernels import affine_recipe, cast, kernel_node
from modelkit.amp._recompute import Recipe
from modelkit.amp._steps.forward import Call

# Each saves its input, and in training the mean and the reciprocal of the deviation.
_NODES = (
    "NativeBatchNormBackward0",
    "NativeBatchNormLegitBackward0",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
)


def batch_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    output = call(input)
    if autocast_dtype(input) is not None:
        offer_recipe(output, input, lambda: batch_norm_recipe(output, layer))
    return output


def batch_norm_recipe(output: Tensor, layer: Any) -> Recipe | None:
    """From the statistics that the kernel used. It may have seen several samples as channels."""
    node = kernel_node(output, _NODES)
    if node is None:
        return None
    input = saved_by(node, "input")
    if saved_by(node, "training"):
        mean, scale = saved_by(node, "result1"), cast(saved_by(node, "result2"), torch.float32)
    else:
        mean = saved_by(node, "running_mean").float()
        scale = (saved_by(node, "running_var").float() + layer.eps).rsqrt()
    if (weight := saved_by(node, "weight")) is not None:
        scale = scale * weight
    if (bias := layer.bias) is None:
        shift = -mean * scale
    else:
        shift = torch.addcmul(bias, mean.view(-1, len(bias)), scale.view(-1, len(bias)), value=-1)
    return affine_recipe(input, scale, shift, (input.shape[1], *[1] * (input.dim() - 2)), output)
