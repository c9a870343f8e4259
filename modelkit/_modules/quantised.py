"""Quantised layers: the dtype that they hold, and the one that they stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.walk import own_parameters
from modelkit._torch.graphs import called_not_traced


class Quantised(NamedTuple):
    held: torch.dtype
    logical: torch.dtype | None
    is_fixed: bool = False
    """Whether inputs must have the logical dtype. Most such layers take any and return the same."""


def can_compute(dtype: torch.dtype) -> bool:
    # float8 counts as floating point, but only stores weights.
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def is_packed(module: nn.Module) -> bool:
    """Whether torch.ao hides the layer's weights in an object for its float32 CPU kernels."""
    static = ("LinearPackedParams", "EmbeddingPackedParams", "_ConvNd")
    return is_a(module, "torch.ao.nn.quantized.modules", *static) or is_a(
        module, "torch.ao.nn.quantized.dynamic", "RNNBase", "RNNCellBase"
    )


def quantised_layer(module: nn.Module) -> Quantised | None:
    """Describe `module` if its own weight is quantised. Its other parameters then say little."""
    state = module.__dict__
    if is_packed(module):
        held = state.get("dtype") or state.get("weight_dtype") or torch.qint8
        return Quantised(held, torch.float32, is_fixed=True)
    parameters = {key: tensor for key, tensor in own_parameters(module) if tensor is not None}
    weight: Any = parameters.get("weight")
    if weight is None:
        return None
    is_bitsandbytes = is_a(module, "bitsandbytes")
    if is_bitsandbytes:
        # 4-bit values can be packed into a floating dtype. The layer keeps their description too,
        # for when FSDP or DataParallel has replaced the weight with a plain tensor.
        packing = state.get("quant_state") or getattr(weight, "quant_state", None)
        if packing is not None:
            return Quantised(weight.dtype, state.get("compute_dtype") or packing.dtype)
    if can_compute(weight.dtype):
        return None
    if "bias" in parameters and can_compute(parameters["bias"].dtype):
        return Quantised(weight.dtype, parameters["bias"].dtype)
    # Of bitsandbytes' 8-bit layers only the embedding records a dtype. The others work in float16.
    logical = state.get("dtype", torch.float16) if is_bitsandbytes else None
    return Quantised(weight.dtype, logical)


def held_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a tensor's values. One that wraps them, as torchao's do, reports another."""
    return _inner_dtype(tensor) if hasattr(type(tensor), "__tensor_flatten__") else tensor.dtype


@called_not_traced
def _inner_dtype(wrapper: Any) -> torch.dtype:
    names, _ = wrapper.__tensor_flatten__()
    return held_dtype(getattr(wrapper, names[0]))
