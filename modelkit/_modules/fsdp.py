"""Read FSDP's private state. For a module without FSDP, the result is None, False or empty.

FSDP1's state is read from `__dict__`, because wrappers forward attributes to the model inside them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a


def is_fsdp1(module: nn.Module) -> bool:
    return is_a(module, "torch", "FullyShardedDataParallel")


def _fsdp2_state(module: Any) -> Any:
    return module._get_fsdp_state() if is_a(module, "torch", "FSDPModule") else None


def is_sharded(module: nn.Module) -> bool:
    """Whether `module` is a unit of FSDP, whose own policy holds for it and not its parent's."""
    return is_fsdp1(module) or _fsdp2_state(module) is not None


def fsdp2_groups(module: nn.Module) -> list[Any]:
    """FSDP2's records of the parameters that `module` shards."""
    state = _fsdp2_state(module)
    if state is None:
        return []
    # Older versions of torch have one group at most.
    groups = getattr(state, "_fsdp_param_groups", None)
    return [g for g in (groups if groups is not None else [state._fsdp_param_group]) if g]


def shard_of(tensor: Tensor, groups: list[Any]) -> Tensor:
    """What FSDP2 stores for `tensor`. After a forward pass, a module may show a gathered copy."""
    for group in groups:
        for record in group.fsdp_params if group.is_unsharded else ():
            if record.__dict__.get("_unsharded_param") is tensor:
                shard: Tensor = record.sharded_param
                return shard
    return tensor


def sharded_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype that FSDP's mixed precision casts `module`'s weights to."""
    dtype: torch.dtype | None = None
    if is_fsdp1(module):
        if module.training or not module.__dict__["_use_full_prec_in_eval"]:
            dtype = module.__dict__["mixed_precision"].param_dtype
    elif (state := _fsdp2_state(module)) is not None:
        dtype = state._mp_policy.param_dtype
    return dtype


def sharded_device(module: nn.Module) -> torch.device | None:
    """The device that FSDP gathers `module`'s weights on."""
    device: torch.device | None = None
    if is_fsdp1(module):
        device = module.__dict__["compute_device"]
    elif (state := _fsdp2_state(module)) is not None:
        device = state._device
    return device


def is_flattened(tensor: Tensor | None) -> bool:
    """Whether `tensor` is FSDP1's flat parameter, or a part of one."""
    marks = getattr(tensor, "__dict__", {})
    is_marked = "_fsdp_flattened" in marks or "_is_flat_param" in marks
    return is_marked or hasattr(getattr(tensor, "_base", None), "_is_flat_param")


def has_partial_state_dict(module: nn.Module) -> bool:
    """Whether `module` is an FSDP1 unit whose state dict is not whole on every rank."""
    state = module.__dict__
    return is_fsdp1(module) and (
        state["_state_dict_type"].name != "FULL_STATE_DICT"
        or state["_state_dict_config"].rank0_only
    )
