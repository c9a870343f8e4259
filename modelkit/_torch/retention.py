"""The private ways to see what holds a storage, and to share one until it is written to."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
"""Whether `packed_by` can see anything, as it can from torch 2.10."""


def use_count(storage: UntypedStorage) -> int:
    """Rises by one for each tensor on this storage. Always 1 in a torch 2.7 built without CUDA."""
    count: Any = getattr(torch._C, "_storage_Use_Count", lambda _: 1)
    return int(count(storage._cdata))


def holders_of(tensor: Tensor) -> int:
    """Rises by one for each node that holds this very tensor, as one that saves a weight does."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def lazy_clone(tensor: Tensor) -> Tensor:
    """Shares the data of the whole storage until either side is written to.

    Raises a RuntimeError for memory that torch's allocator does not own, such as a mapped file.
    """
    return torch._lazy_clone(tensor)


@functools.lru_cache(maxsize=1024)
def _slot_names(cls: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(cls) if name.startswith("_raw_saved_")]


def _slots(node: Any) -> Iterator[tuple[str, Any]]:
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        slots = getattr(node, f"_raw_saved_{name}")
        for slot in slots if isinstance(slots, tuple) else [slots]:
            yield name, slot


def packed_by(node: Any) -> list[Any]:
    """The tensors that a node has saved, or what hooks packed them into. Needs torch 2.10."""
    return [getattr(slot, "data", None) for _, slot in _slots(node)]


def saves_changed_tensor(node: Any) -> bool:
    """Whether backward would raise at this node, since a tensor that it saved has been changed.

    No hook is called, because that of checkpointing would run a part of the model again.
    """
    slots = list(_slots(node))
    if any(getattr(slot, "unpack_hook", True) is not None for _, slot in slots):
        return False
    try:
        for name, _ in slots:
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            getattr(node, "saved_tensors" if is_custom else f"_saved_{name}")
    except RuntimeError:
        return True
    return False
