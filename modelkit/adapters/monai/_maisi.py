"""The step of MAISI's GroupNorm, which normalises one group at a time in float32."""

from typing import Any

from torch import Tensor

from modelkit.amp._internal import Call, autocast_dtype, functional_group_norm, knows_forward


@knows_forward
def maisi_group_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    if autocast_dtype(input) is None or input.dim() != 5 or layer.print_info:
        return call(input)
    return functional_group_norm(input, layer.num_groups, layer.weight, layer.bias, layer.eps)


def maisi_groups(layer: Any, input: Tensor) -> int | None:
    """The number of groups, where the fused kernel may stand in for the layer."""
    return layer.num_groups if input.dim() == 5 and not layer.print_info else None
