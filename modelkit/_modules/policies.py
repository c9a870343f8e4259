"""Where other frameworks record that a module runs in another dtype or place than it is held in.

State is read from `__dict__`, because wrappers forward attributes to the model inside them.
"""

from typing import Any

import torch
from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.fsdp import sharded_dtype
from modelkit._modules.graphs import asserted_dtype

KEPT = "_modelkit_kept"
"""The module's attribute in which `amp.cast` lists the tensors that it kept: name -> dtype."""


def hook_states(module: nn.Module) -> list[dict[str, Any]]:
    """The state of each accelerate and diffusers hook on `module`. A later one has the last say."""
    registry = module.__dict__.get("_diffusers_hook")
    hooks = [] if registry is None else list(registry.hooks.values())
    return [hook.__dict__ for hook in hooks + _unchain(module.__dict__.get("_hf_hook"))]


def _unchain(hook: Any) -> list[Any]:
    if is_a(hook, "accelerate", "SequentialHook"):
        return [inner for link in hook.hooks for inner in _unchain(link)]
    return [] if hook is None else [hook]


def cast_policy(module: nn.Module) -> torch.dtype | None:
    """The dtype that `module` is made to run in, if something casts it."""
    dtype = sharded_dtype(module)
    if is_a(module, "torch", "DistributedDataParallel"):
        policy = module.__dict__["mixed_precision"]
        dtype = None if policy is None else policy.param_dtype
    for hook in hook_states(module):
        dtype = hook.get("compute_dtype") or dtype
    return dtype or asserted_dtype(module)


def offload_device(module: nn.Module) -> torch.device | None:
    """The device that a hook moves `module`'s weights and inputs to."""
    device = None
    for hook in hook_states(module):
        if hook.get("execution_device") is not None:
            device = hook["execution_device"]
        elif is_a(hook.get("group"), "diffusers", "ModuleGroup"):
            device = hook["group"].onload_device
    if isinstance(device, int):
        accelerator = torch.accelerator.current_accelerator()
        return torch.device("cuda" if accelerator is None else accelerator.type, device)
    return None if device is None else torch.device(device)
