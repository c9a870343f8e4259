"""Tell a layer from a loose parameter, a norm or an adapter, by types and shapes alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.walk import is_lazy, own_parameters, walk
from modelkit._torch.modules import child_slots, parameter_slots

# The names of torch's classes. _NormBase is the base of BatchNorm and InstanceNorm.
_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "_NormBase")
_PRODUCTS = ("Linear", "_ConvNd", "Embedding", "MultiheadAttention")
_ADAPTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_layer(module: nn.Module) -> bool:
    """Whether the module's own parameters are a layer's weights.

    The others are called loose parameters, such as a positional embedding or a logit scale.
    A module with children counts as a layer only if it is one of torch's, as `MultiheadAttention`
    is, or a subclass of `Linear` that holds an adapter.
    """
    if child_slots(module):
        return is_a(module, "torch.nn", *_PRODUCTS, *_NORMS)
    return not isinstance(module, (nn.ParameterList, nn.ParameterDict))


def is_norm(layer: nn.Module) -> bool:
    """Whether it is one of torch's norms or, like a hand-written one, holds only vectors."""
    if isinstance(layer, _ADAPTABLE) or is_a(layer, "torch.nn", *_PRODUCTS):
        return False
    if is_a(layer, "torch.nn", *_NORMS):
        return True
    tensors = [tensor for _, tensor in own_parameters(layer) if tensor is not None]
    return all(not is_lazy(t) and _is_vector(t) for t in tensors)


def _is_vector(tensor: Tensor) -> bool:
    return len([size for size in tensor.shape if size != 1]) <= 1


def is_adapter(layer: nn.Module, holders: Iterable[nn.Module]) -> bool:
    """Whether `layer` holds a factor of a low-rank update, as in LoRA, to a half-precision layer.

    The half layer is a child of one of the `holders`, and both factors lie below that holder.
    """
    for holder in holders:
        # The layers of a Sequential follow one another, so none is an update to another.
        children = () if isinstance(holder, nn.Sequential) else child_slots(holder).values()
        for child in children:
            if isinstance(child, _ADAPTABLE) and _is_half(child):
                for _, tensor in own_parameters(layer):
                    if tensor is not None and _has_other_factor(tensor, _sizes(child), holder):
                        return True
    return False


def _is_half(layer: nn.Module) -> bool:
    """Whether its weight is half or quantised. bitsandbytes may pack one into any dtype."""
    weight = parameter_slots(layer).get("weight")
    return weight is not None and (weight.dtype.itemsize < 4 or "quant_state" in layer.__dict__)


def _sizes(layer: Any) -> list[int]:
    if isinstance(layer, nn.Linear):
        return [layer.out_features, layer.in_features]
    return [layer.out_channels, layer.in_channels]


def _has_other_factor(tensor: Tensor, sizes: list[int], holder: nn.Module) -> bool:
    shape = _matrix_shape(tensor)
    if shape is None or shape[0] >= min(sizes) or shape[1] not in sizes:
        return False
    wanted = [shape[0], sum(sizes) - shape[1]]
    return any(
        other is not None and other is not tensor and _matrix_shape(other) == wanted
        for _, module in walk(holder)
        for _, other in own_parameters(module)
    )


def _matrix_shape(tensor: Tensor) -> list[int] | None:
    """The first two sizes of a float32 weight, with the smaller one first."""
    if tensor.dtype != torch.float32 or is_lazy(tensor) or tensor.dim() < 2:
        return None
    return sorted(tensor.shape[:2])
