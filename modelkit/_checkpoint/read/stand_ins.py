"""Read a `torch.save` file with torch's weights-only reader, and leave other objects out.

Each class or function that the file names, and torch does not allow, is put on torch's allowlist
as an inert stand-in for the time of the read. Nothing of that name is imported or called.
"""

import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, serialization

# torch has one allowlist for the whole process.
_lock = threading.Lock()


class _StandIn:
    """Takes any arguments and any state, and keeps none."""

    stands_for: str
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{self.stands_for}>"


class _Object(_StandIn, Tensor):  # type: ignore[misc]
    """It is a tensor because the name may be a tensor subclass's, which torch builds itself."""

    def __new__(cls, *args: object) -> Any:
        # A nested class is stored as getattr(Outer, "Inner"), whose result is then called.
        return cls if cls.stands_for == "builtins.getattr" else torch.empty(0).as_subclass(cls)

    def __setitem__(self, key: object, value: object) -> None:
        # torch 2.7 sets items on any object. Complain as later versions do, which `_amend` reads.
        raise pickle.UnpicklingError(f"Can only SETITEM for dict, but got {type(self)}")

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{cls.stands_for} was left out of the checkpoint")


class _List(_StandIn, list[Any]):  # type: ignore[misc]
    pass


class _PlainList(_StandIn):
    """For the versions of torch that append to no subclass of list."""

    def __new__(cls, *args: object) -> Any:
        return [object.__new__(cls)]


class _Dict(_StandIn):
    """torch fills no subclass of dict. The items are kept, since the weights may be among them."""

    def __new__(cls, *args: object) -> Any:
        items: OrderedDict[Any, Any] = OrderedDict()
        vars(items)["stands_for"] = cls.stands_for
        return items


def stands_for(value: object) -> str | None:
    """The name of the class that was left out, if `value` took the place of its instance."""
    is_stand_in = isinstance(value, _StandIn) or type(value) is OrderedDict
    if is_stand_in or (isinstance(value, type) and issubclass(value, _StandIn)):
        return getattr(value, "stands_for", None)
    return None


def left_out(value: object) -> Iterator[str]:
    """The names of all that was left out of `value`, at any depth."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if name := stands_for(item):
            yield name
        elif isinstance(item, Mapping):
            stack += [*item, *item.values()] if isinstance(item, dict) else []
        elif isinstance(item, (list, tuple, set)):
            stack += item
        elif not isinstance(item, type) and (attributes := getattr(item, "__dict__", None)):
            # A plain tensor's attributes are not loaded. A quantised one's are its data.
            is_data = not isinstance(item, Tensor) or hasattr(item, "__tensor_flatten__")
            stack += attributes.values() if is_data else []


def load(path: Path) -> object:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol|.* like a TorchScript archive")
        allowed = serialization.get_safe_globals()
        try:
            return _load_with_stand_ins(path)
        except Exception:
            if not allowed:
                raise
        # A class on the user's allowlist can choke on a stand-in, or be listed without a class
        # that it needs, as NumPy's tend to be. Then those are left out too.
        serialization.clear_safe_globals()
        try:
            return _load_with_stand_ins(path)
        finally:
            serialization.add_safe_globals(allowed)


def _load_with_stand_ins(path: Path) -> object:
    is_zip = zipfile.is_zipfile(path)
    names = serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    stand_ins = {name: _define(name, _Object) for name in names}
    while True:
        allowed: list[Callable[..., Any] | tuple[Callable[..., Any], str]]
        allowed = [(cls, name) for name, cls in stand_ins.items()]
        try:
            with serialization.safe_globals(allowed), path.open("rb") as file:
                # Mapping keeps an optimiser's state, which is never touched, out of memory. It
                # takes a path, but torch hands any path with this suffix to safetensors.
                is_mapped = is_zip and path.suffix != ".safetensors"
                return torch.load(
                    path if is_mapped else file, "cpu", weights_only=True, mmap=is_mapped
                )
        except pickle.UnpicklingError as error:
            if not _amend(stand_ins, str(error)):
                raise


def _define(name: str, kind: type[_StandIn]) -> type:
    return type(name, (kind,), {"stands_for": name, "__module__": "left_out"})


def _amend(stand_ins: dict[str, type], complaint: str) -> bool:
    """Add or replace the stand-in that torch's reader stopped at. False if none would help."""
    # torch cannot list the names in a file of its old format, so they turn up one by one.
    if unknown := re.search(r"GLOBAL (\S+) was not an allowed global", complaint):
        name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
        is_new = name not in stand_ins
        stand_ins[name] = _define(name, _Object)
        return is_new
    # Only the reader finds out that a name is a container's, when it comes to fill it.
    for name, cls in stand_ins.items():
        if f"but got {cls}" in complaint and issubclass(cls, (_Object, _List)):
            as_list = _List if issubclass(cls, _Object) else _PlainList
            stand_ins[name] = _define(name, _Dict if "SETITEM" in complaint else as_list)
            return True
    return False
