"""Mappings that are no dicts, and other objects that keep their items in another container."""

from collections import ChainMap, UserDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from modelkit._tensors.equality import same_value
from modelkit._tensors.kinds.containers import (
    Container,
    DictContainer,
    Opener,
    SequenceContainer,
    Values,
    attributes_of,
    with_attributes,
)
from modelkit._tensors.walk import tensor_leaves


class WrapperContainer(Container):
    """An object whose items are those of one attribute, as a `UserDict`'s are those of `data`."""

    def __init__(self, data: Any, name: str, storage: Container) -> None:
        super().__init__(data)
        self.name, self.storage, self.items = name, storage, storage.items
        self.aliases = [key for key, value in self.attributes.items() if value is storage.data]
        for alias in self.aliases:
            del self.attributes[alias]

    def rebuild(self, items: Values, attributes: Values) -> Any:
        storage = self.storage.rebuild(items, self.storage.attributes)
        return super().rebuild({}, {**attributes, **dict.fromkeys(self.aliases, storage)})


class UserDictContainer(Container):
    """A `UserDict` whose `data` is a plain dict that it reads as it is."""

    def __init__(self, data: Any) -> None:
        self.data, self.attributes = data, attributes_of(data)
        self.items = self.attributes.pop("data")

    def rebuild(self, items: Values, attributes: Values) -> Any:
        new = object.__new__(type(self.data))
        return with_attributes(new, self.data, {**attributes, "data": items})


class ChainContainer(Container):
    """A `ChainMap`. A value that an earlier map hides counts as an attribute."""

    def __init__(self, data: Any, maps: list[Container]) -> None:
        super().__init__(data)
        del self.attributes["maps"]
        self.maps = maps
        for index, layer in enumerate(maps):
            for key, value in layer.items.items():
                if key in self.items:
                    self.attributes["maps", index, key] = value
                else:
                    self.items[key] = value

    def rebuild(self, items: Values, attributes: Values) -> Any:
        attributes, maps = dict(attributes), []
        for index, layer in enumerate(self.maps):
            values = {key: attributes.pop(("maps", index, key), items[key]) for key in layer.items}
            maps.append(layer.rebuild(values, layer.attributes))
        return super().rebuild({}, {**attributes, "maps": maps})


class OpaqueContainer(Container):
    """A mapping whose values are not among its attributes. Only its constructor can rebuild it."""

    def __init__(self, data: Any, items: Values) -> None:
        self.data, self.items, self.attributes = data, items, {}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        problem = f"Cannot rebuild a {type(self.data).__name__}:"
        try:
            new = type(self.data)(dict(items))
            is_faithful = all(_is_unchanged(new[key], value) for key, value in items.items())
        except Exception as error:
            raise TypeError(
                f"{problem} its tensors are not among its attributes, and it cannot be built from "
                "a dict. Pass dict(mapping) instead."
            ) from error
        if not is_faithful:
            raise TypeError(
                f"{problem} it computes its values, and would compute them again from the "
                "results. Pass dict(mapping) instead."
            )
        return new


def _is_unchanged(read: Any, written: Any) -> bool:
    # The values of a tensor are not compared, because a non-blocking move may still be filling it.
    return read is written if isinstance(written, Tensor) else same_value(read, written)


def is_plain_user_dict(data: Any) -> bool:
    """Whether `data[key]` is known to be `data.data[key]`, and no other attribute is that dict."""
    if not (isinstance(data, UserDict) and type(data.data) is dict):
        return False
    getter: Any = type(data).__getitem__
    if getter is not UserDict.__getitem__ and not getter.__module__.startswith("transformers."):
        return False
    return [value is data.data for value in data.__dict__.values()].count(True) == 1


def open_user_list(data: Any) -> Container:
    return WrapperContainer(data, "data", SequenceContainer(data.data))


def open_mapping(data: Any, opener: Opener) -> Container:
    """Find out where a mapping keeps its values. Each value is read once at most."""
    if isinstance(data, dict):
        return DictContainer(data)
    if is_plain_user_dict(data):
        return UserDictContainer(data)
    if isinstance(data, ChainMap):
        maps = [_open_layer(layer, opener) for layer in data.maps]
        return ChainContainer(data, maps)
    items = dict(data.items())
    for name, value in attributes_of(data).items():
        if isinstance(value, (dict, MappingProxyType)) and value.keys() == items.keys():
            storage = open_mapping(value, opener)
            if all(storage.items[key] is item for key, item in items.items()):
                return WrapperContainer(data, name, storage)
    return Container(data) if _stores_a_tensor(data, opener) else OpaqueContainer(data, items)


def _open_layer(layer: Any, opener: Opener) -> Container:
    """One map of a `ChainMap`. If its items cannot be set one by one, it becomes a dict."""
    opened = open_mapping(layer, opener)
    return opened if opened.items or not layer else DictContainer(dict(layer))


def _stores_a_tensor(mapping: Any, opener: Opener) -> bool:
    """Whether a mapping's attributes hold a tensor, at any depth.

    Nested mappings are searched by their attributes too, so that no custom `__getitem__` runs.
    """
    seen = {id(mapping)}

    def open_stored(value: Any) -> Container | None:
        if id(value) in seen:
            return None
        seen.add(id(value))
        if isinstance(value, MappingProxyType):
            return DictContainer(dict(value))
        is_stored = isinstance(value, dict) or not isinstance(value, Mapping)
        return opener(value) if is_stored else Container(value)

    return bool(tensor_leaves(attributes_of(mapping), open_stored))
