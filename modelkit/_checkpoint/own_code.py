"""Load through a model's own methods and hooks, and find out what they really loaded."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from modelkit._checkpoint.backup import Backup, copied
from modelkit._checkpoint.bare import is_extra_state, translate
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_same, pieces
from modelkit._checkpoint.plan import Plan
from modelkit._checkpoint.save import State, take_state
from modelkit._checkpoint.sharded import load_whole, own_shard
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import walk
from modelkit._torch.modules import (
    LOADERS,
    SAVERS,
    clean_load_result,
    hooks,
    set_metadata,
    stored_metadata,
)


def is_plain(model: State, values: Mapping[str, Any]) -> bool:
    """Whether torch's `load_state_dict` would do no more than copy each tensor.

    Then we copy them. torch would need them all at once, and takes time with the square of the
    number of a module's children.
    """
    modules = [*model.peeled, *(module for _, module in walk(model.root))]
    return all(is_dense(model.values[key]) and is_dense(values[key]) for key in values) and not any(
        _sees_values(module)
        or _overrides(module, (*SAVERS, "get_extra_state"))
        or hooks(module, "state_dict")
        or hooks(module, "load_state_dict_post")
        for module in modules
    )


def _overrides(module: nn.Module, methods: tuple[str, ...]) -> bool:
    own = (getattr(getattr(type(module), name), "__module__", "") for name in methods)
    return not vars(module).keys().isdisjoint(methods) or not all(
        origin.startswith("torch.nn.modules.") for origin in own
    )


def _sees_values(module: nn.Module) -> bool:
    """Whether code other than torch's is handed the values of `module` and its children."""
    has_loader = _overrides(module, (*LOADERS, "set_extra_state"))
    return has_loader or bool(hooks(module, "load_state_dict_pre"))


def load_and_check(
    plan: Plan, values: dict[str, Any], backup: Backup, *, is_sharded: bool
) -> list[str]:
    """Load through the model's own code, and return the keys on which that had no effect."""
    model = plan.target.state
    modules = walk(model.root, remove_duplicate=False, unwrap=True)
    exposed = {path for path, module in modules if _sees_values(module)}
    on_meta = {name for name in values if any(p.is_meta for p in pieces(model.values[name]))}
    filled = take_state(model.root, loading=False).values if on_meta else {}

    def load(values: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        state = {}
        for name, value in values.items():
            if is_dtensor(model.values[name]):
                state[name] = value
            elif not exposed.isdisjoint(lineage(name)):
                state[name] = copied(value)
            else:
                # Copying a tensor to itself is free, and leaves the file's pages alone.
                state[name] = filled[name] if name in on_meta else value
        result = _load(model, state, plan.metadata, is_sharded=is_sharded)
        return result, take_state(model.root, loading=False).values

    result, now = load(values)
    for wrapper in reversed(model.peeled):
        for hook in hooks(wrapper, "load_state_dict_post").values():
            hook(wrapper, result or clean_load_result())
    if surplus := getattr(result, "unexpected_keys", None):
        raise RuntimeError(
            f"It saves keys that it does not load, such as {surplus[0]!r}. For a quantised model, "
            "load the weights before quantising, or use the loader of the library that did it."
        )
    absent = set(getattr(result, "missing_keys", ()))
    has_torchs_report = not _overrides(model.root, ("load_state_dict",))

    def is_dropped(name: str) -> bool:
        if name not in now:
            return True
        if model.loadable[name] not in absent:
            # Extra state need not come back as it was set, and the model's code may convert a
            # value. So it is enough that torch delivered the first, or that the second changed.
            if is_extra_state(name) and has_torchs_report:
                return False
            if not backup.is_unchanged(name, now[name]):
                return False
        return not _holds(now[name], values[name])

    dropped = [name for name in values if is_dropped(name)]
    # A converted value may equal the old one, as when one file is loaded twice. If so, loading
    # another value changes it.
    unsure = [name for name in dropped if model.loadable[name] not in absent]
    others = {k: (now[k] == 0).to(now[k].dtype) for k in unsure if _can_vary(k, now)}
    if others and not is_sharded:
        with contextlib.suppress(Exception):
            _, now = load({**values, **others})
            dropped = [k for k in dropped if k not in others or backup.is_unchanged(k, now[k])]
        load(values)
    return dropped


def _can_vary(name: str, state: Mapping[str, Any]) -> bool:
    return is_dense(state.get(name)) and not is_extra_state(name)


def _holds(now: Any, promised: Any) -> bool:
    if isinstance(now, Tensor) and is_dense(promised) and promised.numel() == now.numel():
        promised = own_shard(promised.to(now.dtype).reshape(now.shape), now)
    return is_same(now, promised)


def _load(
    model: State, values: Mapping[str, Any], metadata: Mapping[str, Any] | None, *, is_sharded: bool
) -> Any:
    state: Any = OrderedDict((model.loadable[name], value) for name, value in values.items())
    if metadata is not None:
        by_path: dict[str, Any] = {}
        set_metadata(state, by_path)
        for path, _ in walk(model.root, remove_duplicate=False):
            entry = by_path[path] = copy.deepcopy(
                metadata.get(translate(model.root, path).bare, {})
            )
            # An earlier load with assign=True leaves this in the source. It would replace the
            # parameters that an optimiser holds.
            entry.pop("assign_to_params_buffers", None)
    if is_sharded:
        return load_whole(model.root, state)
    return model.root.load_state_dict(state, strict=False)


def roll_back(model: State, backup: Backup) -> None:
    backup.restore()
    # What is not a tensor can only go back through the model's own code. If that fails at the same
    # key as the load did, it has already restored everything that the load changed.
    with contextlib.suppress(Exception):
        values = {name: backup.value(name) for name in model.values}
        _load(model, values, stored_metadata(model.values), is_sharded=False)
    # That code may have converted the tensors again.
    backup.restore()
