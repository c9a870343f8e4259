"""A deep copy that shares what cannot be copied, and whose closures follow the copy.

It follows the protocol of `copy.deepcopy`, but through a pickler, which asks us about each object.
`deepcopy` itself fails on a lock, and leaves closures pointing at the original.
"""

import collections
import contextlib
import copy
import functools
import gc
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_defined_in

# Packages of trainers, optimisers, loaders and the like. Their objects are shared and not copied,
# because they may be huge, or in use by other threads.
_MACHINERY = (
    *("torch.distributed", "torch.fx", "torch.jit", "torch.optim", "torch.utils.data"),
    *("asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"),
    *("accelerate.accelerator", "datasets", "deepspeed", "ignite", "transformers.trainer"),
    *("lightning.pytorch.trainer", "pytorch_lightning.trainer"),
    *("lightning.fabric.fabric", "lightning_fabric.fabric"),
)
_FUNCTION_STATE = "__module__", "__name__", "__defaults__", "__kwdefaults__", "__dict__"
Replace = Callable[[Any, bool], Any]
"""It is given a tensor or a module, and whether that was reached through a module."""


def deep_copy(value: Any, replace: Replace, shared: Iterable[Any]) -> tuple[Any, object]:
    """The copy, and an object that keeps alive whatever the copy refers to only weakly.

    `replace` gives what takes the place of each tensor and module, and that gets copies of its
    attributes. The copy refers to the very objects in `shared`.
    """
    writer = _Writer(file := io.BytesIO(), replace, shared)
    writer.dump(value)
    # Dumping a module appends its children to `writer.modules`, so the list grows during the loop.
    # Dumping one module at a time keeps the recursion shallow.
    writer.is_in_module = True
    for module in writer.modules:
        writer.dump((module, (vars(module), [])))
    file.seek(0)
    reader = _Reader(file)
    reader.outside = writer.outside
    copied = reader.load()
    for _ in writer.modules:
        _fill(*reader.load())
    return copied, reader


class _Reader(pickle.Unpickler):
    outside: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.outside[key]


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, replace: Replace, shared: Iterable[Any]) -> None:
        super().__init__(file, protocol=4)
        self.replace, self.is_in_module = replace, False
        self.modules: list[nn.Module] = []
        self.outside = {id(value): value for value in shared}
        """The id of each object that is not pickled -> what the copy has in its place."""

    def persistent_id(self, value: Any) -> int | None:
        cls: Any = type(value)
        if _is_shared(cls) or (cls is types.FunctionType and _is_global(value)):
            self.outside[id(value)] = value
        return id(value) if id(value) in self.outside else None

    def _put(self, value: Any, new: Any) -> tuple[Any, ...]:
        self.outside[id(value)] = new
        return _same, (value,)

    def reducer_override(self, value: Any) -> Any:
        """How to make the copy: a function, its arguments, and perhaps state and its setter."""
        cls = type(value)
        if cls is collections.OrderedDict and not (value or vars(value)):
            # For speed: nine in ten of a model's objects are its modules' empty dicts of hooks.
            return cls, ()
        if issubclass(cls, torch.jit.ScriptModule):
            return self._put(value, copy.deepcopy(value))
        if issubclass(cls, torch.Generator):
            return self._put(value, value.clone_state())
        if issubclass(cls, nn.Module):
            self.modules.append(value)
            return self._put(value, self.replace(value, self.is_in_module))
        if issubclass(cls, Tensor):
            new = self.replace(value, self.is_in_module)
            return *self._put(value, new), (vars(value), []), None, None, _fill
        if cls is types.FunctionType:
            self._put(value.__globals__, value.__globals__)
            parts = value.__code__, value.__globals__, None, None, value.__closure__
            return cls, parts, {n: getattr(value, n) for n in _FUNCTION_STATE}, None, None, _set
        if cls is types.CellType:
            # A cell may be empty.
            contents = dict(zip(["cell_contents"], gc.get_referents(value), strict=False))
            return cls, (), contents, None, None, _set
        if cls is types.MethodType:
            return cls, (value.__func__, value.__self__)
        if cls is types.BuiltinFunctionType and not hasattr(value.__self__, value.__name__):
            # One of torch's C++ functions, which is no method of the object that it is bound to.
            return self._put(value, value)
        if cls is types.MappingProxyType:
            return cls, (dict(value),)
        if cls is weakref.ref and value() is not None:
            return cls, (value(),)
        return self._reduce_other(value)

    def _reduce_other(self, value: Any) -> Any:
        cls, base = type(value), _base_of(type(value))
        try:
            attributes, blank = vars(value), base.__new__(cls)
        except TypeError:
            # It keeps its state in slots or in C.
            attributes = blank = None
        if blank is None or not _needs_blank(cls):
            with contextlib.suppress(Exception):
                recipe = value.__reduce_ex__(4)
                return self._put(value, value) if isinstance(recipe, str) else recipe
        if blank is None:
            # There is no way to copy it, as for a lock.
            return self._put(value, value)
        items = [] if base is object else list(base.items(value))
        return *self._put(value, blank), (attributes, items), None, None, _fill


@functools.lru_cache(maxsize=1024)
def _is_shared(cls: Any) -> bool:
    """Whether the copy refers to the same instances of this class as the original does."""
    if issubclass(cls, (Tensor, nn.Module, tuple, torch.Generator)):
        return False
    return (
        cls in (object, *weakref.ProxyTypes)
        or issubclass(cls, (type, types.ModuleType, types.CodeType))
        # A copy's finaliser would close what the original still uses.
        or hasattr(cls, "__del__")
        or any(is_defined_in(base, *_MACHINERY) for base in cls.__mro__)
        or any(str(base.__module__).startswith("torch._") for base in cls.__mro__)
    )


def _needs_blank(cls: type) -> bool:
    """Whether the copy protocol may fail to fill in an instance, so that we have to.

    A dict's subclass may be read-only, and a `__getattr__` may recurse on an empty instance.
    """
    if issubclass(cls, dict):
        return cls.__module__ != "collections"
    return any("__getattr__" in vars(base) for base in cls.__mro__)


def _is_global(function: types.FunctionType) -> bool:
    """Return whether to share `function`: it can be imported, or has no closure or defaults.

    Code may compare such a function by identity, so a copy could behave differently.
    """

    def member(owner: Any, name: str) -> Any:
        return getattr(owner, "__dict__", {}).get(name)

    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return True
    home: Any = sys.modules.get(function.__module__)
    paths = [function.__name__], function.__qualname__.split(".")
    return any(functools.reduce(member, path, home) is function for path in paths)


def _base_of(cls: type) -> Any:
    return next(base for base in (collections.OrderedDict, dict, object) if issubclass(cls, base))


def _same(value: Any) -> Any:
    return value


def _set(value: Any, attributes: dict[str, Any]) -> None:
    for name, item in attributes.items():
        setattr(value, name, item)


def _fill(value: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    """Give a blank object its attributes and items, without running any of its class's code."""
    attributes, items = state
    is_tensor = isinstance(value, Tensor)
    object.__setattr__(value, "__dict__", attributes | vars(value) if is_tensor else attributes)
    for key, item in items:
        _base_of(type(value)).__setitem__(value, key, item)
