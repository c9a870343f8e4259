"""Intercept the ops that are given a watched tensor, and no other ops.

To watch a tensor, we swap its class for a subclass that only adds `__torch_function__`. Each op
runs with the original class put back, so it behaves as usual. There are two reasons to watch:

- The tensor's storage has a recipe that rebuilds it in backward. This lasts until the forward pass
  ends.
- A fused norm has called `claim`, to be offered the next op on its output.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from modelkit._torch.autograd import (
    TemporarySubclass,
    has_storage,
    is_copy_on_write,
    mark_copy_on_write,
    no_subclass_torch_function,
    no_torch_function,
    version_of,
)
from modelkit.amp._autocast import autocast_devices, autocast_dtype
from modelkit.amp._ops import is_ordinary, tensors_in
from modelkit.amp._recompute import support
from modelkit.amp._recompute.recipes import Follower, Recipe
from modelkit.amp._recompute.saving import Saved, may_hook
from modelkit.amp._recompute.tags import Tag, can_seal, escapes
from modelkit.amp._steps.attached import Call

# These only describe a tensor, and are asked often.
_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda", "requires_grad")
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous),
}
# On every device, autocast casts the first argument of these to half, and they keep that copy.
_NARROWING = {F.linear, F.conv1d, F.conv2d, F.conv3d}
_GRAD = vars(Tensor.__base__)["grad"].__get__


class _Thread(threading.local):
    current: "_Pass | None" = None


_thread = _Thread()


class Claim(Protocol):
    """Whoever has asked to run the next op on a tensor, as a fused norm does for its output."""

    def run(self, tensor: Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of `func(tensor, *args, **kwargs)`, or NotImplemented to end the claim."""

    def end(self, tensor: Tensor) -> None:
        """Called when the claim ends, after which any op may use the tensor."""


_claims: dict[int, tuple[Claim, weakref.ref[Tensor]]] = {}
"""A tensor's id -> its claim. This is no attribute, since MetaTensor copies those to results."""


def claim(tensor: Tensor, claimant: Claim) -> None:
    """Offer the ops whose first argument is `tensor` to `claimant`, until any other op takes it."""
    key = id(tensor)
    _claims[key] = claimant, weakref.ref(tensor, lambda _: _claims.pop(key, None))
    _mark(tensor)


def release(tensor: Tensor) -> None:
    """End the claim on `tensor`, if it has one."""
    if id(tensor) in _claims and isinstance(tensor, _Marked):
        tensor.shed()
        if (current := _thread.current) is not None:
            with no_torch_function():
                if current.tag_of(tensor) is not None:
                    current.mark(tensor)


@contextlib.contextmanager
def unwatched(tensor: Any) -> Iterator[None]:
    """Give a claimed tensor its own class for a while."""
    tensor.__class__ = tensor.original
    try:
        yield
    finally:
        _mark(tensor)


