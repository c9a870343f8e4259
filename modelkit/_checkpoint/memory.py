"""Which memory a stored value lies in, and whether two values are the same."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._modules.classes import is_a
from modelkit._tensors.equality import same_value
from modelkit._torch.storage import storage_id


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that is no more than a strided view of its storage."""
    if not isinstance(value, Tensor) or is_lazy(value):
        return False
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def is_dtensor(value: object) -> bool:
    # In a file, it is left out unless the process has imported torch.distributed.tensor.
    return is_a(value, "torch", "DTensor") or (stands_for(value) or "").endswith(".DTensor")


def pieces(value: Any) -> list[Tensor]:
    """The dense tensors that hold a value: itself, or those that a DTensor or torchao's wraps."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        names, _ = value.__tensor_flatten__()
        return [piece for name in names for piece in pieces(getattr(value, name))]
    return [value] if is_dense(value) else []


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested dicts, lists and tuples, in the same order for equal structures."""
    stack, seen = [value], set()
    while stack:
        item = stack.pop()
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (dict, list, tuple)) and id(item) not in seen:
            seen.add(id(item))
            stack += item.values() if isinstance(item, dict) else item


def memory_of(dense: Tensor) -> Hashable:
    """What tensors that may overlap have in common."""
    storage = dense.untyped_storage()
    # An empty storage, or one on the meta device, has no address.
    return dense.device, (0 if dense.is_meta else storage.data_ptr()) or -storage_id(dense)


def place_of(value: Any) -> Hashable:
    """What the names of one tied weight have in common. Empty if that cannot be told."""
    return tuple(
        (memory_of(piece), piece.storage_offset(), piece.shape, piece.stride(), piece.dtype)
        for piece in pieces(value)
    )


def is_same(a: Any, b: Any) -> bool:
    """Equality by value, in which NaN equals itself."""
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
