"""Take simulated tensors back out of the caches and globals in which a model has left them.

The sandbox copies only what the model refers to. Its code can also reach a `functools.cache`, a
global or a class attribute, and a later real pass would find a tensor without data there.
"""

import contextlib
import functools
import gc
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from modelkit._torch.fakes import is_fake
from modelkit.amp._debug.audit.ledger import Allocation
from modelkit.amp._debug.audit.measure import Bench

_CODE = type, types.FunctionType, types.ModuleType
_CACHE = type(functools.cache(len))


@contextlib.contextmanager
def leaving_no_fakes(bench: Bench) -> Iterator[None]:
    """On exit, remove the simulated tensors that the model has stored in caches and globals.

    Raise a RuntimeError if one cannot be removed. On a real device, do nothing.
    """
    if not bench.is_simulated:
        yield
        return
    before = [(holder, _contents(holder)) for holder in _holders(bench.model)]
    try:
        yield
    finally:
        if _fakes(bench):
            for holder, contents in before:
                _restore(holder, contents)
        for cache in gc.get_objects() if _fakes(bench) else ():
            if type(cache) is _CACHE and _holds_fake(cache):
                cache.cache_clear()
    if _fakes(bench):
        gc.collect()
    if left := _fakes(bench):
        raise RuntimeError(
            f"A simulated tensor of {bench.describe(left[0].place)} is now stored where the "
            "audit cannot take it back. Clear that store before you run the model, since the "
            "tensor has no data. To audit this model, leave simulate out."
        )


def _fakes(bench: Bench) -> list[Allocation]:
    """The simulated tensors that still exist."""
    return [made for storage, made in bench.allocations.items() if storage.device.type == "meta"]


def _holders(model: nn.Module) -> list[Any]:
    """The model's classes, the globals of its files and of what those import, and their caches."""
    modules = list(model.modules())
    classes = {base for module in modules for base in type(module).__mro__}
    files = _files_of([*classes, *_near(map(vars, modules), 3)])
    files |= _files_of([value for file in files for value in vars(file).values()])
    classes = {cls for cls in classes if sys.modules.get(cls.__module__) in files}
    values = [value for owner in (*files, *classes) for value in vars(owner).values()]
    # A decorator may keep its cache in a closure.
    values += _near([f.__closure__ for f in values if type(f) is types.FunctionType], 2)
    containers = {id(value): value for value in values if issubclass(type(value), (dict, list))}
    return [*classes, *map(vars, files), *containers.values()]


def _near(values: Iterable[Any], depth: int) -> list[Any]:
    """The values, and what they refer to within so many steps. Code and modules are not entered."""
    found = level = list(values)
    for _ in range(depth):
        level = [value for value in level if not issubclass(type(value), (*_CODE, nn.Module))]
        level = list({id(part): part for part in gc.get_referents(*level)}.values())
        found = found + level
    return found


def _files_of(values: list[Any]) -> set[types.ModuleType]:
    """The Python modules that are among the values or define one, but for torch's and Python's."""
    code = [value for value in values if issubclass(type(value), _CODE)]
    names = {c.__name__ if isinstance(c, types.ModuleType) else c.__module__ for c in code}
    skipped = {"torch", "modelkit", *sys.stdlib_module_names}
    return {sys.modules[n] for n in names & sys.modules.keys() if n.split(".")[0] not in skipped}


def _contents(holder: Any) -> dict[Any, Any]:
    """A shallow copy that runs none of the holder's own code."""
    if isinstance(holder, list):
        return dict(enumerate(list.__iter__(holder)))
    return dict(vars(holder) if isinstance(holder, type) else dict.items(holder))


def _restore(holder: Any, before: dict[Any, Any]) -> None:
    """Give each entry that has gained a fake tensor its earlier value, or remove it."""
    now = _contents(holder)
    for key in [key for key in now if now[key] is not before.get(key) and _holds_fake(now[key])]:
        if isinstance(holder, list):
            holder[:] = before.values()
        elif key in before:
            (setattr if isinstance(holder, type) else operator.setitem)(holder, key, before[key])
        else:
            (delattr if isinstance(holder, type) else operator.delitem)(holder, key)


def _holds_fake(value: Any) -> bool:
    return any(is_fake(part) for part in _near([value], 4) if issubclass(type(part), Tensor))
