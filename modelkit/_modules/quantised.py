"""Quantised layers: the dtype that they hold, and the one that they stand for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.walk import is_lazy, own_buffers, own_parameters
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
    dynamic = ("RNNBase", "RNNCellBase")
    return is_a(module, "torch.ao", *static, *dynamic) and (
        is_a(module, "torch.ao.nn.quantized.modules", *static)
        or is_a(module, "torch.ao.nn.quantized.dynamic", *dynamic)
    )


def quantised_layer(module: nn.Module) -> Quantised | None:
    """Describe `module` if it holds a quantised tensor. All others but its bias are then scales."""
    state = module.__dict__
    if is_packed(module):
        held = state.get("dtype") or state.get("weight_dtype") or torch.qint8
        return Quantised(held, torch.float32, is_fixed=True)
    slots = (*own_parameters(module), *own_buffers(module))
    if not slots:
        return None
    tensors: dict[str, Any] = {key: tensor for key, tensor in slots if tensor is not None}
    is_bitsandbytes = "weight" in tensors and is_a(module, "bitsandbytes")
    if is_bitsandbytes:
        # 4-bit values can be packed into a floating dtype. The layer keeps their description too,
        # for when FSDP or DataParallel has replaced the weight with a plain tensor.
        packing = state.get("quant_state") or getattr(tensors["weight"], "quant_state", None)
        if packing is not None:
            return Quantised(tensors["weight"].dtype, state.get("compute_dtype") or packing.dtype)
    codes = [tensor for tensor in tensors.values() if _is_quantised(tensor, tensors.values())]
    if not codes:
        return None
    if "bias" in tensors and can_compute(tensors["bias"].dtype):
        return Quantised(codes[0].dtype, tensors["bias"].dtype)
    # Of bitsandbytes' 8-bit layers only the embedding records a dtype. The others work in float16.
    logical = state.get("dtype", torch.float16) if is_bitsandbytes else None
    return Quantised(codes[0].dtype, logical)


def _is_quantised(tensor: Tensor, beside: Iterable[Tensor]) -> bool:
    """Whether one of a module's tensors holds weights in few bits, and not indices or a mask."""
    dtype = tensor.dtype
    if can_compute(dtype) or dtype in (torch.bool, torch.int64):
        return False
    if dtype.is_floating_point or (dtype.itemsize == 1 and isinstance(tensor, nn.Parameter)):
        return True
    # A vector of integers holds counts or indices, and a mask has the shape of what it masks.
    floats = [other for other in beside if can_compute(other.dtype)]
    shapes = [other.shape for other in floats if not is_lazy(other)]
    return tensor.dim() > 1 and bool(shapes) and tensor.shape not in shapes


def held_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a tensor's values. One that wraps them, as torchao's do, reports another."""
    return _inner_dtype(tensor) if hasattr(type(tensor), "__tensor_flatten__") else tensor.dtype


@called_not_traced
def _inner_dtype(wrapper: Any) -> torch.dtype:
    names, _ = wrapper.__tensor_flatten__()
    return held_dtype(getattr(wrapper, names[0]))
