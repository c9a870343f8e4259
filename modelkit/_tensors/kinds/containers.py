"""How Python's own containers, dataclasses and outputs are taken apart and rebuilt.

No constructor runs: their signatures differ, and a `__post_init__` would do its work twice.
torch.compile traces this file.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import repeat
from operator import attrgetter, countOf, is_, itemgetter
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

from modelkit._torch.graphs import called_not_traced

Values = dict[Any, Any]
Columns = dict[Any, Sequence[Any]]
"""For each key, its value in each of several containers."""


class Inside(Enum):
    """What a container knows about a value of its own, for calls that cut or join samples."""

    DATA = auto()
    """Nothing. Where the lengths of a list fit two readings, the user is warned."""
    KNOWN = auto()
    """The usual reading of a list is the right one, as for a tokenizer's lists of ids."""
    SAMPLES = auto()
    """It is a list with one item for each sample."""
    METADATA = auto()
    """It was collated from a `MetaTensor`'s metadata. It is never padded, and dtypes may differ."""
    STATE = auto()
    """Only its tensors with a dimension hold samples, as in a distribution or a cache."""
    BOOKKEEPING = auto()
    """It is a constant unless it holds an array."""
    CONSTANT = auto()


class Container:
    """An object seen as its items and its attributes. This base class has attributes only.

    `__init__` and `rebuild` serve every call. The rest serves those that cut or join samples.
    """

    has_identity = False
    """Whether its owner may count on changing it in place. It is rebuilt only for new tensors."""
    is_batch = False
    """Whether its class shows that it holds a batch, and not one sample."""
    declared: Mapping[str, Mapping[str, Any]] | None = None
    """The options that its class declares: for each option, each pattern with its value."""
    is_always_rebuilt = False
    """Whether a batch needs its own, even if it holds nothing but constants."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.items: Values = {}
        self.attributes: Values = attributes_of(data)

    def rebuild(self, items: Values, attributes: Values) -> Any:
        """A new object of the same type that holds these values."""
        base: Any = SimpleNamespace if isinstance(self.data, SimpleNamespace) else object
        return with_attributes(base.__new__(type(self.data)), self.data, attributes)

    def columns(self, alike: Sequence[Any]) -> tuple[Columns, Columns] | None:
        """A short cut to the items and attributes of many objects of this one's type.

        None means that each object has to be opened.
        """
        return None

    def as_batch(self, name: str, cuts: bool) -> None:
        """Give each sample a row of all that describes it, or raise if that cannot be done.

        `name` is for the error. `cuts` tells if samples are to be taken out, or only joined.
        """

    def align(self, name: str, batches: Sequence[Any]) -> str | None:
        """Make the containers of all batches, this one first, fit together. Return any warning."""
        return None

    def inside(self, key: Any, value: Any) -> Inside | None:
        """What it knows about one of its items or attributes, if anything."""
        is_own = key in self.attributes and _is_bookkeeping(self.data, key, value)
        return Inside.BOOKKEEPING if is_own else None

    def check(self, batches: Sequence[Any], rows: Iterable[Any]) -> None:
        """Raise if `rows`, the fields within it that hold samples, show that it is no batch."""


class OutputContainer(Container):
    """A `ModelOutput`, whose methods call this package. Its items include fields that are None."""

    def __init__(self, data: Any) -> None:
        cls = type(data)
        self.data, self.attributes, self.declared = data, {}, cls.__modelkit_options__
        self.items = {name: getattr(data, name) for name in cls.__modelkit_layout__.fields}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        cls = type(self.data)
        output: Any = dict.__new__(cls)
        for name, value in items.items():
            if value is not None or name not in cls.__modelkit_layout__.optional:
                object.__setattr__(output, name, value)
                dict.__setitem__(output, name, value)
        return output

    def columns(self, alike: Sequence[Any]) -> tuple[Columns, Columns]:
        return {name: list(map(attrgetter(name), alike)) for name in self.items}, {}


class SequenceContainer(Container):
    """A list, tuple, deque or set. Its keys are positions, or a named tuple's field names."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        cls = type(data)
        names: Any = ()
        if isinstance(data, tuple) and cls is not tuple:
            names = cls.__match_args__ if hasattr(cls, "n_fields") else getattr(cls, "_fields", ())
        for index, item in enumerate(data):
            self.items[names[index] if len(names) == len(data) else index] = item

    def rebuild(self, items: Values, attributes: Values) -> Any:
        data, cls, values = self.data, type(self.data), list(items.values())
        if cls in (list, tuple, set, frozenset):
            return cls(values)
        new: Any
        if isinstance(data, tuple):
            # torch's own return types, such as that of max, are written in C.
            new = cls(values) if hasattr(cls, "n_fields") else tuple.__new__(cls, values)
        elif isinstance(data, frozenset):
            new = frozenset.__new__(cls, values)
        elif isinstance(data, deque):
            new = deque.__new__(cls)
            deque.__init__(new, values, data.maxlen)
        else:
            base: Any = list if isinstance(data, list) else set
            new = base.__new__(cls)
            base.__init__(new, values)
        return with_attributes(new, data, attributes)

    def columns(self, alike: Sequence[Any]) -> tuple[Columns, Columns] | None:
        cls = type(self.data)
        if (
            cls.__dictoffset__
            or _slots(cls)
            or countOf(map(len, alike), len(self.items)) < len(alike)
        ):
            return None
        return {key: list(map(itemgetter(i), alike)) for i, key in enumerate(self.items)}, {}


