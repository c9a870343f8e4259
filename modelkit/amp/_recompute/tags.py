"""A storage's recipe, and the checks that it still gives what the storage holds."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import is_copy_on_write, mark_copy_on_write, version_of
from modelkit.amp._recompute.recipes import Follower, Recipe

# What is reached through these can be changed without a new version. A detached tensor shares its
# version, but is the way into set_ and to_dlpack, which no subclass gets to see.
_ESCAPES = {
    *("data", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"),
    *("storage", "untyped_storage", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
    *("detach", "_unsafe_view", "apply_", "map_", "map2_", "__reduce_ex__"),
    # Shared memory cannot be marked copy-on-write, and another process may write to it.
    "share_memory_",
    # Older collectives are not seen either, except when they ask this.
    "is_complex",
    # The allocator would not know a storage that is marked copy-on-write for its own.
    "record_stream",
}


@functools.lru_cache(maxsize=1024)
def escapes(func: Any) -> bool:
    """Whether `func` may lead to a write that leaves the tensor's version as it is."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    origin = getattr(func, "__module__", None) or ""
    # Collectives write their result without a new version.
    return name.partition(".")[0] in _ESCAPES or "distributed" in origin or "c10d" in origin


def can_seal(storage: torch.UntypedStorage) -> bool:
    """A fake tensor's storage is on the meta device, and a tracer would record the mark."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return storage.device.type in ("cpu", "cuda") and not is_traced


class Tag:
    """The recipe of a tensor that fills its storage, and so of each view of it.

    A sealed storage is marked copy-on-write, which shows the writes that leave its version as it
    is, whichever alias or extension makes them.
    """

    __slots__ = ("dtype", "followers", "is_sealed", "layout", "recipe", "version")

    def __init__(
        self, tensor: Tensor, recipe: Recipe, followers: Mapping[Any, Follower], is_sealed: bool
    ) -> None:
        self.recipe, self.followers, self.is_sealed = recipe, followers, is_sealed
        self.dtype, self.version = tensor.dtype, version_of(tensor)
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        if is_sealed and not mark_copy_on_write(tensor):
            # Without the mark the tag never holds.
            warnings.warn(
                "recompute=True saves nothing with this memory allocator, because torch cannot "
                "mark its memory copy-on-write. Gradients are not affected.",
                stacklevel=1,
            )

    def holds_for(self, tensor: Tensor) -> bool:
        """Whether nothing has written to the tagged storage, on which `tensor` lies."""
        is_unwritten = not self.is_sealed or is_copy_on_write(tensor)
        return is_unwritten and version_of(tensor) == self.version

    def unseal(self, storage: torch.UntypedStorage) -> None:
        if self.is_sealed:
            storage.data_ptr()

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        """For a tensor that the tag holds for."""
        if tensor.dtype != self.dtype or tensor.is_neg() or tensor.is_nested:
            return None
        part = tensor.shape, tensor.stride(), tensor.storage_offset()
        if part == self.layout:
            return self.rebuild
        return lambda: self.rebuild().as_strided(*part)

    def rebuild(self) -> Tensor:
        rebuilt = self.recipe()
        shape, strides, offset = self.layout
        if rebuilt.stride() == strides and rebuilt.storage_offset() == offset:
            return rebuilt
        return rebuilt.new_empty_strided(shape, strides).copy_(rebuilt)
