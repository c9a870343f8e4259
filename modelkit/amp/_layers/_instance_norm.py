"""InstanceNorm already runs in half precision, so its step only offers a recipe.

torch computes it as a BatchNorm of one sample, with a channel for each sample's channels.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from modelkit._torch.modules import instance_norm_rank
from modelkit.amp._layers._batch_norm import with_recipe
from modelkit.amp._steps.attached import Call
from modelkit.amp._steps.patches import knows_forward


@knows_forward
def instance_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    return with_recipe(call(input), input, layer.bias)


def group_for_each_channel(layer: Any, input: Tensor) -> int | None:
    """The number of groups, for a fused kernel. None with running statistics or without a batch."""
    if layer.track_running_stats or layer.running_mean is not None:
        return None
    channels = input.shape[1]
    is_batch = (input.dim(), channels) == (instance_norm_rank(layer), layer.num_features)
    return channels if is_batch else None


def functional_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    output = F.instance_norm(input, running_mean, running_var, weight, bias, *args, **kwargs)
    return with_recipe(output, input, bias)