def recompute_inside(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The step of every module that holds a norm. The outermost one that runs does the work."""
    if torch.compiler.is_compiling() or _thread.current or not autocast_devices():
        return call(*args, **kwargs)
    if not (torch.is_grad_enabled() and support.has_private_parts() and may_hook()):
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
    with no_torch_function():
        # Without a node the layer does not keep its input, so there would be nothing to gain.
        if output.is_leaf or not (is_ordinary(input) and is_ordinary(output)):
            return
        if output.device.type not in support.DEVICES:
            return support.warn(f"it cannot see every write to a tensor on {output.device.type}")
        with torch.set_grad_enabled(False):
            try:
                recipe = make_recipe()
            except AttributeError as error:
                # A recipe reads what torch's autograd node has saved, by its private names.
                return support.warn(f"this version of torch stores them differently ({error})")
            if recipe is None:
                return support.warn("it does not know the kernel that torch took for a norm")
            current.tag(output, recipe, followers, can_seal(output.untyped_storage()))


class _Marked(TemporarySubclass):
    """The base of each temporary subclass. `original` is the class that it stands in for."""

    __slots__ = ()
    original: type[Tensor]

    def shed(self: Any) -> None:
        self.__class__ = self.original
        if (claimed := _claims.pop(id(self), None)) is not None:
            claimed[0].end(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return _run_while_compiling(cls.original, func, args, kwargs)
        if func in _QUERIES:
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        if args and (claimed := _claims.get(id(args[0]))) is not None:
            result = claimed[0].run(args[0], func, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        marked: list[Tensor] = []
        for tensor in tensors_in(*args, *kwargs.values()):
            if isinstance(tensor, _Marked):
                tensor.shed()
                marked.append(tensor)
        if not marked:
            # It lies in a container that torch looks into and we do not.
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        if (current := _thread.current) is None:
            return func(*args, **kwargs)
        return current.run(func, args, kwargs, marked)


def _run_while_compiling(
    original: type[Tensor], func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run an op for the compiler, which cannot change a class, as `original` would run it."""
    with no_subclass_torch_function():
        # The compiler reads .grad of each input, and silences torch's warning only in itself.
        if func == _GRAD and not (args[0].is_leaf or args[0].retains_grad):
            return None
        if original is Tensor:
            return func(*args, **kwargs)
    return original.__torch_function__(func, (original,), args, kwargs)  # type: ignore[no-untyped-call]


@functools.cache
def _marked_class(original: type[Tensor]) -> type[Tensor]:
    members = {"__slots__": (), "__module__": original.__module__, "original": original}
    return type(original.__name__, (_Marked, original), members)


def _mark(tensor: Tensor) -> None:
    if not isinstance(tensor, _Marked):
        tensor.__class__ = _marked_class(type(tensor))


class _Pass:
    """The tags of one forward pass."""

    def __init__(self) -> None:
        self.tags: weakref.WeakKeyDictionary[Any, Tag] = weakref.WeakKeyDictionary()
        self.marked: dict[int, weakref.ref[Tensor]] = {}
        self.can_mark = True

    def tag(
        self, tensor: Tensor, recipe: Recipe, followers: Mapping[Any, Follower], is_sealed: bool
    ) -> None:
        storage = tensor.untyped_storage()
        # A view may reach any part of the storage, so the recipe has to fill all of it.
        if tensor.nbytes == storage.nbytes() > 0 and (not is_sealed or self._seal(tensor)):
            self.tags[storage] = Tag(tensor, recipe, followers, is_sealed)
            self.mark(tensor)

    def _seal(self, tensor: Tensor) -> bool:
        """Mark the tensor's storage copy-on-write, to detect writes. Return whether that worked.

        After a failure, do not try again in this pass, since each attempt may copy the data.
        """
        if self.can_mark and not mark_copy_on_write(tensor):
            self.can_mark = False
            support.warn("torch cannot mark this allocator's memory copy-on-write")
        return self.can_mark

    def tag_of(self, tensor: Tensor) -> Tag | None:
        return self.tags.get(tensor.untyped_storage()) if has_storage(tensor) else None

    def mark(self, tensor: Tensor) -> None:
        self.marked[id(tensor)] = weakref.ref(tensor)
        _mark(tensor)

    def end(self) -> None:
        for reference in self.marked.values():
            if isinstance(tensor := reference(), _Marked):
                tensor.shed()
        for storage, tag in self.tags.items():
            tag.unseal(storage)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], marked: list[Tensor]) -> Any:
        """Call `func`, whose `marked` arguments have their own classes for the moment."""
        # With gradients off, the caller may be a custom function whose kernel writes to the tensor.
        # Someone else's saved-tensor hooks could write to it too.
        is_safe = may_hook() and not escapes(func)
        tagged: list[tuple[Tensor, Tag]] = []
        before = follower = None
        with no_torch_function():
            for tensor in marked:
                if (tag := self.tags.get(storage := tensor.untyped_storage())) is None:
                    continue
                if is_safe and tag.holds_for(tensor):
                    tagged.append((tensor, tag))
                else:
                    self.tags.pop(storage).unseal(storage)
            if len(tagged) == 1 and args and args[0] is tagged[0][0]:
                first = tagged[0][1]
                follower = first.followers.get(func)
                before = first.recipe_of(args[0]) if follower or func in _NARROWING else None
        if not tagged:
            return func(*args, **kwargs)
        if before is not None and func in _NARROWING:
            args, before = (self._narrowed(args[0], before, first.is_sealed), *args[1:]), None
        saved: list[Saved] = []

        def pack(tensor: Tensor) -> Saved:
            saved.append(entry := Saved(tensor))
            return entry

        try:
            with saved_tensors_hooks(pack, Saved.unpack):
                result = func(*args, **kwargs)
            with no_torch_function():
                overwritten = None
                if follower is not None and before is not None:
                    is_in_place = result is args[0]
                    # The recipe runs without autocast, which may have changed the op's dtype.
                    is_idle = is_in_place and version_of(result) == first.version
                    if not is_idle and result.dtype == first.dtype:
                        tensors: list[Any] = [entry.source for entry in saved]
                        if recipe := follower(func, before, args[1:], kwargs, tensors):
                            self.tag(result, recipe, first.followers, first.is_sealed)
                        overwritten = before if is_in_place else None
                self._mark_again(tagged, result)
                for entry in saved:
                    self._swap(entry, overwritten, result)
        finally:
            # Each saved tensor refers to `pack`, and so to this list. Empty the list, or one saved
            # tensor would keep all the others alive.
            saved.clear()
        return result

    def _mark_again(self, tagged: list[tuple[Tensor, Tag]], result: Any) -> None:
        """Go on watching an op's arguments, and watch those of its results that are their views."""
        for tensor, tag in tagged:
            # A kernel that only reads may still ask for a pointer that it could write to.
            if tag.is_sealed and not is_copy_on_write(tensor):
                self._seal(tensor)
            self.mark(tensor)
        for output in tensors_in(result):
            if not isinstance(output, _Marked) and self.tag_of(output) is not None:
                self.mark(output)

    def _narrowed(self, tensor: Tensor, recipe: Recipe, is_sealed: bool) -> Tensor:
        """Cast a tagged tensor to the autocast dtype, and give the copy a recipe too.

        Otherwise autocast would make the half copy itself, without a tag, and the op would keep it.
        """
        dtype = autocast_dtype(tensor)
        if dtype is None or dtype == tensor.dtype:
            return tensor
        narrow = tensor.to(dtype)
        cls = type(narrow)
        with no_torch_function():
            self.tag(narrow, lambda: recipe().to(dtype), {}, is_sealed)
        narrow.__class__ = cls
        return narrow

    def _swap(self, entry: Saved, overwritten: Recipe | None, result: Any) -> None:
        """Replace the saved tensor by its recipe, if it has one."""
        tensor: Any = entry.source
        recipe = None
        if version_of(tensor) != entry.version:
            pass  # The op has overwritten what it saved, which backward will report.
        elif (tag := self.tag_of(tensor)) is not None:
            recipe = tag.recipe_of(tensor) if tag.holds_for(tensor) else None
        elif overwritten is not None and not tensor.is_leaf:
            # A follower that works in place keeps a copy of its input. Dropout's noise is a leaf.
            is_copy = tensor.untyped_storage() is not result.untyped_storage()
            if is_copy and (tensor.shape, tensor.dtype) == (result.shape, result.dtype):
                recipe = overwritten
        # Detach a non-leaf, which would otherwise form a reference cycle with its autograd node.
        # Keep a leaf as the same object, because sharding swaps the data of a weight.
        entry.source = recipe or (tensor if tensor.is_leaf else tensor.detach())
