"""Shield the tensors that `cast` kept from a later `.half()` or `.to(dtype)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.policies import KEPT
from modelkit._modules.walk import own_buffers, own_parameters
from modelkit._torch.modules import convert, intercept_conversions, release_conversions
from modelkit.amp._cast.keep import Keep


def protect(keep: Keep) -> None:
    # `.half()` would round a float32 scale, and make float8 weights look as if they had none.
    scaled = {member.module for member in keep.scales if member.tensor.dtype == torch.float32}
    quantised = {id(m.tensor) for m in keep.scales if m.module in scaled}
    for _, module in keep.modules:
        kept = {
            key: tensor.dtype
            for key, tensor in (*own_parameters(module), *own_buffers(module))
            if tensor is not None
            and (
                id(tensor) in keep.kept
                or (id(tensor) in quantised and tensor.is_floating_point())
                # `.to(dtype)` would drop its imaginary part.
                or tensor.is_complex()
            )
        }
        if kept:
            vars(module)[KEPT] = kept
            intercept_conversions(module, apply_around_kept)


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
        is_widened = wide.dtype == torch.float64 and kept[id(tensor)] == torch.float32
        return tensor.to(wide.device, torch.float64 if is_widened else kept[id(tensor)])

    return convert(module, guarded, *args, **kwargs)
