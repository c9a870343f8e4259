"""InstanceNorm already runs in half precision, so its step only offers a recipe."""

from typing import Any

from torch import Tensor

from modelkit.amp._layers._batch_norm import batch_norm
from modelkit.amp._steps.forward import Call


def instance_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    # torch computes it as a BatchNorm of one sample, with a channel for each sample's channels.
    return batch_norm(layer, call, input)
