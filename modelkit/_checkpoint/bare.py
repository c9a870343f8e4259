"""Translate between a wrapped model's own keys and those of the bare model."""

from typing import NamedTuple

from torch import nn

from modelkit._modules.classes import is_defined_in
from modelkit._modules.wrappers import SECOND_NAMES, layers, wrapped_name
from modelkit._torch.modules import (
    EXTRA_STATE,
    LOADERS,
    SAVERS,
    buffer_slots,
    child_slots,
    hooks,
    parameter_slots,
)

# These packages' wrappers override the saving and loading methods only to pass the call on.
_FRAMEWORKS = ("torch", "lightning", "lightning_fabric", "deepspeed")


class Key(NamedTuple):
    bare: str
    loadable: str
    """As the wrapped model's `load_state_dict` wants it, which is not always how it was saved."""


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == EXTRA_STATE


def peel(module: nn.Module) -> nn.Module:
    """Drop the outer wrappers that play no part in saving and loading.

    That lets the model's own `state_dict` and `load_state_dict` run, which a wrapper bypasses.
    """
    *wrappers, model = layers(module)
    for wrapper in wrappers:
        methods = (getattr(type(wrapper), name) for name in (*SAVERS, *LOADERS))
        is_custom = not all(is_defined_in(method, *_FRAMEWORKS) for method in methods)
        edits_keys = hooks(wrapper, "state_dict") or hooks(wrapper, "load_state_dict_pre")
        if is_custom or edits_keys or _own_names(wrapper):
            return wrapper
    return model


def translate(root: nn.Module, key: str) -> Key:
    """Return the bare and the loadable form of a key of `root`, or of one of its modules' paths."""
    bare: list[str] = []
    loadable: list[str] = []
    module: nn.Module | None = root
    for part in key.split("."):
        # Some wrappers leave their child's name out when they save.
        while module is not None and (name := wrapped_name(module)) and _skips(module, name, part):
            # torch's wrappers put the name back with a hook when they load. Others pass the call
            # on to their model, but only the outermost module's load_state_dict is ever called.
            passes_on = type(module).load_state_dict is not nn.Module.load_state_dict
            has_hook = type(module).state_dict is nn.Module.state_dict
            has_hook = has_hook and bool(hooks(module, "load_state_dict_pre"))
            if not (has_hook or (passes_on and module is root)):
                loadable.append(name)
            module = child_slots(module)[name]
        loadable.append(part)
        if module is None or part != wrapped_name(module):
            bare.append(part)
        has_child = module is not None and part in child_slots(module)
        module = child_slots(module)[part] if module is not None and has_child else None
    return Key(".".join(bare), ".".join(loadable))


def _skips(wrapper: nn.Module, name: str, part: str) -> bool:
    """Whether `part` of a key belongs to the module inside `wrapper`, not to the wrapper."""
    inner = layers(wrapper)[1]
    if part != name:
        return part not in _own_names(wrapper)
    return type(wrapper).state_dict is not nn.Module.state_dict and part in child_slots(inner)


def _own_names(wrapper: nn.Module) -> set[str]:
    names = {*parameter_slots(wrapper), *buffer_slots(wrapper), *child_slots(wrapper)}
    if type(wrapper).get_extra_state is not nn.Module.get_extra_state:
        names.add(EXTRA_STATE)
    inner = wrapped_name(wrapper) or ""
    return names - {inner, SECOND_NAMES.get(inner)}
