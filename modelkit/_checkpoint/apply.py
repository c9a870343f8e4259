"""Carry out a plan, and put the old weights back if that fails halfway."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.bare import translate
from modelkit._checkpoint.plan import Plan, is_extra_state
from modelkit._checkpoint.report import CheckpointError
from modelkit._checkpoint.save import State
from modelkit._checkpoint.values import memory_of
from modelkit._modules.walk import walk

_LOADERS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


def apply(plan: Plan, model: State) -> None:
    is_exposed = any(_has_own_loader(module) for _, module in walk(model.root))
    in_use = {memory_of(value) for value in model.values.values()} - {None}
    values = {}
    for name, key in plan.loads.items():
        value = plan.source[key]
        # The model's own code could change or keep what it is given. And a value in the model's
        # memory could be overwritten before its turn.
        values[name] = _copy(name, value) if is_exposed or memory_of(value) in in_use else value
    backup = {name: _copy(name, value) for name, value in model.values.items()}
    try:
        _load(model, values, plan.metadata)
    except BaseException as error:
        _restore(model, backup)
        if not isinstance(error, Exception):
            raise
        raise CheckpointError(
            f"The keys fit, but {type(model.root).__name__} failed to load them, and its weights "
            f"were put back. {type(error).__name__}: {error}"
        ) from error


def _has_own_loader(module: nn.Module) -> bool:
    methods = (getattr(type(module), name) for name in _LOADERS)
    is_torchs = all(method.__module__.startswith("torch.nn.") for method in methods)
    return not is_torchs or bool(module._load_state_dict_pre_hooks)


def _copy(name: str, value: Any) -> Any:
    if is_extra_state(name):
        return copy.deepcopy(value)
    if not isinstance(value, Tensor) or is_lazy(value) or value.is_meta:
        return value
    return value.detach().clone() if value.is_cpu else value.detach().cpu()


def _load(model: State, values: dict[str, Any], metadata: Mapping[str, Any] | None) -> None:
    state: Any = OrderedDict((model.loadable[name], value) for name, value in values.items())
    if metadata is not None:
        state._metadata = {}
        for path, _ in walk(model.root, remove_duplicate=False):
            entry = state._metadata[path] = copy.deepcopy(
                metadata.get(translate(model.root, path).bare, {})
            )
            # An earlier load with assign=True leaves this in the source. It would replace the
            # parameters that an optimiser holds.
            entry.pop("assign_to_params_buffers", None)
    result = model.root.load_state_dict(state, strict=False)
    if ignored := getattr(result, "unexpected_keys", None):
        raise RuntimeError(
            f"It saves keys that it does not load, such as {ignored[0]!r}. For a quantised model, "
            "load the weights before quantising, or use the loader of the library that did it."
        )


def _restore(model: State, backup: dict[str, Any]) -> None:
    # What is not a plain tensor can only go back this way. If this fails as the load did, it has
    # got as far.
    with contextlib.suppress(Exception):
        values = {name: _copy(name, value) for name, value in backup.items()}
        _load(model, values, getattr(model.values, "_metadata", None))
    for name, value in model.values.items():
        if memory_of(value) is not None and not is_extra_state(name):
            # A tensor that cannot be written to was not loaded either.
            with contextlib.suppress(RuntimeError), torch.inference_mode():
                value.copy_(backup[name])
