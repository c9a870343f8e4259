"""Replace or name each tensor in nested containers."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.walk import Mapper, leaves, name_below

T = TypeVar("T")


def map_tensors(fn: Callable[[Tensor], Any], data: T) -> T:
    """Return `data` with each tensor replaced by `fn(tensor)`, and each container's type kept.

    `data` is not changed, and no constructor, `__post_init__` or validator runs again. Whatever
    holds no tensor is passed on as the same object. So is a cache, or an attrs, pydantic or pytree
    record, if `fn` returns each of its tensors itself.

    A distribution's `batch_shape`, a `TensorDict`'s `batch_size` and the `device` of that or of a
    cache follow the new tensors. A `PackedSequence`'s `batch_sizes` are left on the CPU. A mapping
    that computes its values is mapped in the tensors that it stores, or else built from a dict.

    Args:
        fn: It is called once for each reference to a tensor.
        data: A tensor, or any nesting of outputs, mappings, sequences, sets, namespaces,
            dataclasses, attrs and pydantic records, classes that are registered with torch's
            pytree, distributions, PyG's graphs and transformers' caches.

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
    result: T = Mapper(fn, open_container).visit(data)
    return result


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
        for keys, leaf in leaves(data, open_container)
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
