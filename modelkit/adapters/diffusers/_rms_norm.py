"""The step of diffusers' own `RMSNorm`, which is a chain of float32 ops."""

from typing import Any

from torch import Tensor

from modelkit.amp._internal import Call, autocast_dtype, functional_rms_norm


def rms_norm(layer: Any, call: Call, /, hidden_states: Tensor) -> Any:
    if autocast_dtype(hidden_states) is None:
        return call(hidden_states)
    output = functional_rms_norm(hidden_states, hidden_states.shape[-1:], layer.weight, layer.eps)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)
