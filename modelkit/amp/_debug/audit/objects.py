"""Find and copy the Python objects that hold a model's state.

`copy.deepcopy` will not do. It fails on a lock, a process group or a tensor that is no leaf, and it
leaves a closure pointing at the originals. Here what cannot be copied is shared, and closures
follow the copy. A module's copy is left empty, for the sandbox to fill.
"""

import collections
import contextlib
import copy
import functools
import gc
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_defined_in
from modelkit._modules.fsdp import is_fsdp1
from modelkit._torch.modules import child_slots

Found = dict[int, Any]
"""Objects by their id."""

# What drives a model or feeds it. It may be huge or in use by other threads, so it is not entered.
_MACHINERY = (
    *("torch.distributed", "torch.fx", "torch.jit", "torch.optim", "torch.utils.data"),
    *("accelerate.accelerator", "datasets", "deepspeed", "ignite", "logging", "threading"),
    *("lightning.pytorch.trainer", "pytorch_lightning.trainer", "transformers.trainer"),
    *("lightning.fabric.fabric", "lightning_fabric.fabric"),
)
# The rest of the standard library's classes are constants, such as enums, or stand for a resource.
_PLAIN_DATA = ("abc", "argparse", "builtins", "collections", "functools", "types", "typing")
_BARE = {collections.OrderedDict, dict, list, set}
_CONTAINERS = {*_BARE, collections.defaultdict, collections.deque}
_SCALARS = {type(None), bool, int, float, str}
_CODE = (types.FunctionType, types.MethodType, functools.partial, types.CellType)
_IMMUTABLE = (tuple, types.MethodType, weakref.ref)


def tensors_within(*roots: Any) -> list[Tensor]:
    """Each tensor that the roots lead to, through objects of any kind."""
    found = _search(roots, lambda value: not _is_machinery(_class(value)))
    return [value for value in found.values() if issubclass(type(value), Tensor)]


def input_tensors(inputs: Any) -> Found:
    """The tensors in `inputs`, apart from those of any module or function among them."""
    found = _search(
        [inputs], lambda value: _can_copy(value) and not _is_instance(value, nn.Module, *_CODE)
    )
    return {key: value for key, value in found.items() if _is_instance(value, Tensor)}


def state_within(*roots: Any) -> Found:
    """All that has to be copied for the roots to have state of their own."""
    return _search(roots, _can_copy)


def _class(value: Any) -> Any:
    """`type(value)`, which mypy would not accept as the key of a cache."""
    return type(value)


def _is_instance(value: Any, *classes: type) -> bool:
    """Unlike `isinstance`, it runs none of a proxy's code, and does not look through it."""
    return issubclass(type(value), classes)


def _search(roots: Iterable[Any], follow: Callable[[Any], bool]) -> Found:
    found: Found = {}
    pending = list(roots)
    while pending:
        if id(value := pending.pop()) not in found and follow(value):
            found[id(value)] = value
            pending += [part for part in _parts(value) if type(part) not in _SCALARS]
    return found


