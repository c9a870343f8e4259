"""Keep a recipe for backward in place of a norm's output, or of an activation of that output.

A norm tags its output's storage with a recipe. The tag holds for one version of that storage, so a
change in place voids it, unless the change is an activation, which extends it. Saved-tensor hooks
are set around only the ops that read a tagged tensor, and swap it for its recipe. Wherever that is
not certain to give the same values, the tensor is kept.
"""

import threading
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelkit.amp._autocast import HALF, autocast_devices, without_autocast
from modelkit.amp._forward import Call
from modelkit.amp._ops import is_ordinary, tensors_in
from modelkit.amp._recompute.recipes import Recipe, Watched

# What is reached through these can be changed without a new version. A detached tensor shares its
# version, but is the way into set_ and to_dlpack, which no mode gets to see.
_ESCAPES = {
    *("data", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"),
    *("storage", "untyped_storage", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
    *("detach", "_unsafe_view", "apply_", "map_", "map2_"),
    # Older collectives are not seen either, except when they ask this.
    "is_complex",
}
# Tensor subclasses, such as MetaTensor, have no part in the bookkeeping.
_plain = torch._C.DisableTorchFunction
_thread = threading.local()


def scope(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The step of every module that holds a norm. The outermost one that runs does the work."""
    if torch.compiler.is_compiling() or _current() or not (autocast_devices() and may_hook()):
        return call(*args, **kwargs)
    try:
        with _Recomputing() as _thread.mode:
            return call(*args, **kwargs)
    finally:
        _thread.mode = None


def remember(
    output: Tensor,
    input: Tensor,
    make_recipe: Callable[[], Recipe | None],
    followers: Container[Any],
) -> None:
    """Tag a layer's output, if recomputation is on. `followers` may extend its recipe."""
    if torch.compiler.is_compiling() or (mode := _current()) is None or not may_hook():
        return
    with _plain(), torch.no_grad():
        # Without a node the norm does not keep its input, so there would be nothing to gain.
        is_worthwhile = output.grad_fn is not None and is_ordinary(input) and is_ordinary(output)
        if is_worthwhile and (recipe := make_recipe()) is not None:
            mode.followers = followers
            mode.tag(output, recipe)


def _current() -> "_Recomputing | None":
    return getattr(_thread, "mode", None)


def may_hook() -> bool:
    """False inside another's saved-tensor hooks, such as checkpointing's: ours would hide them."""
    autograd: Any = torch._C._autograd
    if not (torch.is_grad_enabled() and autograd._saved_tensors_hooks_is_enabled()):
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(True) is None
    # torch 2.7 tells only by refusing to disable hooks while some are set.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


class _Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: Any

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Tag(NamedTuple):
    recipe: Recipe
    layout: _Layout
    dtype: torch.dtype
    version: int

    def view(self, layout: _Layout) -> Recipe:
        def rebuild() -> Tensor:
            whole = self.recipe()
            if _Layout.of(whole) != self.layout:
                whole = whole.new_empty_strided(*self.layout[:2]).copy_(whole)
            return whole.as_strided(*layout)

        return rebuild


class _Saved:
    """What autograd holds: a tensor, until the op has ended and a recipe may take its place."""

    def __init__(self, tensor: Tensor) -> None:
        with _plain():
            self.source: Recipe = Watched(tensor)

    def unpack(self) -> Tensor:
        with _plain(), torch.no_grad():
            return without_autocast(self.source)


def held_by(packed: Any) -> Any:
    """What a node's saved-tensor slot keeps alive in plain sight. A recipe gives None."""
    if not isinstance(packed, _Saved):
        return packed
    return packed.source.tensor if isinstance(packed.source, Watched) else None


class _Recomputing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.followers: Container[Any] = ()
        self.tags: weakref.WeakKeyDictionary[Any, _Tag] = weakref.WeakKeyDictionary()

    def tag(self, tensor: Tensor, recipe: Recipe) -> None:
        storage = tensor.untyped_storage()
        # A view may reach any part of the storage, so the recipe has to fill all of it.
        if tensor.numel() * tensor.element_size() == storage.nbytes() > 0:
            self.tags[storage] = _Tag(recipe, _Layout.of(tensor), tensor.dtype, tensor._version)

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        tag = self.tags.get(tensor.untyped_storage()) if is_ordinary(tensor) else None
        if tag is None or tag.dtype != tensor.dtype or tensor.is_inference() or tensor.is_neg():
            return None
        return tag.view(_Layout.of(tensor)) if tag.version == tensor._version else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.tags:
            return func(*args, **kwargs)
        with _plain():
            tensors = tensors_in(*args, *kwargs.values())
            halves = [tensor for tensor in tensors if tensor.dtype in HALF and is_ordinary(tensor)]
            tagged = [tensor for tensor in halves if tensor.untyped_storage() in self.tags]
            # With gradients off, the caller may be a custom function with a kernel of its own.
            if tagged and (_escapes(func) or not torch.is_grad_enabled()):
                for tensor in tagged:
                    self.tags.pop(tensor.untyped_storage(), None)
                tagged = []
            is_activation = tagged and func in self.followers and len(tensors) == 1 and args
            before = self.recipe_of(args[0]) if is_activation else None
        if not (tagged and may_hook()):
            return func(*args, **kwargs)

        saved: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
                result = func(*args, **kwargs)
            with _plain():
                # The recipe runs without autocast, which on some device may widen an activation.
                if before is not None and result.dtype == args[0].dtype:
                    options = args[1:]
                    self.tag(result, lambda: func(before(), *options, **kwargs))
                for entry in saved:
                    self._swap(entry, before, result)
        finally:
            # Each saved tensor holds on to pack, and must not keep the others alive through it.
            saved.clear()
        return result

    def _swap(self, entry: _Saved, before: Recipe | None, result: Any) -> None:
        watched: Any = entry.source
        tensor = watched.tensor
        if tensor._version != watched.version:
            return
        recipe = self.recipe_of(tensor)
        if recipe is None and before is not None:
            # An activation that works in place keeps a copy of its input.
            is_copy = tensor.untyped_storage() is not result.untyped_storage()
            if is_copy and (tensor.shape, tensor.dtype) == (result.shape, result.dtype):
                recipe = before
        entry.source = recipe or watched


def _escapes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    origin = getattr(func, "__module__", None) or ""
    # Collectives write their result without a new version.
    return name.partition(".")[0] in _ESCAPES or "distributed" in origin or "c10d" in origin
