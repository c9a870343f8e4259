"""A storage's recipe, and the checks that it still gives what the storage holds."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import is_copy_on_write, version_of
from modelkit.amp._recompute.recipes import Follower, Recipe

# These give access to a tensor's memory that does not count writes in its version. A detached
# tensor does count them, but can be passed to set_ or to_dlpack, which a subclass cannot intercept.
_ESCAPES = {
    *("data", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"),
    *("storage", "untyped_storage", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
    *("detach", "_unsafe_view", "apply_", "map_", "map2_", "__reduce_ex__"),
    # Shared memory cannot be marked copy-on-write, and another process may write to it.
    "share_memory_",
    # Older collectives cannot be intercepted either, but they call this first.
    "is_complex",
    # CUDA's allocator ignores this call for a storage that is marked copy-on-write.
    "record_stream",
}


@functools.lru_cache(maxsize=1024)
def escapes(func: Any) -> bool:
    """Whether `func` may lead to a write that leaves the tensor's version as it is."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    origin = getattr(func, "__module__", None) or ""
    # Collectives write their result without a new version, and so may a custom op.
    is_custom_op = origin.startswith("torch._ops.") and origin != "torch._ops.aten"
    is_collective = "distributed" in origin or "c10d" in origin
    return name.partition(".")[0] in _ESCAPES or is_collective or is_custom_op


def can_seal(storage: torch.UntypedStorage) -> bool:
    """Whether to mark it copy-on-write. A fake has no memory, and a tracer would record it."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return storage.device.type != "meta" and not is_traced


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

    def holds_for(self, tensor: Tensor) -> bool:
        """Whether nothing has written to the tagged storage, on which `tensor` lies."""
        is_unwritten = not self.is_sealed or is_copy_on_write(tensor)
        return is_unwritten and version_of(tensor) == self.version

    def unseal(self, storage: torch.UntypedStorage) -> None:
        if self.is_sealed:
            storage.data_ptr()

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        """The recipe of the tagged tensor or of a view of it. Check `holds_for` first."""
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
