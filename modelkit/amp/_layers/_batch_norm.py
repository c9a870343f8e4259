"""BatchNorm already runs in half precision, so its step only offers a recipe.

The layer's own `forward` runs, once, and the recipe never touches the running statistics.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelkit._torch.autograd import saved_by
from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._layers._kernels import bias_for, kernel_node, rerun_recipe, to_dtype
from modelkit.amp._recompute import Recipe
from modelkit.amp._steps.attached import Call
from modelkit.amp._steps.patches import knows_forward

# A node -> the kernel that made it, and its name for epsilon. All take the same arguments.
_KERNELS: dict[str, tuple[Call, str]] = {
    "NativeBatchNormBackward0": (torch.native_batch_norm, "eps"),
    "NativeBatchNormLegitBackward0": (torch.native_batch_norm, "eps"),
    "CudnnBatchNormBackward0": (torch.cudnn_batch_norm, "epsilon"),
    "MiopenBatchNormBackward0": (torch.miopen_batch_norm, "epsilon"),
}


@knows_forward
def batch_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    return with_recipe(call(input), input, layer.bias)


def functional_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    output = F.batch_norm(input, running_mean, running_var, weight, bias, *args, **kwargs)
    return with_recipe(output, input, bias)


def with_recipe(output: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    if autocast_dtype(input) is not None:
        offer_recipe(output, input, lambda: _recipe(output, bias))
    return output


def _recipe(output: Tensor, bias: Tensor | None) -> Recipe | None:
    """Run the kernel again on what it saved, which is all of its arguments but the bias."""
    node = kernel_node(output, _KERNELS)
    if node is None:
        return None
    kernel, epsilon = _KERNELS[node.name()]
    input, weight = saved_by(node, "input"), saved_by(node, "weight")
    statistics = saved_by(node, "running_mean"), saved_by(node, "running_var")
    training, eps = saved_by(node, "training"), saved_by(node, epsilon)
    shape, dtype = output.shape, output.dtype

    def compute(input: Tensor, weight: Any, bias: Any, *statistics: Tensor | None) -> Tensor:
        # For InstanceNorm, the kernel has a channel for each sample's channels.
        if bias is not None and (samples := input.shape[1] // bias.numel()) > 1:
            bias = bias.expand(samples, -1).contiguous().view(-1)
        whole: Tensor = to_dtype(
            kernel(input, weight, bias, *statistics, training, 0.0, eps)[0], dtype
        )
        return whole if whole.shape == shape else whole.reshape(shape)

    return rerun_recipe(compute, input, weight, bias_for(weight, bias), *statistics)
