"""See the ops that are given a tagged tensor, and no others.

While a forward pass lasts, a tagged tensor and its views have a subclass of their own class, whose
only addition is `__torch_function__`. Each op runs with the classes put back, so it behaves as it
would have, and at the end of the pass they are put back for good.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit._torch.autograd import no_subclass_torch_function, no_torch_function, version_of
from modelkit.amp._autocast import autocast_devices, autocast_dtype
from modelkit.amp._forward import Call
from modelkit.amp._ops import is_ordinary, tensors_in
from modelkit.amp._recompute.recipes import Follower, Recipe
from modelkit.amp._recompute.saving import Saved, held_by, may_hook
from modelkit.amp._recompute.tags import Tag, escapes

# These only describe a tensor, and are asked often.
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cpu")),
    *(Tensor.size, Tensor.dim),
}


class _Thread(threading.local):
    current: "_Pass | None" = None


_thread = _Thread()


def scope(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The step of every module that holds a norm. The outermost one that runs does the work."""
    if torch.compiler.is_compiling() or _thread.current or not (autocast_devices() and may_hook()):
        return call(*args, **kwargs)
    current = _Pass()
    try:
        _thread.current = current
        return call(*args, **kwargs)
    finally:
        _thread.current = None
        current.end()


def remember(
    output: Tensor,
    input: Tensor,
    make_recipe: Callable[[], Recipe | None],
    followers: Mapping[Any, Follower],
) -> None:
    """Tag a layer's output, if recomputation is on. `followers` may extend its recipe."""
    if torch.compiler.is_compiling() or (current := _thread.current) is None or not may_hook():
        return
    with no_torch_function(), torch.set_grad_enabled(False):
        # Without a node the layer does not keep its input, so there would be nothing to gain.
        is_worthwhile = output.grad_fn is not None and is_ordinary(input) and is_ordinary(output)
        if is_worthwhile and (recipe := make_recipe()) is not None:
            current.tag(output, recipe, followers)


