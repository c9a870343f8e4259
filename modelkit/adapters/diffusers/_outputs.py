"""Methods for `BaseOutput` that let it be rebuilt, copied and updated as any mapping is."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterator, Mapping
from typing import Any

from modelkit._output.data_parallel import check_no_string_was_lost
from modelkit._torch.graphs import called_not_traced

# Each class whose `__init__` we replaced -> the original, or None if it inherited one.
_original_inits: dict[type, Any] = {}
_PAIRS = (list, tuple, Iterator, ItemsView)


def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A class that is defined after patch() gets its `__init__` from `@dataclass`, which runs after
    # `__init_subclass__`. So the `__init__` is replaced here, when an instance is first built from
    # a mapping or pairs.
    if len(args) == 1 and not kwargs and isinstance(args[0], (Mapping, *_PAIRS)):
        _replace_init(cls)
    # OrderedDict.__new__ is this same function, but under that name torch.compile would build a
    # plain OrderedDict.
    return dict.__new__(cls)


@called_not_traced
def _replace_init(cls: Any) -> bool:
    """Make the dataclass's `__init__` accept a mapping or pairs, unless it already does.

    It always returns True, because the compiler needs a constant from a function that it calls
    without tracing.
    """
    if cls not in _original_inits and dataclasses.is_dataclass(cls):
        owner: Any = cls
        own = vars(owner).get("__init__")
        _original_inits.setdefault(owner, own)
        owner.__init__ = _accepting_items(owner, owner.__init__)
    return True


def restore_inits() -> None:
    """Give every class its own `__init__` back."""
    while _original_inits:
        cls, init = _original_inits.popitem()
        if init is None:
            delattr(cls, "__init__")
        else:
            type.__setattr__(cls, "__init__", init)


def _accepting_items(cls: Any, init: Callable[..., None]) -> Callable[..., None]:
    fields = [field for field in dataclasses.fields(cls) if field.init]
    names = tuple(field.name for field in fields)
    # A mapping made from an output lacks the fields that were None, even required ones. Those are
    # passed as None below.
    required = tuple(
        field.name
        for field in fields
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    )

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        source = items = None
        if len(args) == 1 and not kwargs:
            source = given = args[0]
            if is_iterator := isinstance(given, Iterator):
                given = list(given)
                args = (iter(given),)
            items = _read_items(given, names, may_be_empty=is_iterator)
        if items is None:
            init(self, *args, **kwargs)
            return
        check_no_string_was_lost(self, source, items)
        known = {name: items[name] for name in names if name in items}
        init(self, **{**dict.fromkeys(required), **known})
        for key, value in items.items():
            if key not in names:
                self[key] = value

    return __init__


def _read_items(given: Any, names: tuple[str, ...], *, may_be_empty: bool) -> dict[Any, Any] | None:
    """The fields that `given` holds, or None if it is itself the first field's value."""
    if isinstance(given, Mapping):
        items, may_be_empty = dict(given.items()), True
    elif isinstance(given, _PAIRS) and all(_is_pair(pair) for pair in given):
        items = {pair[0]: pair[1] for pair in given}
    else:
        return None
    return items if any(name in items for name in names) or (may_be_empty and not items) else None


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[0], str)


def set_attribute(self: Any, name: str, value: Any) -> None:
    # During `__init__` there are no keys to update: `__post_init__` makes them afterwards.
    is_constructed = len(self) > 0 or name in self.__dict__
    object.__setattr__(self, name, value)
    if not is_constructed:
        return
    fields = list(getattr(self, "__dataclass_fields__", ()))
    if name in self:
        if value is None:
            OrderedDict.__delitem__(self, name)
        else:
            OrderedDict.__setitem__(self, name, value)
    elif name in fields and value is not None:
        OrderedDict.__setitem__(self, name, value)
        # Indexing and `to_tuple` go by the order of the keys.
        for later in fields[fields.index(name) + 1 :]:
            if later in self:
                self.move_to_end(later)


def update(self: Any, other: Any = (), /, **values: Any) -> None:
    for key, value in dict(other, **values).items():
        if key in getattr(self, "__dataclass_fields__", ()):
            setattr(self, key, value)
        else:
            self[key] = value


def copy(self: Any) -> Any:
    twin = dict.__new__(type(self))
    for key, value in self.items():
        OrderedDict.__setitem__(twin, key, value)
    twin.__dict__.update(self.__dict__)
    return twin


METHODS = {
    "__new__": staticmethod(new),
    "__setattr__": set_attribute,
    "__copy__": copy,
    "copy": copy,
    "update": update,
}
