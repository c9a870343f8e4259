"""Stored values: which memory one lies in, if any yet, and whether two are the same."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modelkit._modules.classes import is_a
from modelkit._tensors.equality import same_value
from modelkit._torch.storage import storage_id


@dataclass(frozen=True, eq=False, slots=True)
class Deferred:
    """A tensor that takes memory only while it is used: one in a shard, or stacked experts."""

    blank: Tensor
    """A tensor of its shape and dtype, on the meta device."""
    compute: Callable[[], Tensor]
    inputs: dict[str, Any] = field(default_factory=dict)
    """The source's values that it is computed from, by their keys."""


def computed(value: Any) -> Any:
    """`value` with real tensors in place of deferred ones."""
    if isinstance(value, dict) and any(isinstance(item, Deferred) for item in _nested(value)):
        return type(value)({key: computed(item) for key, item in value.items()})
    return value.compute() if isinstance(value, Deferred) else value


def described(value: Any) -> Any:
    """Something with the shape and the dtype of `value`, found without reading or computing it."""
    return value.blank if isinstance(value, Deferred) else value


def has_dense_data(value: Any) -> bool:
    return isinstance(value, Deferred) or (is_dense(value) and not value.is_meta)


def is_meta(value: Any) -> bool:
    return any(piece.is_meta for piece in pieces(value))


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that is no more than a strided view of its storage."""
    if not isinstance(value, Tensor) or is_lazy(value):
        return False
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch", "DTensor")


def pieces(value: Any) -> list[Tensor]:
    """The dense tensors that hold a value: itself, or those that a DTensor or torchao's wraps."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        names, _ = value.__tensor_flatten__()
        return [piece for name in names for piece in pieces(getattr(value, name))]
    return [value] if is_dense(value) else []


def nested_tensors(value: Any) -> Iterator[Tensor]:
    return (item for item in _nested(value) if isinstance(item, Tensor))


def _nested(value: Any) -> Iterator[Any]:
    """All that lies in nested dicts, lists and tuples."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if not isinstance(item, (dict, list, tuple)):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            stack += item.values() if isinstance(item, dict) else item


def storage_key(dense: Tensor) -> Hashable:
    """A key for the storage of a tensor. Tensors can overlap only if theirs are equal."""
    storage = dense.untyped_storage()
    # An empty storage, or one on the meta device, has no address.
    return dense.device, (0 if dense.is_meta else storage.data_ptr()) or -storage_id(dense)


def place_of(value: Any) -> Hashable:
    """A key that is equal for the same view of the same memory. Empty if there is no telling."""
    return tuple(
        (storage_key(piece), piece.storage_offset(), piece.shape, piece.stride(), piece.dtype)
        for piece in pieces(value)
    )


def is_same(a: Any, b: Any) -> bool:
    """Equality by value, in which NaN equals itself."""
    a, b = computed(a), computed(b)
    if place_of(a) and place_of(a) == place_of(b):
        return True
    ours, theirs = pieces(a), pieces(b)
    if ours and theirs:
        return len(ours) == len(theirs) and all(map(_is_same_dense, ours, theirs))
    try:
        return same_value(a, b)
    except Exception:
        # Extra state may be any object, with any idea of ==.
        return False


def _is_same_dense(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.is_meta or (a.shape, a.dtype) != (b.shape, b.dtype):
        return same_value(a, b)
    return torch.equal(as_bytes(a), as_bytes(b.to(a.device))) or same_value(a, b)


def as_bytes(dense: Tensor) -> Tensor:
    """A view with one more dimension, for the bytes of each element."""
    return dense.detach().resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8)
