"""Call torch's loader, which runs a model's own loading code, and record what it did."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.apply.observer import Observer
from modelkit._checkpoint.apply.sharded import own_shard
from modelkit._checkpoint.bare import translate
from modelkit._checkpoint.memory import place_of
from modelkit._checkpoint.plan.loaders import overrides
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.plan.values import why_values_change, why_wrong_shape
from modelkit._checkpoint.save import take_state
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import child_slots, clean_load_result, hooks, set_metadata


class LoaderCall:
    """One call of the model's `load_state_dict`, and a record of what it did.

    The constructor makes the call, with the `given` values. All keys in the attributes are bare:
    they have no wrappers' names. `Plan` defines *open* keys.
    """

    def __init__(self, plan: Plan, given: Mapping[str, Any]) -> None:
        self._plan, self._root, self.given = plan, plan.target.state.root, given
        self._observer, self._wanted = Observer(), {*plan.wanted}
        self._reached: set[str] = set()
        """The paths of the modules with open keys for which torch's own code has run."""
        self.unknown = plan.offered.keys() - plan.target.values.keys()
        """The given keys that the model lacks."""
        self.supplied: set[str] = set()
        """The model's open keys for which torch's code got a value, the source's or another."""
        self.misfits: dict[str, str] = {}
        """The model's open keys for which torch's code got a value that does not fit -> why."""
        self.missing: set[str] = set()
        self.unexpected: set[str] = set()
        # A model's own load_state_dict may return nothing, or the result for keys of its choosing.
        self.has_torchs_report = not overrides(self._root, "load_state_dict")
        self._call()
        self.after = take_state(self._root, loading=False).values

    def has_read(self, key: str) -> bool:
        return self._observer.has_read(self.given[key])

    def has_written(self, key: str) -> bool:
        return key in self.supplied or self._observer.has_written(self.after.get(key))

    def would_have_reported(self, key: str) -> bool:
        """Whether torch would have reported this key, had the model's code not dealt with it."""
        return self.has_torchs_report and self._owner(key) in self._reached

    def _call(self) -> None:
        model = self._plan.target.state
        state: Any = OrderedDict(
            (model.loadable.get(name) or translate(self._root, name).loadable, value)
            for name, value in self.given.items()
        )
        if self._plan.metadata is not None:
            set_metadata(state, self._versions(self._plan.metadata))
        with self._checking_hooks(), self._observer:
            result = self._root.load_state_dict(state, strict=False)
            for wrapper in reversed(model.peeled):
                for hook in hooks(wrapper, "load_state_dict_post").values():
                    hook(wrapper, result or clean_load_result())
        for found, field in (self.missing, "missing_keys"), (self.unexpected, "unexpected_keys"):
            found.update(translate(self._root, key).bare for key in getattr(result, field, ()))
        if surplus := [name for name in self._plan.loads if name in self.unexpected]:
            raise RuntimeError(
                f"It saves keys that it does not load, such as {surplus[0]!r}. For a quantised "
                "model, load the weights before quantising, or use the loader of the library that "
                "did it."
            )
        if self.unexpected and not self.unknown:
            raise RuntimeError(f"It made a key that it has no place for: {min(self.unexpected)}.")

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
        paths = {*map(self._owner, (*self._wanted, *self.unknown, *self._plan.renamed.ignored))}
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
        self.unexpected.update(translate(self._root, k).bare for k in state if k.startswith(gaps))
        for attribute, old in (*own_parameters(module), *own_buffers(module)):
            key = prefix + attribute
            name, new = translate(self._root, key).bare, state.get(key)
            if name in self._plan.renamed.ignored:
                state.pop(key, None)
            is_models_own = place_of(new) and place_of(new) == place_of(old)
            if name not in self._wanted or key not in state or is_models_own:
                continue
            if why := why_wrong_shape(new, old):
                # Take it away, as torch would raise and not skip it, even with strict=False.
                self.misfits[name] = why
                del state[key]
            elif why := why_values_change(
                name, new, old, is_buffer=name in self._plan.target.buffers
            ):
                raise ValueError(f"{name} {why}.")
            else:
                self.supplied.add(name)
                self._observer.note_read([state[key]])
                state[key] = own_shard(new, old)
