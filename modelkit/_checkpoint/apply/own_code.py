"""Call torch's loader, which runs a model's own loading code, and see what became of each key."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from modelkit._checkpoint.apply.backup import Backup
from modelkit._checkpoint.apply.observer import Observer
from modelkit._checkpoint.apply.sharded import own_shard
from modelkit._checkpoint.bare import is_extra_state, translate
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_meta, is_same, pieces, place_of
from modelkit._checkpoint.plan.loaders import overrides
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.plan.values import misfit, misread
from modelkit._checkpoint.save import take_state
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import child_slots, clean_load_result, hooks, set_metadata


class OwnCode:
    def __init__(self, plan: Plan, backup: Backup) -> None:
        self._plan, self._backup, self._observer = plan, backup, Observer()
        self._root = plan.target.state.root
        self._wanted = {*plan.wanted}
        self._unknown = plan.offered.keys() - plan.target.values.keys()
        """The names of the source's open keys that the model lacks."""
        self._reached: set[str] = set()
        """The paths of the modules with open keys for which torch's own code has run."""
        self.supplied: set[str] = set()
        """The wanted keys for which torch's code was given a value, the source's or another."""
        self._misfits: dict[str, str] = {}
        self._missing: set[str] = set()
        self._unexpected: set[str] = set()
        self._given: Mapping[str, Any] = {}
        self.now: Mapping[str, Any] = {}
        """The model's state dict after the load."""
        # A model's own load_state_dict may return nothing, or the result for keys of its choosing.
        self._has_torchs_report = not overrides(self._root, "load_state_dict")

    def run(self, values: Mapping[str, Any]) -> None:
        model, self._given = self._plan.target.state, values
        state: Any = OrderedDict(
            (model.loadable.get(name) or translate(self._root, name).loadable, value)
            for name, value in values.items()
        )
        if self._plan.metadata is not None:
            set_metadata(state, self._versions(self._plan.metadata))
        with self._checking_hooks(), self._observer:
            result = self._root.load_state_dict(state, strict=False)
            for wrapper in reversed(model.peeled):
                for hook in hooks(wrapper, "load_state_dict_post").values():
                    hook(wrapper, result or clean_load_result())
        for found, field in (self._missing, "missing_keys"), (self._unexpected, "unexpected_keys"):
            found.update(translate(self._root, key).bare for key in getattr(result, field, ()))
        if surplus := [name for name in self._plan.loads if name in self._unexpected]:
            raise RuntimeError(
                f"It saves keys that it does not load, such as {surplus[0]!r}. For a quantised "
                "model, load the weights before quantising, or use the loader of the library that "
                "did it."
            )
        if self._unexpected and not self._unknown:
            raise RuntimeError(f"It made a key that it has no place for: {min(self._unexpected)}.")
        self.now = take_state(self._root, loading=False).values

    def has_loaded(self, name: str) -> bool:
        """Whether a key that fits has arrived in the model, perhaps converted."""
        if name not in self.now:
            return False
        now, given = self.now[name], self._given[name]
        is_moved = place_of(now) != place_of(self._plan.target.values[name])
        is_copied = self._observer.has_read(given) and (is_moved or self._observer.has_written(now))
        # get_extra_state need not return what was set, so torch's report has to do.
        is_set = is_extra_state(name) and self._has_torchs_report
        if name not in self._missing and (is_copied or is_set or self._has_changed(name)):
            return True
        return _holds(now, given)

    def settled_plan(self) -> Plan:
        """A copy of the plan, with what the model's code has made of the open keys."""
        plan, offered = self._plan.without_open_keys(), self._plan.offered
        used = {name for name in offered if self._observer.has_read(self._given[name])}
        left = self._wanted - self._missing - self._misfits.keys()
        loaded = {name for name in left if used and self._was_written(name)}
        plan.accepted = {n for tie in plan.weights.values() if loaded & {*tie} for n in tie}
        plan.excused = plan.excused | {*filter(self._would_be_reported, left - loaded)}
        faults = plan.mismatched | self._misfits
        plan.mismatched = {name: why for name, why in faults.items() if name not in plan.accepted}

        taken = [name for name in offered if name in self._unknown and name not in self._unexpected]
        # If torch reports a key that the model's code has made, it is not known from which.
        unread = [n for n in taken if n not in used] if self._unexpected <= self._unknown else []
        discarded = [offered[name] for name in unread if self._would_be_reported(name)]
        plan.passed_over = [*plan.passed_over, *discarded]
        gone = {*discarded, *(offered[name] for name in taken if name in used)}
        plan.unexpected = [key for key in plan.unexpected if key not in gone]
        return plan

    def _was_written(self, name: str) -> bool:
        is_seen = name in self.supplied or self._observer.has_written(self.now.get(name))
        return is_seen or self._has_changed(name)

    def _has_changed(self, name: str) -> bool:
        now = self.now.get(name)
        if is_meta(self._plan.target.values[name]):
            # Such a tensor was given zeros, unless the source has a value under its name.
            return any(piece.any() for piece in pieces(now))
        return not self._backup.is_unchanged(name, now)

    def _would_be_reported(self, name: str) -> bool:
        """Whether torch would have reported this key, had the model's code not dealt with it."""
        return self._has_torchs_report and self._owner(name) in self._reached

    def _versions(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        by_path = {}
        for path, _ in walk(self._root, remove_duplicate=False):
            by_path[path] = copy.deepcopy(metadata.get(translate(self._root, path).bare, {}))
            # An earlier load with assign=True leaves this in the source. It would replace the
            # parameters that an optimiser holds.
            by_path[path].pop("assign_to_params_buffers", None)
        return by_path

    @contextlib.contextmanager
    def _checking_hooks(self) -> Iterator[None]:
        """Check what the model's code has made of the open keys, just before torch copies it."""

        def hook(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
            with self._observer.paused():
                self._check(module, state, prefix)

        # The code may come up with a value for an ignored key, which must not be loaded either.
        paths = {*map(self._owner, (*self._wanted, *self._unknown, *self._plan.renamed.ignored))}
        modules = {module for path, module in self._plan.target.state.modules if path in paths}
        with contextlib.ExitStack() as stack:
            for module in modules:
                # A scripted module runs such a hook, but refuses to register one.
                registered = hooks(module, "load_state_dict_pre")
                stack.callback(registered.pop, id(self), None)
                registered[id(self)] = functools.partial(hook, module)
            yield

    def _owner(self, name: str) -> str:
        """The path of the innermost module above a key."""
        above = lineage(name.rpartition(".")[0])
        return next(path for path in above if path in self._plan.target.modules)

    def _check(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        self._reached.add(translate(self._root, prefix.removesuffix(".")).bare)
        # torch neither loads nor reports the keys of a child that is None.
        gaps = tuple(f"{prefix}{k}." for k, child in child_slots(module).items() if child is None)
        self._unexpected.update(translate(self._root, k).bare for k in state if k.startswith(gaps))
        for attribute, old in (*own_parameters(module), *own_buffers(module)):
            key = prefix + attribute
            name, new = translate(self._root, key).bare, state.get(key)
            if name in self._plan.renamed.ignored:
                state.pop(key, None)
            is_models_own = place_of(new) and place_of(new) == place_of(old)
            if name not in self._wanted or key not in state or is_models_own:
                continue
            if why := misfit(new, old):
                # Take it away, as torch would raise and not skip it, even with strict=False.
                self._misfits[name] = why
                del state[key]
            elif why := misread(name, new, old, is_buffer=name in self._plan.target.buffers):
                raise ValueError(f"{name} {why}.")
            else:
                self.supplied.add(name)
                self._observer.note_read([state[key]])
                state[key] = own_shard(new, old)


def _holds(now: Any, expected: Any) -> bool:
    if isinstance(now, Tensor) and (is_dense(expected) or is_dtensor(expected)):
        expected = expected.to(now.dtype)
        # Old versions of torch stored a scalar with one dimension.
        expected = expected.squeeze() if now.dim() == 0 else expected
    return is_same(now, expected)
