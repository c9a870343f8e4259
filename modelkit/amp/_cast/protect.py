"""Shield the tensors that `cast` kept from a later `.half()` or `.to(dtype)`.

A pickled model names `apply_around_kept`. To move it, enter its old name in `modelkit._moved`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.policies import KEPT
from modelkit._modules.quantised import quantised_layer
from modelkit._modules.walk import own_buffers, own_parameters
from modelkit._torch.modules import convert, intercept_conversions, release_conversions
from modelkit.amp._cast.keep import Keep


def protect(keep: Keep) -> None:
    for _, module in keep.modules:
        kept = {
            key: tensor.dtype
            for key, tensor in (*own_parameters(module), *own_buffers(module))
            if tensor is not None and (id(tensor) in keep.kept or _is_fragile(module, key, tensor))
        }
        if kept:
            vars(module)[KEPT] = kept
            intercept_conversions(module, apply_around_kept)


def _is_fragile(module: nn.Module, key: str, tensor: Tensor) -> bool:
    """`.to(dtype)` drops a complex table's imaginary part, and rounds a quantiser's scales."""
    is_scale = tensor.dtype == torch.float32 and key not in ("weight", "bias")
    return tensor.is_complex() or (is_scale and quantised_layer(module) is not None)


def unprotect(module: nn.Module) -> None:
    if vars(module).pop(KEPT, None) is not None:
        release_conversions(module)


def apply_around_kept(
    module: nn.Module, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    kept: dict[int, torch.dtype] = {}
    for key, tensor in (*own_parameters(module), *own_buffers(module)):
        if tensor is not None and key in vars(module)[KEPT]:
            for held in tensor, tensor.grad if tensor.is_leaf else None:
                kept[id(held)] = vars(module)[KEPT][key]

    def guarded(tensor: Tensor) -> Tensor:
        if id(tensor) not in kept:
            return change(tensor)
        # The change is a function that we cannot see into, so it is tried on empty tensors.
        wide, narrow = (
            change(torch.empty(0, dtype=dtype, device=tensor.device))
            for dtype in (torch.float32, torch.float16)
        )
        if wide.dtype != narrow.dtype:
            return change(tensor)
        # Only .double() may change the dtype, which loses nothing.
        is_widened = wide.dtype == torch.float64 and not tensor.is_complex()
        return tensor.to(wide.device, torch.float64 if is_widened else kept[id(tensor)])

    return convert(module, guarded, *args, **kwargs)
