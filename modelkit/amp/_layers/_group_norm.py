"""GroupNorm that takes, keeps and returns the autocast dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit._torch.autograd import saved_by
from modelkit.amp._autocast import autocast_dtype, autocast_off
from modelkit.amp._layers import _kernels
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._layers._kernels import bias_for, can_stay, kernel_node, rerun_recipe, to_dtype
from modelkit.amp._recompute import Recipe
from modelkit.amp._steps.attached import Call
from modelkit.amp._steps.patches import knows_forward


@knows_forward
def group_norm(layer: nn.GroupNorm, call: Call, /, input: Tensor) -> Tensor:
    return functional_group_norm(input, layer.num_groups, layer.weight, layer.bias, layer.eps)


def own_groups(layer: nn.GroupNorm, input: Tensor) -> int | None:
    """The number of groups, for a fused kernel."""
    return layer.num_groups


def functional_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.group_norm(input, num_groups, weight, bias, eps)
    # CUDA's kernel wants half weights and rounds epsilon to half. The CPU's needs neither, and
    # sums the weights' gradients in their own dtype.
    is_cpu = _kernels.is_cpu(input)
    stays = can_stay(input, dtype) and (is_cpu or _can_represent_eps(dtype, eps))
    inner = dtype if stays else torch.float32
    held = torch.float32 if is_cpu else inner
    weight, bias = to_dtype(weight, held), to_dtype(bias, held)
    with autocast_off(input):
        output = to_dtype(
            F.group_norm(to_dtype(input, inner), num_groups, weight, bias, eps), dtype
        )
    offer_recipe(output, input, lambda: _recipe(output, num_groups, bias, eps))
    return output


def _can_represent_eps(dtype: torch.dtype, eps: float) -> bool:
    """Whether rounding `eps` changes it by 3% at most, and so a result by 1.5% at the very most."""
    return dtype != torch.float16 or eps == 0 or eps >= 1e-6


def _recipe(output: Tensor, groups: int, bias: Tensor | None, eps: float) -> Recipe | None:
    """Run the kernel again on the input that it saved, which may be a copy of the layer's."""
    node = kernel_node(output, ("NativeGroupNormBackward0",))
    if node is None:
        return None
    dtype = output.dtype

    def compute(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return to_dtype(F.group_norm(input, groups, weight, bias, eps), dtype)

    weight = saved_by(node, "weight")
    return rerun_recipe(compute, saved_by(node, "input"), weight, bias_for(weight, bias))
