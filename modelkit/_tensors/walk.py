"""Visit the tensors in nested containers: to replace them, to list them or to name them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from modelkit._tensors.kinds import Ancestors, name_below, open_container

T = TypeVar("T")


def map_tensors(fn: Callable[[Tensor], Any], data: T) -> T:
    """Return `data` with each tensor replaced by `fn(tensor)`, and each container's type kept.

    `data` is not changed. Whatever holds no tensor is passed on as the same object.

    Args:
        fn: It is called once for each reference to a tensor.
        data: A tensor, or any nesting of outputs, mappings, sequences, dataclasses and
            distributions.

    Returns:
        A value of the same structure and types.

    Raises:
        TypeError: `fn` is not callable, or a mapping cannot be rebuilt with the new values.
        ValueError: A container holds itself, or there are more than 350 levels of them.

    Examples:
        >>> import torch
        >>> map_tensors(torch.neg, {"x": (torch.ones(1), "label")})
        {'x': (tensor([-1.]), 'label')}
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, but got {type(fn).__name__}. Call map_tensors(fn, data)."
        )
    result: T = _Mapper(fn).visit(data)
    return result


def find_tensors(data: object) -> list[Tensor]:
    """The tensors that `map_tensors` reaches, in its order."""
    return [leaf for _, leaf in leaves(data) if isinstance(leaf, Tensor)]


def named_tensors(data: object) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that `map_tensors` reaches, in its order, with a dotted name.

    No two names are the same: a repeated one ends in `_2`, `_3` and so on. A tensor that is in no
    container is called "tensor".

    Args:
        data: A tensor, or any nesting of the containers that `map_tensors` reaches.

    Returns:
        An iterator of (name, tensor) pairs.

    Raises:
        ValueError: A container holds itself, or there are more than 350 levels of them.

    Examples:
        >>> import torch
        >>> x = torch.ones(1)
        >>> [name for name, _ in named_tensors({"loss": x, "extra": {"hidden": (x, x), "step": 3}})]
        ['loss', 'extra.hidden.0', 'extra.hidden.1']
    """
    pairs = [
        (name_below("", keys) or "tensor", leaf)
        for keys, leaf in leaves(data)
        if isinstance(leaf, Tensor)
    ]
    taken = {name for name, _ in pairs}
    uses: Counter[str] = Counter()
    for name, tensor in pairs:
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}_{uses[name]}" in taken:
                uses[name] += 1
            name = f"{name}_{uses[name]}"
        yield name, tensor


def leaves(data: object) -> list[tuple[tuple[Any, ...], Any]]:
    """Each tensor or other object that is not opened, after the keys that lead to it."""
    found: list[tuple[tuple[Any, ...], Any]] = []
    _collect(data, (), Ancestors(), found)
    return found


def _collect(data: Any, keys: tuple[Any, ...], ancestors: Ancestors, found: list[Any]) -> None:
    container = None if isinstance(data, Tensor) else open_container(data)
    if container is None:
        found.append((keys, data))
        return
    ancestors.enter(data)
    for values in container.items, container.attributes:
        for key, value in values.items():
            _collect(value, (*keys, key), ancestors, found)
    ancestors.leave(data)


class _Mapper:
    def __init__(self, fn: Callable[[Tensor], Any]) -> None:
        self.fn = fn
        self.tensors_seen = 0
        self.ancestors = Ancestors()

    def visit(self, data: Any) -> Any:
        if isinstance(data, Tensor):
            self.tensors_seen += 1
            return self.fn(data)
        container = open_container(data)
        if container is None:
            return data
        seen_before = self.tensors_seen
        self.ancestors.enter(data)
        items = {key: self.visit(value) for key, value in container.items.items()}
        attributes = {name: self.visit(value) for name, value in container.attributes.items()}
        self.ancestors.leave(data)
        return data if self.tensors_seen == seen_before else container.rebuild(items, attributes)