class PackedContainer(SequenceContainer):
    """A `PackedSequence`. Its batch sizes are left out, because they must stay on the CPU."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        del self.items["batch_sizes"]

    def rebuild(self, items: Values, attributes: Values) -> Any:
        first = {"data": items["data"], "batch_sizes": self.data.batch_sizes}
        return super().rebuild({**first, **items}, attributes)

    def columns(self, alike: Sequence[Any]) -> None:
        return None

    def as_batch(self, name: str, cuts: bool) -> None:
        raise ValueError(
            f"{name} is a PackedSequence, whose rows are time steps and not samples. "
            "Unpack it with pad_packed_sequence(packed, batch_first=True)."
        )


class DictContainer(Container):
    """A dict of any class, read and written past its own methods, which may refuse or compute."""

    def __init__(self, data: Any) -> None:
        self.base: Any = OrderedDict if isinstance(data, OrderedDict) else dict
        self.data, self.items, self.attributes = data, {}, {}
        for key, value in self.base.items(data):
            self.items[key] = value
        # Other libraries' outputs hold each value twice, as an item and as an attribute.
        self.mirrored: list[str] = []
        for name, value in attributes_of(data).items():
            if name in self.items and self.items[name] is value:
                self.mirrored.append(name)
            else:
                self.attributes[name] = value

    def rebuild(self, items: Values, attributes: Values) -> Any:
        data, cls = self.data, type(self.data)
        if cls is dict:
            return dict(items)
        # Under torch.compile, OrderedDict.__new__ ignores a subclass.
        new: Any = OrderedDict() if cls is OrderedDict else dict.__new__(cls)
        for key, value in items.items():
            self.base.__setitem__(new, key, value)
        if isinstance(data, defaultdict):
            new.default_factory = data.default_factory
        if self.mirrored and cls.__dictoffset__ and data.__dict__ is data:
            object.__setattr__(new, "__dict__", new)
            return new
        values = dict(attributes)
        for name in self.mirrored:
            values[name] = items[name]
        return with_attributes(new, data, values)

    def columns(self, alike: Sequence[Any]) -> tuple[Columns, Columns] | None:
        items = dict_columns(alike, self.items)
        if items is None or type(self.data) is dict:
            return None if items is None else (items, {})
        attributes = attribute_columns(alike)
        if attributes is None:
            return None
        for name in self.mirrored:
            if not all(map(is_, attributes.pop(name), items[name])):
                return None
        return items, attributes


def attributes_of(data: Any) -> Values:
    """What is in an object's `__dict__` and its slots, but for a mapping's link to its parent."""
    found = _stored_attributes(data)
    for name in found:
        if type(name) is str and name.endswith("_parent"):
            return {key: value for key, value in found.items() if not _is_parent_link(data, key)}
    return found


def with_attributes(new: Any, old: Any, attributes: Values) -> Any:
    """Give `new` these attributes, and for the rest those of `old`."""
    stored = _stored_attributes(old)
    for name, value in {**stored, **attributes}.items():
        is_shared = type(value) in (dict, list, set) and stored.get(name) is value
        if is_shared and isinstance(old, Mapping):
            is_item = isinstance(old, dict) and dict.get(old, name) is value
            # A mapping's writes may go to such an attribute, and must not reach the old mapping.
            is_written = type(value) is not list or _is_bookkeeping(old, name, value)
            if is_written and not is_item and not _is_parent_link(old, name):
                value = value.copy()
        object.__setattr__(new, name, value)
    return new


def _is_bookkeeping(data: Any, name: Any, value: Any) -> bool:
    """Whether an attribute is a mapping's record of itself: private, or a list of its keys."""
    if not isinstance(data, Mapping):
        return False
    if str(name).startswith("_"):
        return True
    return type(value) is list and all(isinstance(key, str) and key in data for key in value)


def _is_parent_link(data: Any, name: Any) -> bool:
    is_private = isinstance(name, str) and name.startswith("_")
    return is_private and name.endswith("_parent") and isinstance(data, Mapping)


def _stored_attributes(data: Any) -> Values:
    cls = type(data)
    # The compiler cannot read an OrderedDict's attributes. Only a state dict is known to have any.
    if cls is dict or (cls is OrderedDict and torch.compiler.is_compiling()):
        return {}
    found = dict(data.__dict__) if cls.__dictoffset__ else {}
    for name in _slots(cls):
        if hasattr(data, name):
            found[name] = getattr(data, name)
    return found


@called_not_traced
def _slots(cls: type) -> tuple[str, ...]:
    return _find_slots(cls)


@lru_cache(maxsize=256)
def _find_slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in base.__dict__
        for name, member in base.__dict__.items()
        if isinstance(member, MemberDescriptorType)
    )


def dict_columns(dicts: Sequence[Any], first: Values) -> Columns | None:
    """The columns of dicts of one type, if they all have the keys of the first and no other."""
    try:
        # A subclass's own __getitem__ may compute its values, and a defaultdict's would add one.
        if type(dicts[0]) is dict:
            columns: Columns = {key: list(map(itemgetter(key), dicts)) for key in first}
        else:
            columns = {key: list(map(dict.get, dicts, repeat(key))) for key in first}
            # A missing key reads as None here. Where the value is None, check that the key exists.
            for key in (key for key, value in first.items() if value is None):
                if not all(map(dict.__contains__, dicts, repeat(key))):
                    return None
    except KeyError:
        return None
    return columns if countOf(map(len, dicts), len(first)) == len(dicts) else None


def attribute_columns(alike: Sequence[Any]) -> Columns | None:
    """The columns of the attributes of objects of one type, if their `__dict__` tells it all."""
    first = alike[0]
    if not type(first).__dictoffset__ or _slots(type(first)):
        return None
    columns = dict_columns(list(map(attrgetter("__dict__"), alike)), first.__dict__)
    return columns and {name: columns[name] for name in attributes_of(first)}
