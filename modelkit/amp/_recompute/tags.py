"""A storage's recipe, and the checks that it still gives what the storage holds."""

import functools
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
    *("detach", "_unsafe_view", "apply_", "map_", "map2_"),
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


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Tag:
    """The recipe of a tensor that fills its storage, and so of each view of it."""

    __slots__ = ("dtype", "followers", "is_sealed", "layout", "recipe", "version")

    def __init__(self, tensor: Tensor, recipe: Recipe, followers: Mapping[Any, Follower]) -> None:
        self.recipe, self.followers = recipe, followers
        self.layout, self.dtype, self.version = _layout(tensor), tensor.dtype, version_of(tensor)
        self.is_sealed = False
        self.seal(tensor)

    def seal(self, tensor: Tensor) -> None:
        """Mark the storage copy-on-write, to learn of writes that no op on our tensors makes."""
        # A fake tensor's storage is on the meta device, and a tracer would record the clone.
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        if tensor.untyped_storage().device.type in ("cpu", "cuda") and not is_traced:
            mark_copy_on_write(tensor)
            self.is_sealed = True

    def is_broken(self, tensor: Tensor) -> bool:
        return self.is_sealed and not is_copy_on_write(tensor)

    def unseal(self, tensor: Tensor) -> None:
        if self.is_sealed:
            tensor.data_ptr()

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        """For a tensor on the tagged storage."""
        if tensor.dtype != self.dtype or tensor.is_inference() or tensor.is_neg():
            return None
        if version_of(tensor) != self.version:
            return None
        recipe, whole, part = self.recipe, self.layout, _layout(tensor)

        def rebuild() -> Tensor:
            rebuilt = recipe()
            if _layout(rebuilt) != whole:
                rebuilt = rebuilt.new_empty_strided(*whole[:2]).copy_(rebuilt)
            return rebuilt if part == whole else rebuilt.as_strided(*part)

        return rebuild
