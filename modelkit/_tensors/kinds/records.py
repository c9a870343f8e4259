"""attrs and pydantic records, and classes that are registered with torch's pytree."""

from collections.abc import Sequence
from typing import Any

from modelkit._tensors.kinds.containers import Container, Holds, Values
from modelkit._torch.graphs import pytree_node


class RecordContainer(Container):
    """An attrs record. Its validators and converters do not run again."""

    has_identity = True


class PydanticContainer(RecordContainer):
    """A pydantic model. It keeps its extra and its private values in a dict each."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.given = self.attributes.pop("__pydantic_fields_set__", None)
        self.dicts: dict[str, Values] = {}
        for slot in "__pydantic_extra__", "__pydantic_private__":
            if self.attributes.get(slot) is not None:
                self.dicts[slot] = self.attributes.pop(slot)
                self.items.update(self.dicts[slot])

    def rebuild(self, items: Values, attributes: Values) -> Any:
        own: Values = {slot: {key: items[key] for key in old} for slot, old in self.dicts.items()}
        if self.given is not None:
            own["__pydantic_fields_set__"] = set(self.given)
        return super().rebuild({}, {**attributes, **own})


class PytreeContainer(RecordContainer):
    """Its items are what its flatten function gives, by position if that gives no keys."""

    def __init__(self, data: Any) -> None:
        self.data, self.node, self.attributes = data, pytree_node(type(data)), {}
        if self.node.flatten_with_keys_fn is None:
            values, self.context = self.node.flatten_fn(data)
            self.items = dict(enumerate(values))
        else:
            pairs, self.context = self.node.flatten_with_keys_fn(data)
            self.items = {_plain_key(key): value for key, value in pairs}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        return self.node.unflatten_fn(list(items.values()), self.context)

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        for batch in batches:
            # As a constant, it has to be equal in the batches that are joined.
            batch.attributes["pytree_context"] = getattr(batch, "context", None)

    def holds(self, key: Any, value: Any) -> Holds | None:
        return Holds.CONSTANT if key in self.attributes else None


def _plain_key(key: Any) -> Any:
    """The name, key or position in one of pytree's three kinds of key."""
    return getattr(key, "name", getattr(key, "key", getattr(key, "idx", key)))
