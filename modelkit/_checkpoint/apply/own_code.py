"""Load through a model's own methods and hooks, and find out what they really loaded."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from modelkit._checkpoint.apply.backup import Backup, copied
from modelkit._checkpoint.apply.sharded import load_whole, own_shard
from modelkit._checkpoint.match.bare import is_extra_state, translate
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_same, pieces
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.save import State, take_state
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

    If so, the caller copies them itself, one at a time. torch would need all of them in memory at
    once, and its time grows with the square of the number of a module's children.
    """
    modules = [*model.peeled, *(module for _, module in walk(model.root))]
    return all(is_dense(model.values[key]) and is_dense(values[key]) for key in values) and not any(
        _has_custom_loading(module)
        or _overrides(module, (*SAVERS, "get_extra_state"))
        or hooks(module, "state_dict")
        or hooks(module, "load_state_dict_post")
        for module in modules
    )


def _overrides(module: nn.Module, methods: tuple[str, ...]) -> bool:
    origins = (getattr(getattr(type(module), name), "__module__", "") for name in methods)
    return not vars(module).keys().isdisjoint(methods) or not all(
        origin.startswith("torch.nn.modules.") for origin in origins
    )


def _has_custom_loading(module: nn.Module) -> bool:
    """Whether code other than torch's is handed the values of `module` and its children."""
    has_loader = _overrides(module, (*LOADERS, "set_extra_state"))
    return has_loader or bool(hooks(module, "load_state_dict_pre"))


def load_and_check(
    plan: Plan, values: dict[str, Any], backup: Backup, *, is_sharded: bool
) -> list[str]:
    """Load through the model's own code, and return the keys on which that had no effect."""
    model = plan.target.state
    modules = walk(model.root, remove_duplicate=False, unwrap=True)
    custom_paths = {path for path, module in modules if _has_custom_loading(module)}
    on_meta = {name for name in values if any(p.is_meta for p in pieces(model.values[name]))}
    filled = take_state(model.root, loading=False).values if on_meta else {}

    def load(values: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        state = {}
        for name, value in values.items():
            if is_dtensor(model.values[name]):
                state[name] = value
            elif not custom_paths.isdisjoint(lineage(name)):
                state[name] = copied(value)
            else:
                # The caller has already filled the weights that were on the meta device. Passing
                # those in makes torch's copy a no-op, and does not read the file into memory again.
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
            # Comparing with the checkpoint would be too strict: get_extra_state need not return
            # what was set, and the model's code may convert a value. So extra state counts as
            # loaded if torch reports it so, and a tensor if it has changed.
            if is_extra_state(name) and has_torchs_report:
                return False
            if not backup.is_unchanged(name, now[name]):
                return False
        return not _holds(now[name], values[name])

    dropped = [name for name in values if is_dropped(name)]
    # A tensor may be unchanged because its converted value equals the old one, as when a file is
    # loaded twice. To tell, load a value that is sure to differ, and then the real one again.
    unsure = [name for name in dropped if model.loadable[name] not in absent]
    probes = {k: (now[k] == 0).to(now[k].dtype) for k in unsure if _can_vary(k, now)}
    if probes and not is_sharded:
        with contextlib.suppress(Exception):
            _, now = load({**values, **probes})
            dropped = [k for k in dropped if k not in probes or backup.is_unchanged(k, now[k])]
        load(values)
    return dropped


def _can_vary(name: str, state: Mapping[str, Any]) -> bool:
    return is_dense(state.get(name)) and not is_extra_state(name)


def _holds(now: Any, expected: Any) -> bool:
    if isinstance(now, Tensor) and is_dense(expected) and expected.numel() == now.numel():
        expected = own_shard(expected.to(now.dtype).reshape(now.shape), now)
    return is_same(now, expected)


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
    # What is not a tensor can only be put back through the model's own code. Keys load in order, so
    # if this fails at the same key as the load did, it has already restored all that the load
    # changed.
    with contextlib.suppress(Exception):
        values = {name: backup.value(name) for name in model.values}
        _load(model, values, stored_metadata(model.values), is_sharded=False)
    # That code may have converted the tensors again.
    backup.restore()
