"""Unpickle with torch's weights-only reader, and leave out the objects that it does not allow.

Each class or function that the file names, and torch does not allow, is replaced by an inert
stand-in. Nothing of that name is imported or called.
"""

import _compat_pickle
import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage, serialization

from modelkit._torch.unpickling import unpickle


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
    """The stand-in for an object that is neither a list nor a dict.

    It inherits from Tensor because the object may be of a tensor subclass, which torch builds
    without calling the class.
    """

    def __new__(cls, *args: object) -> Any:
        # A nested class is stored as getattr(Outer, "Inner"), whose result is then called.
        return cls if cls.stands_for == "builtins.getattr" else torch.empty(0).as_subclass(cls)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{cls.stands_for} was left out of the checkpoint")


class _List(_StandIn, list[Any]):  # type: ignore[misc]
    pass


class _PlainList(_StandIn):
    """The stand-in for a list without attributes. It makes a plain list that starts with a marker.

    The unpickler of older versions of torch refuses to append to a subclass of list.
    """

    def __new__(cls, *args: object) -> Any:
        return [object.__new__(cls)]


class _Dict(_StandIn):
    """The stand-in for a dict. It makes an OrderedDict that records the class that was left out.

    torch's unpickler refuses to set items on other subclasses of dict. The items are kept, since
    the weights may be among them.
    """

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


def unpickle_leaving_out(
    stream: IO[bytes], storage_for: Callable[[str, int], UntypedStorage]
) -> Any:
    start = stream.tell()

    def rewound() -> IO[bytes]:
        stream.seek(start)
        return stream

    with contextlib.suppress(Exception):
        return unpickle(stream, storage_for)
    stand_ins, trusted = _stand_ins_for(rewound()), _trusted_by_user()
    with contextlib.suppress(Exception):
        return unpickle(rewound(), storage_for, stand_ins | trusted)
    # A class that the user trusts can fail on a stand-in, or be listed without another class that
    # it needs, as NumPy's tend to be. Then the user's classes are left out too.
    return unpickle(rewound(), storage_for, stand_ins)


def _trusted_by_user() -> dict[str, Any]:
    pairs = (
        item if isinstance(item, tuple) else (item, f"{item.__module__}.{item.__qualname__}")
        for item in serialization.get_safe_globals()
    )
    return {name: value for value, name in pairs}


def _stand_ins_for(stream: IO[bytes]) -> dict[str, type]:
    """Make a stand-in class for each class or function that a pickle names.

    For a name that torch allows by default, its unpickler uses the real object instead.
    """
    uses: dict[str, set[str]] = {}
    # If the pickle is broken, torch's reader stops at the same place and says why.
    with contextlib.suppress(Exception):
        _Survey(stream, uses).load()

    def kind(use: set[str]) -> type:
        if "append" in use:
            return _List if "state" in use else _PlainList
        return _Dict if "setitem" in use else _Object

    return {
        name: type(name, (kind(use),), {"stands_for": name, "__module__": "left_out"})
        for name, use in uses.items()
    }


class _Recorder:
    """Takes the place of an object in a `_Survey`, and notes how the pickle fills it."""

    name: str
    use: set[str]

    def __new__(cls, *args: object) -> Any:
        return cls if cls.name == "builtins.getattr" else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.use.add("state")

    def __setitem__(self, key: object, value: object) -> None:
        self.use.add("setitem")

    def append(self, item: object) -> None:
        self.use.add("append")


class _Survey(pickle.Unpickler):
    """Lists the classes and functions that a pickle names, and how it fills their instances.

    It imports and calls none of them.
    """

    def __init__(self, file: Any, uses: dict[str, set[str]]) -> None:
        super().__init__(file, encoding="latin1")
        self._uses = uses

    def find_class(self, module: str, name: str) -> type:
        # The protocol that torch uses has Python 2's names, and its reader translates some of them.
        default = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        modern = ".".join(_compat_pickle.NAME_MAPPING.get((module, name), default))
        use = self._uses[f"{module}.{name}"] = self._uses.setdefault(modern, set())
        return type(name, (_Recorder,), {"name": modern, "use": use})

    def persistent_load(self, pid: object) -> None:
        return None
