"""How Python's own containers, dataclasses and outputs are taken apart and rebuilt.

No constructor runs: their signatures differ, and a `__post_init__` would do its work twice.
torch.compile traces this file.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

from modelkit._torch.graphs import called_not_traced

Values = dict[Any, Any]
ATOMS = (type(None), bool, int, float, str, bytes)


class Holds(Enum):
    """What a container knows about one of its values, where the usual rules would misread it."""

    SAMPLES = auto()
    """It is a list with one item for each sample."""
    CONSTANT = auto()
    STATE = auto()
    """Only the tensors with a dimension hold samples, as in a cache. All else is constant."""
    METADATA = auto()
    """It was collated from the metadata of `MetaTensor`s. Dtypes may differ between batches."""


class Container:
    """An object seen as its items and its attributes. This base class has attributes only.

    `__init__` and `rebuild` serve every call. The rest serves those that cut or join samples.
    """

    has_identity = False
    """Its owner may count on changing it in place, so rebuild it only if a tensor is replaced."""
    is_batch = False
    """Its class shows that it can hold a whole batch, whatever is in it."""
    holds_one_sample = False
    """Its class shows that it is no batch."""
    is_output = False
    """It is a model's output, so a tuple of tensors in it has an item for each layer or step."""
    is_always_rebuilt = False
    """Copy this container for each part of a batch, even if nothing in it changes."""
    declared: Mapping[str, Mapping[str, Any]] | None = None
    """The options that its class declares: for each option, each pattern with its value."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.items: Values = {}
        self.attributes: Values = attributes_of(data)

    def rebuild(self, items: Values, attributes: Values) -> Any:
        """A new object of the same type that holds these values."""
        base: Any = SimpleNamespace if isinstance(self.data, SimpleNamespace) else object
        return with_attributes(base.__new__(type(self.data)), self.data, attributes)

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        """Adapt the containers of all batches, this one first, so that their values line up.

        If that cannot be done, raise a `ValueError` that starts with `name`. `cuts` is true if
        samples will be taken out, and false if the batches are only joined.
        """

    def holds(self, key: Any, value: Any) -> Holds | None:
        """What it knows about one of its items or attributes, if anything."""
        is_attribute = isinstance(self.data, Mapping) and key in self.attributes
        is_private = is_attribute and str(key).startswith("_")
        return Holds.STATE if is_private and not isinstance(value, (list, tuple)) else None

    def rows_are_not_samples(self, key: Any) -> bool:
        """Whether this value's rows are not samples, but are right when joined end to end."""
        return False


Opener = Callable[[Any], Container | None]


class OutputContainer(Container):
    """A `ModelOutput`, whose methods call this package. Its items include fields that are None."""

    is_batch = is_output = True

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
            # Joined batches may have more items than fit, and a deque would drop those.
            deque.__init__(new, values, data.maxlen and max(data.maxlen, len(values)))
        else:
            base: Any = list if isinstance(data, list) else set
            new = base.__new__(cls)
            base.__init__(new, values)
        return with_attributes(new, data, attributes)


class PackedContainer(SequenceContainer):
    """A `PackedSequence`. Its batch sizes are left out, because they must stay on the CPU."""

    is_batch = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        del self.items["batch_sizes"]

    def rebuild(self, items: Values, attributes: Values) -> Any:
        first = {"data": items["data"], "batch_sizes": self.data.batch_sizes}
        return super().rebuild({**first, **items}, attributes)

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        raise ValueError(
            f"{name} is a PackedSequence, whose rows are time steps and not samples. "
            "Unpack it with pad_packed_sequence(packed, batch_first=True)."
        )


class DictContainer(Container):
    """A dict of any class. Its own methods are bypassed, since they may raise or compute values."""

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
    """Whether writing to a mapping may change this list: it is private, or it lists keys."""
    return str(name).startswith("_") or all(isinstance(key, str) and key in data for key in value)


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
