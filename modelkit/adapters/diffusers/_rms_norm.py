"""The steps of diffusers' own `RMSNorm`, which is a chain of float32 ops."""

from typing import Any

import torch
from torch import Tensor

from modelkit.amp._internal import Call, autocast_dtype, knows_forward, rms_norm_in


@knows_forward
def rms_norm(layer: Any, call: Call, /, hidden_states: Tensor) -> Any:
    """Like the layer's own code, this returns the dtype of its weight, or else of its input."""
    if autocast_dtype(hidden_states) is None:
        return call(hidden_states)
    like = hidden_states if layer.weight is None else layer.weight
    return _normalise(layer, hidden_states, like.dtype)


@knows_forward
def half_rms_norm(layer: Any, call: Call, /, hidden_states: Tensor) -> Any:
    if (dtype := autocast_dtype(hidden_states)) is None:
        return call(hidden_states)
    return _normalise(layer, hidden_states, dtype)


def _normalise(layer: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    output = rms_norm_in(dtype, x, x.shape[-1:], layer.weight, layer.eps)
    return output if layer.bias is None else output + layer.bias.to(dtype)
