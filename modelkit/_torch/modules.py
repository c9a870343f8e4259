"""The private dicts and methods of `nn.Module`. The dicts are the module's own, not copies."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from modelkit._stored import Partial

EXTRA_STATE = "_extra_state"
"""The last part of the key under which a module's `get_extra_state()` is saved."""
SAVERS = ("state_dict", "_save_to_state_dict")
LOADERS = ("load_state_dict", "_load_from_state_dict")
"""The methods that a class overrides to change what it saves and loads."""
REPLICATE = "_replicate_for_data_parallel"
"""The method by which DataParallel copies one module."""


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children()`, it has the children that are None or are registered twice."""
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_unsaved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._non_persistent_buffers_set


def hooks(module: nn.Module, kind: str) -> dict[int, Any]:
    """The hooks of one kind, by their handles' ids.

    The kinds are forward, forward_pre, backward, backward_pre, state_dict, state_dict_pre,
    load_state_dict_pre and load_state_dict_post.
    """
    found: dict[int, Any] = getattr(module, f"_{kind}_hooks")
    return found


def registered_function(hook: Any) -> Any:
    """Return the function that was registered as a load hook, without torch's wrapper around it.

    After a deep copy, the wrapper's `__module__` is torch's, so the hook would look like torch's
    own.
    """
    return hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook


def clean_load_result() -> Any:
    """What `load_state_dict` returns, and gives its post-hooks, if all keys match."""
    return nn.modules.module._IncompatibleKeys([], [])


def stored_metadata(state: Mapping[Any, Any]) -> dict[str, Any] | None:
    """The versions of the modules, which torch keeps in an attribute of a state dict."""
    # A mapping that offers its items as attributes would answer getattr in its own way.
    metadata = vars(state).get("_metadata") if type(state).__dictoffset__ else None
    return metadata if isinstance(metadata, dict) else None


def set_metadata(state: Mapping[Any, Any], metadata: dict[str, Any]) -> None:
    vars(state)["_metadata"] = metadata


def is_replica(module: object) -> bool:
    return bool(getattr(module, "_is_replica", False))


def replicated_parameters(module: nn.Module) -> dict[str, Tensor] | None:
    """A DataParallel replica's weights. They are no leaves, so torch files them apart."""
    # Read from the instance: a compiled wrapper would answer getattr with its child's.
    # torch.compile traces __dict__ in more versions than it does vars().
    return module.__dict__.get("_former_parameters")


def replica_with(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """What DataParallel makes of one module, without a GPU."""
    replica: nn.Module = getattr(nn.Module, REPLICATE)(module)
    vars(replica)["_former_parameters"] = weights
    return replica


def intercept_conversions(module: nn.Module, function: Callable[..., Any]) -> None:
    """Have `.to()`, `.half()` and their kin call `function(module, change, ...)` for this module.

    `change` takes a tensor and returns its new value. `convert` does what torch would have done.
    """
    vars(module)["_apply"] = Partial(function, module)


def release_conversions(module: nn.Module) -> None:
    del vars(module)["_apply"]


def convert(
    module: nn.Module, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    return type(module)._apply(module, change, *args, **kwargs)  # type: ignore[no-untyped-call]


def announce_conversion(module: nn.Module) -> None:
    """Run the code, if any, with which the module's class reacts to `.half()`. No tensor changes.

    A class may drop its cached tensors there, and an RNN packs its weights again.
    """
    if type(module)._apply is not nn.Module._apply:
        convert(module, lambda tensor: tensor)


def instance_norm_rank(layer: Any) -> int | None:
    """How many dimensions a batch has for this InstanceNorm. None if it has maths of its own."""
    if type(layer)._apply_instance_norm is not nn.InstanceNorm1d._apply_instance_norm:
        return None
    return int(layer._get_no_batch_dim()) + 1