class _Marked:
    """The base of each temporary subclass. `original` is the class that it stands in for."""

    __slots__ = ()
    original: type[Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in _QUERIES:
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        tensors = tensors_in(*args, *kwargs.values())
        marked: list[Tensor] = [tensor for tensor in tensors if isinstance(tensor, _Marked)]
        if not marked:
            # It lies in a container that torch looks into and we do not.
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        for tensor in marked:
            _unmark(tensor)
        if _thread.current is None:
            return func(*args, **kwargs)
        return _thread.current.run(func, args, kwargs, marked)


@functools.cache
def _marked_class(original: type[Tensor]) -> type[Tensor]:
    members = {"__slots__": (), "__module__": original.__module__, "original": original}
    return type(original.__name__, (_Marked, original), members)


def _unmark(tensor: Tensor) -> None:
    if isinstance(tensor, _Marked):
        tensor.__class__ = tensor.original  # type: ignore[assignment]


class _Pass:
    """The tags of one forward pass."""

    def __init__(self) -> None:
        self.tags: weakref.WeakKeyDictionary[Any, Tag] = weakref.WeakKeyDictionary()
        self.marked: dict[int, weakref.ref[Tensor]] = {}

    def tag(self, tensor: Tensor, recipe: Recipe, followers: Mapping[Any, Follower]) -> None:
        storage = tensor.untyped_storage()
        # A view may reach any part of the storage, so the recipe has to fill all of it.
        if tensor.numel() * tensor.element_size() == storage.nbytes() > 0:
            self.tags[storage] = Tag(tensor, recipe, followers)
            self.mark(tensor)

    def tag_of(self, tensor: Tensor) -> Tag | None:
        return self.tags.get(tensor.untyped_storage()) if is_ordinary(tensor) else None

    def mark(self, tensor: Tensor) -> None:
        if not isinstance(tensor, _Marked):
            self.marked[id(tensor)] = weakref.ref(tensor)
            tensor.__class__ = _marked_class(type(tensor))

    def end(self) -> None:
        with no_torch_function():
            for reference in self.marked.values():
                if (tensor := reference()) is not None:
                    _unmark(tensor)
                    if (tag := self.tag_of(tensor)) is not None:
                        tag.unseal(tensor)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], marked: list[Tensor]) -> Any:
        """Call `func`, whose `marked` arguments have their own classes for the moment."""
        # With gradients off, the caller may be a custom function with a kernel of its own.
        is_unsafe = escapes(func) or not torch.is_grad_enabled()
        tagged: list[tuple[Tensor, Tag]] = []
        before = follower = None
        with no_torch_function():
            for tensor in marked:
                if (tag := self.tag_of(tensor)) is None:
                    continue
                if is_unsafe or tag.is_broken(tensor) or tag.version != version_of(tensor):
                    tag.unseal(tensor)
                    del self.tags[tensor.untyped_storage()]
                else:
                    tagged.append((tensor, tag))
            if len(tagged) == 1 and args and args[0] is tagged[0][0]:
                tag = tagged[0][1]
                follower = tag.followers.get(func)
                before = tag.recipe_of(args[0]) if follower or func is F.linear else None
        if not tagged:
            return func(*args, **kwargs)
        saved: list[Saved] = []
        try:
            if may_hook():
                if before is not None and func is F.linear:
                    args, before = (self._narrowed(args[0], before), *args[1:]), None
                result = _call_with_hooks(func, args, kwargs, saved)
            else:
                result, before = func(*args, **kwargs), None
            with no_torch_function():
                for tensor, tag in tagged:
                    # A kernel that only reads may still ask for a pointer that it could write to.
                    if tag.is_broken(tensor):
                        tag.seal(tensor)
                    self.mark(tensor)
                # The recipe runs without autocast, which may have changed the op's dtype.
                if before is None or follower is None or result.dtype != args[0].dtype:
                    before = None
                elif result is not args[0] or version_of(result) != tagged[0][1].version:
                    kept = [held_by(entry) for entry in saved]
                    if recipe := follower(func, before, args[1:], kwargs, kept):
                        self.tag(result, recipe, tagged[0][1].followers)
                overwritten = before if before is not None and result is args[0] else None
                for entry in saved:
                    self._swap(entry, overwritten, result)
                for output in tensors_in(result):
                    if self.tag_of(output) is not None:
                        self.mark(output)
        finally:
            # Each saved tensor holds on to the hooks, and must not keep the others alive by that.
            saved.clear()
        return result

    def _narrowed(self, tensor: Tensor, recipe: Recipe) -> Tensor:
        """Autocast would make, and the op would keep, a half copy that has no tag."""
        dtype = autocast_dtype(tensor)
        if dtype is None or dtype == tensor.dtype:
            return tensor
        narrow = tensor.to(dtype)
        with no_torch_function():
            self.tag(narrow, lambda: recipe().to(dtype), {})
        _unmark(narrow)
        return narrow

    def _swap(self, entry: Saved, overwritten: Recipe | None, result: Any) -> None:
        watched: Any = entry.source
        tensor = watched.tensor
        if version_of(tensor) != watched.version:
            return
        if (tag := self.tag_of(tensor)) is not None:
            entry.source = tag.recipe_of(tensor) or watched
        elif overwritten is not None and watched.has_node:
            # A follower that works in place keeps a copy of its input. Dropout's noise has no node.
            is_copy = tensor.untyped_storage() is not result.untyped_storage()
            if is_copy and (tensor.shape, tensor.dtype) == (result.shape, result.dtype):
                entry.source = overwritten


def _call_with_hooks(func: Any, args: Any, kwargs: dict[str, Any], saved: list[Saved]) -> Any:
    def pack(tensor: Tensor) -> Saved:
        saved.append(Saved(tensor))
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, Saved.unpack):
        return func(*args, **kwargs)
