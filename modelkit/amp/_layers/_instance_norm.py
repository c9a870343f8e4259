"""InstanceNorm already runs in half precision, so its step only offers a recipe.

torch computes it as a BatchNorm of one sample, with a channel for each sample's channels.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from modelkit.amp._layers._batch_norm import with_recipe
from modelkit.amp._steps.forward import Call


def instance_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    return with_recipe(call(input), input, layer.bias)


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
