"""Run a model's own loading methods and hooks once, and judge the keys by what they did."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from modelkit._checkpoint.apply.backup import Backup, tensors_of
from modelkit._checkpoint.apply.meta import is_meta
from modelkit._checkpoint.apply.sharded import load_whole, own_shard
from modelkit._checkpoint.apply.watch import Watch, storages_in
from modelkit._checkpoint.match.bare import is_extra_state, translate
from modelkit._checkpoint.memory import is_dense, is_same
from modelkit._checkpoint.plan.loaders import overrides
from modelkit._checkpoint.plan.plan import OpenKeys, Plan
from modelkit._checkpoint.plan.values import misfit, misread
from modelkit._checkpoint.read.stream import computed
from modelkit._checkpoint.save import take_state
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import child_slots, clean_load_result, hooks, set_metadata


class OwnCode:
    def __init__(self, plan: Plan, pending: OpenKeys, watch: Watch) -> None:
        self._plan, self._pending, self._watch = plan, pending, watch
        self._root = plan.target.state.root
        self._wanted = {*pending.wanted}
        self._foreign = pending.offered.keys() - plan.target.values.keys()
        self._reached: set[str] = set()
        """The paths of the modules with open keys for which torch's own loader has run."""
        self.supplied: set[str] = set()
        """The wanted keys for which that was given a value, the source's or another."""
        self._misfits: dict[str, str] = {}
        self._missing: set[str] = set()
        self._unexpected: set[str] = set()
        self._now: Mapping[str, Any] = {}
        # A model's own load_state_dict may return nothing, or the result for keys of its choosing.
        self._has_torchs_report = not overrides(self._root, "load_state_dict")

    def run(self, values: Mapping[str, Any], *, is_sharded: bool) -> None:
        model = self._plan.target.state
        state: Any = OrderedDict(
            (model.loadable.get(name) or translate(self._root, name).loadable, value)
            for name, value in values.items()
        )
        if self._plan.metadata is not None:
            set_metadata(state, self._versions(self._plan.metadata))
        with self._last_hooks(), self._watch:
            if is_sharded:
                result = load_whole(self._root, state)
            else:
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
        if self._unexpected and not self._foreign:
            raise RuntimeError(f"It made a key that it has no place for: {min(self._unexpected)}.")
        self._now = take_state(self._root, loading=False).values

    def _versions(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        by_path = {}
        for path, _ in walk(self._root, remove_duplicate=False):
            by_path[path] = copy.deepcopy(metadata.get(translate(self._root, path).bare, {}))
            # An earlier load with assign=True leaves this in the source. It would replace the
            # parameters that an optimiser holds.
            by_path[path].pop("assign_to_params_buffers", None)
        return by_path

    @contextlib.contextmanager
    def _last_hooks(self) -> Iterator[None]:
        """Check what the model's code has made of the open keys, just before torch copies it."""
        names = (*self._wanted, *self._foreign, *(self._plan.ignored if self._foreign else ()))
        paths = {*map(self._owner, names)}
        modules = {module for path, module in self._plan.target.loaders.modules if path in paths}
        with contextlib.ExitStack() as stack:
            for module in modules:
                # A scripted module runs such a hook, but refuses to register one.
                registered = hooks(module, "load_state_dict_pre")
                stack.callback(registered.pop, id(self), None)
                registered[id(self)] = functools.partial(self._check, module)
            yield

    def _owner(self, name: str) -> str:
        """The path of the innermost module above a key."""
        above = lineage(name.rpartition(".")[0])
        return next(path for path in above if path in self._plan.target.modules)

    def _check(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._reached.add(translate(self._root, prefix.removesuffix(".")).bare)
        # torch neither loads nor reports the keys of a child that is None.
        gaps = tuple(f"{prefix}{k}." for k, child in child_slots(module).items() if child is None)
        self._unexpected.update(translate(self._root, k).bare for k in state if k.startswith(gaps))
        for attribute, old in (*own_parameters(module), *own_buffers(module)):
            key = prefix + attribute
            name = translate(self._root, key).bare
            if name in self._plan.ignored and self._watch.origins(state.get(key)) & self._foreign:
                del state[key]
            if name not in self._wanted or key not in state:
                continue
            if {*storages_in(state[key])} & {*storages_in(old)}:
                continue
            if why := misfit(state[key], old):
                # Take it away, as torch would raise and not skip it, even with strict=False.
                self._misfits[name] = why
                del state[key]
            elif why := misread(name, state[key], old, is_buffer=name in self._plan.target.buffers):
                raise ValueError(f"{name} {why}.")
            else:
                self.supplied.add(name)

    def dropped(self, values: Mapping[str, Any], backup: Backup) -> list[str]:
        """The keys that fit, and on which the load had no effect."""

        def has_arrived(name: str) -> bool:
            if name not in self._now:
                return False
            now = self._now[name]
            # The model's code may convert a value, and get_extra_state need not return what was
            # set. So a comparison with the source comes last.
            if name not in self._missing and (
                self.is_from_source(name)
                or name in self._watch.left_torch
                or (is_extra_state(name) and self._has_torchs_report)
                or not backup.is_unchanged(name, now)
            ):
                return True
            return _holds(now, computed(values[name]))

        return [name for name in values if not has_arrived(name)]

    def is_from_source(self, name: str) -> bool:
        return bool(self._watch.origins(self._now.get(name)))

    def settle(self, backup: Backup) -> None:
        """Enter in the plan what became of the open keys."""
        self._settle_wanted(backup)
        self._settle_foreign()

    def _settle_wanted(self, backup: Backup) -> None:
        plan = self._plan
        plan.mismatched.update(self._misfits)
        tied = {name: names for names in plan.weights.values() for name in names}
        # A value that went through a number or an array shows only in a change of the model's.
        is_untraced = not self._watch.left_torch.isdisjoint(self._pending.offered)
        for name in self._wanted - self._missing - self._misfits.keys():
            if self.is_from_source(name) or (
                is_untraced
                and not is_meta(plan.target.values[name])
                and not backup.is_unchanged(name, self._now.get(name))
            ):
                plan.accepted.update(tied[name])
            elif self._is_reported(name):
                plan.conversion.excused.add(name)
        for name in plan.accepted:
            plan.mismatched.pop(name, None)

    def _settle_foreign(self) -> None:
        plan, gone = self._plan, set()
        held = [tensors_of(module) for _, module in walk(self._root)] if self._foreign else []
        used = self._watch.origins([held, [*self._now.values()]]) | self._watch.left_torch
        # If torch reports a key that the model's code has made, it is not known from which.
        is_certain = self._unexpected <= self._foreign
        for name, key in self._pending.offered.items():
            if name not in self._foreign or name in self._unexpected:
                continue
            if name in used:
                gone.add(key)
            elif is_certain and self._is_reported(name):
                gone.add(key)
                plan.passed_over.append(key)
        plan.unexpected = [key for key in plan.unexpected if key not in gone]

    def _is_reported(self, name: str) -> bool:
        """Whether torch would report a fault with this key that the model's code did not excuse."""
        return self._has_torchs_report and self._owner(name) in self._reached


def _holds(now: Any, expected: Any) -> bool:
    if isinstance(now, Tensor) and is_dense(expected) and expected.numel() == now.numel():
        expected = own_shard(expected.to(now.dtype).reshape(now.shape), now)
    return is_same(now, expected)
