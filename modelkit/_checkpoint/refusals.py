"""Models whose real weights are not the tensors on their modules."""

from typing import Any

from torch import nn

from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.classes import is_a
from modelkit._modules.fsdp import has_partial_state_dict, is_flattened, is_fsdp1
from modelkit._modules.policies import hook_states
from modelkit._modules.walk import own_attributes, own_parameters, walk
from modelkit._torch.modules import replicated_parameters

_DISTRIBUTED = (
    "Use torch.distributed.checkpoint.state_dict.set_model_state_dict, with "
    "StateDictOptions(full_state_dict=True) for a whole checkpoint."
)


def check_weights_are_here(root: nn.Module, *, loading: bool) -> None:
    """Refuse a model from which torch would save, or into which it would load, the wrong thing."""
    gathered: set[nn.Module] = set()
    for path, module in walk(root, unwrap=True):
        if is_fsdp1(module) and module not in gathered:
            gathered.update(inner for _, inner in walk(module))
        reason = _hides_weights(module, is_gathered=module in gathered)
        if loading:
            reason = reason or _drops_loaded_weights(module)
        if reason is not None:
            action = "load into" if loading else "take the state dict of"
            subject = f"its submodule {path!r}" if path else "it"
            raise CheckpointError(f"Cannot {action} {type(root).__name__}: {subject} {reason}")


def _hides_weights(module: nn.Module, *, is_gathered: bool) -> str | None:
    if replicated_parameters(module):
        return "is a DataParallel replica, whose weights are copies. Pass the original model."
    if is_a(module, "peft", "BaseTunerLayer") and module.merged:
        return (
            "has an adapter merged into its base weights. No state dict records that, so the "
            "adapter would be applied twice or not at all. Call the model's unmerge_adapter() "
            "first, or merge_and_unload() for a plain model. In diffusers, call unfuse_lora()."
        )
    for hook in hook_states(module):
        if hook.get("offload"):
            return (
                "is offloaded by accelerate. Load before offloading, or with "
                "accelerate.load_checkpoint_and_dispatch. Save with Accelerator.save_model."
            )
        if _group(hook).get("offload_to_disk_path") is not None:
            return "is offloaded to disk by diffusers. Load and save before offloading."
    if is_a(module, "deepspeed", "TensorParallel_Layer") and vars(module)["tp_world_size"] > 1:
        return (
            "holds one rank's slice under DeepSpeed's tensor parallelism. Load and save before "
            "DeepSpeed splits the model."
        )
    for _, tensor in [*own_parameters(module), *own_attributes(module)]:
        marks = getattr(tensor, "__dict__", {})
        if "ds_shape" in marks and tensor is not None and tensor.shape != marks["ds_shape"]:
            return (
                "is sharded by DeepSpeed ZeRO-3. Use the engine's save_checkpoint, "
                "save_16bit_model and load_checkpoint."
            )
        if not is_gathered and is_flattened(tensor):
            return "is part of an FSDP1 model, and holds shards. Pass the outermost FSDP wrapper."
    return None


def _drops_loaded_weights(module: nn.Module) -> str | None:
    if has_partial_state_dict(module):
        return f"is set to a state dict that is not whole on every rank. {_DISTRIBUTED}"
    if _has_master_weights(module):
        return (
            "has a DeepSpeed optimiser, whose own copy of the weights would undo the load at the "
            "next step. Load before deepspeed.initialize, or use the engine's load_checkpoint."
        )
    if any(_group(hook).get("stream") is not None for hook in hook_states(module)):
        return "is offloaded by diffusers, which keeps a copy of its own. Load before offloading."
    return None


def _has_master_weights(module: nn.Module) -> bool:
    if is_a(module, "deepspeed", "DeepSpeedEngine"):
        return hasattr(vars(module).get("optimizer"), "refresh_fp32_params")
    # ZeRO's optimisers set these attributes on each parameter, so master weights can be detected
    # even if the user passed the model without its engine.
    links = "_hp_mapping", "_zero_optimizer", "_z3_optimizer"
    marks = (getattr(tensor, "__dict__", {}) for _, tensor in own_parameters(module))
    return any(mark.get(link) is not None for mark in marks for link in links)


def _group(hook: dict[str, Any]) -> dict[str, Any]:
    group = hook.get("group")
    return vars(group) if is_a(group, "diffusers", "ModuleGroup") else {}
