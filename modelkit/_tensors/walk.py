"""The one walk through nested containers, which replaces or lists the values in them.

It opens dicts, lists and tuples itself, and asks an opener about anything else. The usual opener
is `open_container` in `kinds/table.py`.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

from torch import Tensor

from modelkit._tensors.kinds.containers import ATOMS, Opener

Keys = tuple[Any, ...]
"""The keys that lead from the data to one of its values."""

# Each level takes one or two of Python's 1,000 stack frames.
MAX_DEPTH = 350
# Data that contains itself goes on for ever, so it is enough to look for that below this depth.
_SHALLOW = 16


def leaves(data: object, opener: Opener) -> list[tuple[Keys, Any]]:
    """Each tensor or other object that `opener` does not open, after the keys that lead to it."""
    lister = _Lister(opener)
    lister.visit(data)
    return lister.found


def tensor_leaves(data: object, opener: Opener) -> list[Tensor]:
    return [leaf for _, leaf in leaves(data, opener) if isinstance(leaf, Tensor)]


def name_below(name: str, key: Any) -> str:
    """The dotted name of what lies under `key` in the container called `name`."""
    if isinstance(key, tuple):
        for part in key:
            name = name_below(name, part)
        return name
    if isinstance(key, Enum):
        key = key.value if isinstance(key, str) else key.name
    if not isinstance(key, (str, int)):
        key = "".join(c if c.isalnum() or c in "._-" else "_" for c in str(key))
    return f"{name}.{key}" if name else f"{key}"


def check_nesting(data: object, depth: int, ancestors: dict[int, object]) -> None:
    """Refuse a container that is too deep or inside itself. `ancestors` starts out empty."""
    if depth >= MAX_DEPTH:
        raise ValueError(
            f"The data is nested more than {MAX_DEPTH} containers deep, which is the limit. "
            "Pass only the part that holds the tensors."
        )
    if depth >= _SHALLOW:
        # Whatever is listed at this depth or below belongs to a branch that the walk has left.
        while len(ancestors) > depth - _SHALLOW:
            ancestors.popitem()
        is_inside_itself = id(data) in ancestors
        ancestors[id(data)] = data
        if is_inside_itself:
            raise ValueError(
                f"A {type(data).__name__} in the data contains itself, so it cannot be rebuilt. "
                "Remove that reference, or pass only the part that holds the tensors."
            )


class Walk:
    """Rebuilds data around what `on_tensor` and `on_other` return. torch.compile traces this."""

    rebuilds = True
    declared: tuple[tuple[int, Any], ...] = ()
    """For each class around the visited value that declares options, its depth and its options."""

    def __init__(self, opener: Opener) -> None:
        self.open = opener
        self.keys: list[Any] = []
        """The keys that lead to the value that is being visited."""
        self.reached = self.replaced = 0
        self.ancestors: dict[int, object] = {}

    def on_tensor(self, tensor: Tensor) -> Any:
        return tensor

    def on_other(self, value: Any) -> Any:
        return value

    def visit(self, data: Any) -> Any:
        cls, container = type(data), None
        if isinstance(data, Tensor):
            self.reached += 1
            new = self.on_tensor(data)
            self.replaced += new is not data
            return new
        # The three commonest containers skip the table, which halves the time of a call.
        if cls is dict:
            pairs = data.items()
        elif cls is list or cls is tuple:
            pairs = enumerate(data)
        elif cls in ATOMS or (container := self.open(data)) is None:
            return self.on_other(data)
        else:
            pairs = container.items.items()

        keys = self.keys
        if len(keys) >= _SHALLOW:
            check_nesting(data, len(keys), self.ancestors)
        reached, replaced = self.reached, self.replaced
        items, attributes = {}, {}
        if container is not None and container.declared:
            self.declared = *self.declared, (len(keys), container.declared)
        keys.append(None)
        for key, value in pairs:
            keys[-1] = key
            items[key] = self.visit(value)
        if container is not None:
            for key, value in container.attributes.items():
                keys[-1] = key
                attributes[key] = self.visit(value)
            if container.declared:
                self.declared = self.declared[:-1]
        keys.pop()

        if self.reached == reached or not self.rebuilds:
            return data
        if container is None:
            return items if cls is dict else cls(items.values())
        if container.has_identity and self.replaced == replaced:
            return data
        return container.rebuild(items, attributes)


class Mapper(Walk):
    def __init__(self, fn: Callable[[Tensor], Any], opener: Opener) -> None:
        super().__init__(opener)
        self.fn = fn

    def on_tensor(self, tensor: Tensor) -> Any:
        return self.fn(tensor)


class _Lister(Walk):
    rebuilds = False

    def __init__(self, opener: Opener) -> None:
        super().__init__(opener)
        self.found: list[tuple[Keys, Any]] = []

    def on_tensor(self, tensor: Tensor) -> Any:
        return self.on_other(tensor)

    def on_other(self, value: Any) -> Any:
        self.found.append((tuple(self.keys), value))
        return value
