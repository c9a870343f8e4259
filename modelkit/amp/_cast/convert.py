"""Change the dtype of a model's tensors in place, one at a time, once nothing can go wrong."""

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.fsdp import is_sharded
from modelkit._modules.policies import hook_states
from modelkit._modules.walk import own_parameters, walk
from modelkit._torch.modules import announce_conversion
from modelkit.amp._cast.keep import Keep, are_tied
from modelkit.amp._cast.values import overflows


def check_model(model: nn.Module) -> None:
    """Refuse a model whose weights something else has copied, or has laid out by their dtype."""
    for _, module in walk(model):
        is_distributed = (
            is_sharded(module)
            or is_a(module, "torch", "DistributedDataParallel")
            or is_a(module, "deepspeed", "DeepSpeedEngine")
            or any(is_a(tensor, "torch", "DTensor") for _, tensor in own_parameters(module))
        )
        is_offloaded = any(hook.get("offload") or "group" in hook for hook in hook_states(module))
        if is_distributed or is_offloaded:
            done = "distributed" if is_distributed else "offloaded"
            raise ValueError(
                f"{type(model).__name__} is already {done}, and what did that relies on its "
                f"dtypes. Cast the model before it is {done}."
            )


def check_range(keep: Keep, dtype: torch.dtype) -> None:
    tensors = {id(m.tensor): m for m in reversed(keep.members) if id(m.tensor) not in keep.kept}
    names = [m.name for m in reversed(tensors.values()) if overflows(m.tensor, dtype)]
    if names:
        raise ValueError(
            f"{', '.join(names)} would overflow in {dtype}, so nothing was cast. Add "
            f"float32={tuple(names)!r} to the call."
        )


def convert(keep: Keep, dtype: torch.dtype) -> None:
    # A float32 model may compute its tables in float64 on purpose.
    weights = [m.tensor for m in keep.members if isinstance(m.tensor, nn.Parameter)]
    is_double = any(weight.dtype == torch.float64 for weight in weights)

    def new_dtype(tensor: Tensor) -> torch.dtype:
        if id(tensor) not in keep.kept:
            return dtype
        return torch.float64 if tensor.dtype == torch.float64 and not is_double else torch.float32

    # A weight that was made in inference mode could never be trained again.
    with torch.inference_mode(False), torch.no_grad():
        for views in keep.by_storage():
            dtypes = [new_dtype(view) for view in views]
            if are_tied(views):
                shared = views[0].new_empty(0).set_(views[0].untyped_storage()).to(dtypes[0])
                for view in views:
                    _set(view, shared.as_strided(view.shape, view.stride(), view.storage_offset()))
            else:
                for view, new in zip(views, dtypes, strict=True):
                    _set(view, view.data.to(new))
        for _, module in keep.modules:
            announce_conversion(module)


def _set(tensor: Tensor, data: Tensor) -> None:
    grad = tensor.grad if tensor.is_leaf else None
    tensor.data = data
    if grad is not None:
        grad.data = grad.data.to(data.dtype)