def _parts(value: Any) -> list[Any]:
    if type(value) in _CONTAINERS:
        return gc.get_referents(value)
    if _is_instance(value, torch.jit.ScriptModule):
        return []
    if _is_instance(value, nn.Module):
        # FSDP1's wrapper holds the records of its collectives, which have to stay the only ones.
        return list(child_slots(value).values()) if is_fsdp1(value) else [vars(value)]
    if _is_instance(value, Tensor):
        return list(vars(value).values())
    if type(value) is types.FunctionType:
        named = [*(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if _is_instance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values(), *vars(value).values()]
    return gc.get_referents(value)


@functools.lru_cache(maxsize=1024)
def _is_machinery(cls: Any) -> bool:
    if issubclass(cls, (Tensor, nn.Module, tuple)):
        return False
    is_program = issubclass(cls, (type, types.ModuleType, types.FrameType, types.CodeType))
    is_private = any(str(base.__module__).startswith("torch._") for base in cls.__mro__)
    return is_program or is_private or any(is_defined_in(base, *_MACHINERY) for base in cls.__mro__)


def _can_copy(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return _can_copy_class(_class(value))
    # One that can be imported is a constant, which code may compare by identity.
    names = value.__name__, value.__qualname__
    return bool(_parts(value)) and all(_look_up(value.__module__, n) is not value for n in names)


def _look_up(module: str, path: str) -> Any:
    found = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


@functools.lru_cache(maxsize=1024)
def _can_copy_class(cls: Any) -> bool:
    known = Tensor, nn.Module, torch.Generator, *_CODE, *_IMMUTABLE
    if issubclass(cls, known) or _is_opaque(cls):
        return True
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    is_data = all(p in _PLAIN_DATA or p not in sys.stdlib_module_names for p in packages)
    # A copy's finaliser would close what the original still uses.
    if cls is object or not is_data or _is_machinery(cls) or hasattr(cls, "__del__"):
        return False
    try:
        _empty(cls)
    except TypeError:
        # It is a number, a string or another class that is written in C.
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _is_opaque(cls: Any) -> bool:
    """Whether Python cannot see its state, so that only its own `deepcopy` can copy it."""
    if is_defined_in(cls, "numpy"):
        return cls.__name__ in ("ndarray", "Generator", "RandomState")
    return cls in (bytearray, random.Random) or issubclass(cls, torch.jit.ScriptModule)


def _empty(cls: type) -> Any:
    """An instance that none of the class's own code has run on."""
    base: Any = next(b for b in cls.__mro__ if b in (*_CONTAINERS, types.SimpleNamespace, object))
    return base.__new__(cls)


class Copy:
    """Copies of the objects in `state`, which refer to each other as the originals do.

    Each is first made empty and then filled, so neither a cycle nor depth is a problem.
    """

    def __init__(self, state: Found, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        self.state = state
        self.copies: Found = {}
        mutable = []
        for key, value in state.items():
            if type(value) in _BARE and not gc.get_referents(value):
                # Nine in ten of a model's objects are its modules' empty dicts of hooks.
                self.copies[key] = type(value)()
            elif not _is_instance(value, *_IMMUTABLE):
                mutable.append(value)
        # A function is made from its cells, so those come first.
        for value in sorted(mutable, key=lambda value: type(value) is types.FunctionType):
            is_tensor = _is_instance(value, Tensor)
            self.copies[id(value)] = copy_tensor(value) if is_tensor else self._start(value)
        for value in mutable:
            if self.copies[id(value)] is not value:
                self._fill(self.copies[id(value)], value)

    def of(self, value: Any) -> Any:
        """The copy of `value`, or `value` itself if it is shared."""
        if id(value) not in self.copies:
            if id(value) not in self.state or not _is_instance(value, *_IMMUTABLE):
                return value
            self.copies[id(value)] = self._rebuild(value)
        return self.copies[id(value)]

    def _values(self, mapping: dict[str, Any]) -> dict[str, Any]:
        return {name: self.of(value) for name, value in mapping.items()}

    def _key(self, key: Any) -> Any:
        """One that hashes by its contents stays as it is, since its copy may still be empty."""
        if type(key) is str:
            return key
        is_by_identity = _class(key).__hash__ in (object.__hash__, Tensor.__hash__)
        return self.of(key) if is_by_identity and not _is_instance(key, *_CODE) else key

    def _rebuild(self, value: Any) -> Any:
        if _is_instance(value, weakref.ref):
            target = self.of(value())
            return value if target is value() else weakref.ref(target)
        if _is_instance(value, types.MethodType):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        items = [self.of(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        # The results of ops such as torch.max are tuples that only their own class can make.
        cls = type(value)
        return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)

    def _start(self, value: Any) -> Any:
        if type(value) in _BARE:
            return type(value)()
        if _is_opaque(_class(value)):
            return copy.deepcopy(value)
        if _is_instance(value, torch.Generator):
            return value.clone_state()
        if _is_instance(value, types.CellType):
            return types.CellType()
        if _is_instance(value, types.FunctionType):
            cells = tuple(map(self.of, value.__closure__ or ()))
            return types.FunctionType(value.__code__, value.__globals__, None, None, cells)
        if _is_instance(value, functools.partial):
            return functools.partial.__new__(type(value), print)
        return _empty(type(value))

    def _fill(self, new: Any, old: Any) -> None:
        if type(old) is dict:
            self._fill_items(new, old)
        elif _is_opaque(_class(old)) or _is_instance(old, torch.Generator, nn.Module):
            return
        elif _is_instance(old, Tensor):
            vars(new).update({**self._values(vars(old)), **vars(new)})
        elif _is_instance(old, types.CellType):
            for contents in _parts(old):
                new.cell_contents = self.of(contents)
        elif _is_instance(old, types.FunctionType):
            for name in functools.WRAPPER_ASSIGNMENTS:
                setattr(new, name, getattr(old, name))
            new.__defaults__ = tuple(map(self.of, old.__defaults__ or ())) or None
            new.__kwdefaults__ = self._values(old.__kwdefaults__ or {}) or None
            vars(new).update(self._values(vars(old)))
        elif _is_instance(old, functools.partial):
            call = self.of(old.func), tuple(map(self.of, old.args)), self._values(old.keywords)
            functools.partial.__setstate__(new, (*call, self._values(vars(old))))  # type: ignore[attr-defined]
        else:
            self._fill_items(new, old)
            self._fill_attributes(new, old)

    def _fill_items(self, new: Any, old: Any) -> None:
        """By the built-in class's methods, since a subclass may be frozen."""
        base: Any = next((b for b in type(old).__mro__ if b in _CONTAINERS), None)
        if base is list:
            list.extend(new, map(self.of, list.__iter__(old)))
        elif base is set:
            set.update(new, map(self._key, set.__iter__(old)))
        elif base is collections.deque:
            base.__init__(new, map(self.of, base.__iter__(old)), old.maxlen)
        elif base is not None:
            for key, item in base.items(old):
                base.__setitem__(new, self._key(key), self.of(item))

    def _fill_attributes(self, new: Any, old: Any) -> None:
        if type(old).__dictoffset__:
            own, theirs = (object.__getattribute__(each, "__dict__") for each in (new, old))
            if theirs is old:
                # A dict that offers its items as attributes.
                object.__setattr__(new, "__dict__", new)
            else:
                own.update(self._values(theirs))
        for slot in _slots_of(_class(old)):
            # A slot may be empty.
            with contextlib.suppress(AttributeError):
                slot.__set__(new, self.of(slot.__get__(old)))


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> list[Any]:
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    return [member for member in members if type(member) is types.MemberDescriptorType]
