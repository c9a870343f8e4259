"""A model's state dict, under the bare model's keys."""

from collections import OrderedDict
from typing import Any, NamedTuple

from torch import nn

from modelkit._checkpoint.bare import Key, peel, translate
from modelkit._checkpoint.refusals import check_weights_are_here
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module, layers, wrapped_name
from modelkit._torch.modules import hooks, set_metadata, stored_metadata


class State(NamedTuple):
    root: nn.Module
    """The module whose `state_dict` this is."""
    values: dict[str, Any]
    """By bare key."""
    loadable: dict[str, str]
    """Bare key -> the key by which `root` loads it."""
    peeled: list[nn.Module]
    """The wrappers around `root`, from the outside in. We have to run their hooks ourselves."""
    modules: list[tuple[str, nn.Module]]
    """Every module under each of its bare paths. A wrapper comes before its model."""


def state_dict(module: nn.Module) -> dict[str, Any]:
    """Return the state dict that `module` would have with no wrapper, at any depth.

    As in torch, the tensors share memory with the model, and FSDP2's are `DTensor`s. Under FSDP1,
    call it on every rank.

    Args:
        module: The model. It may be wrapped at any depth.

    Returns:
        An ordered dict that plain torch can save and load, with modules' versions and extra state.

    Raises:
        CheckpointError: The model's real weights are elsewhere, as under offloading or ZeRO-3, or
            PEFT has merged an adapter into them.
        TypeError: `module` is no `nn.Module`.

    Examples:
        >>> list(state_dict(nn.DataParallel(nn.Sequential(nn.DataParallel(nn.Linear(2, 2))))))
        ['0.weight', '0.bias']
    """
    return take_state(module, loading=False).values


def take_state(module: nn.Module, *, loading: bool) -> State:
    check_module(module)
    check_weights_are_here(module, loading=loading)
    root = peel(module)
    around = layers(module)
    peeled = around[: around.index(root)]
    for wrapper in peeled:
        for hook in hooks(wrapper, "state_dict_pre").values():
            hook(wrapper, "", False)
    wrapped = root.state_dict()
    modules = list(walk(root, remove_duplicate=False, unwrap=True))
    state = State(root, OrderedDict(), {}, peeled, [("", wrapper) for wrapper in peeled] + modules)
    has_wrappers = any(wrapped_name(inner) for _, inner in modules)

    def names(key: str) -> Key:
        return translate(root, key) if has_wrappers else Key(key, key)

    for key, value in wrapped.items():
        bare, loadable = names(key)
        if bare in state.values:
            raise CheckpointError(
                f"{type(module).__name__}'s keys {state.loadable[bare]!r} and {key!r} are both "
                f"{bare!r} without wrappers. Rename the one that is attached to a wrapper."
            )
        state.values[bare], state.loadable[bare] = value, loadable
    if (metadata := stored_metadata(wrapped)) is not None:
        # A wrapper and its model have the same bare path. The model is listed later, so its
        # version replaces the wrapper's.
        entries = ((names(path).bare, entry) for path, entry in metadata.items())
        set_metadata(state.values, OrderedDict(entries))
    return state
