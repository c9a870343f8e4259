"""Fuse the backward pass of an activation that any other code applies to a norm's output.

Until its block returns, the output has a subclass of its own class, whose only addition is
`__torch_function__`. If the first op on it is a known activation, and it still holds what the norm
wrote, torch computes that activation and the result gets the fused node. Any other op ends the
watch and runs as it would have.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import (
    TemporarySubclass,
    is_copy_on_write,
    mark_copy_on_write,
    no_subclass_torch_function,
    no_torch_function,
    version_of,
)
from modelkit._torch.simulation import is_fake
from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._fused.activations import Activation, activation_of, is_idle_call
from modelkit.amp._fused.node import Norm
from modelkit.amp._ops import tensors_in
from modelkit.amp._recompute import may_hook, run_while_compiling

# These only describe a tensor.
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim),
}

_watches: dict[int, "_Watch"] = {}
"""By the id of the tensor. A MetaTensor would copy an attribute to its results."""


def watch(y: Tensor, norm: Norm, plain: type[Tensor]) -> None:
    """Watch the output of `norm` until `release`. `plain` is its class without recompute's mark."""
    _watches[id(y)] = _Watch(y, norm, plain)
    y.__class__ = _watched_class(plain)


def release(y: Tensor) -> None:
    """Give `y` its class back. From now on anyone may ask for its gradient."""
    if (state := _watches.pop(id(y), None)) is not None:
        state.unseal(y)
        y.__class__ = state.previous
        if state.node is not None:
            state.node.reports_to_y = True


class _Watch:
    def __init__(self, y: Tensor, norm: Norm, plain: type[Tensor]) -> None:
        self.norm, self.plain, self.previous = norm, plain, type(y)
        self.node: Any = None
        """That of the activation, once it has been fused."""
        key = id(y)
        self.reference = weakref.ref(y, lambda _: _watches.pop(key, None))
        with no_torch_function():
            self.versions = self.versions_now(y)
            # The mark shows writes that leave the version as it is. Recompute may have set it.
            self.owns_seal = not is_fake(y) and not is_copy_on_write(y)
            if self.owns_seal:
                mark_copy_on_write(y)

    def versions_now(self, y: Tensor) -> list[int]:
        tensors = y, self.norm.x, self.norm.weight, self.norm.bias
        return [version_of(t) for t in tensors if t is not None]

    def unseal(self, y: Tensor) -> None:
        if self.owns_seal:
            self.owns_seal = False
            with no_torch_function():
                y.data_ptr()

    def can_fuse(self, y: Tensor) -> bool:
        """Whether the norm's input still gives `y`, and the op runs as the norm did."""
        if self.node is not None or not may_hook() or autocast_dtype(y) != y.dtype:
            return False
        is_unwritten = is_fake(y) or is_copy_on_write(y)
        return is_unwritten and self.versions == self.versions_now(y)

    def fuse(self, y: Tensor, activation: Activation, func: Any, kwargs: dict[str, Any]) -> Tensor:
        def compute() -> Any:
            # Gradients are off here, so autocast must not cache its copy of the slope.
            slope = activation.slope
            return func(y, **kwargs) if slope is None else func(y, slope.detach())

        self.unseal(y)
        y.__class__ = self.plain
        try:
            result = self.norm.activate(y, activation, compute)
        finally:
            y.__class__ = _watched_class(self.plain)
        if result is y:
            # The norm's output is gone, and with it any way to ask for its gradient.
            del _watches[id(y)]
            y.__class__ = self.plain
        else:
            with no_torch_function():
                self.node = result.grad_fn
        self.norm.offer(result, activation)
        return result


class _Watched(TemporarySubclass):
    """The base of each temporary subclass. `plain` is the class that it stands in for."""

    __slots__ = ()
    plain: type[Tensor]

    def shed(self: Any) -> None:
        release(self)
        # It may have recompute's mark back.
        if isinstance(self, TemporarySubclass) and not isinstance(self, _Watched):
            self.shed()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return run_while_compiling(cls.plain, func, args, kwargs)
        if func in _QUERIES:
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        if args and (state := _watches.get(id(y := args[0]))) is not None:
            with no_torch_function():
                if is_idle_call(func, kwargs, y.dim()):
                    return y
                activation = activation_of(func, args[1:], kwargs, y)
                can_fuse = activation is not None and state.can_fuse(y)
            if activation is not None and can_fuse:
                return state.fuse(y, activation, func, kwargs)
        watched = [
            tensor for tensor in tensors_in(*args, *kwargs.values()) if id(tensor) in _watches
        ]
        if not watched:
            # It lies in a container that torch looks into and we do not.
            with no_subclass_torch_function():
                return func(*args, **kwargs)
        for tensor in watched:
            release(tensor)
        return func(*args, **kwargs)


@functools.cache
def _watched_class(plain: type[Tensor]) -> type[Tensor]:
    members = {"__slots__": (), "__module__": plain.__module__, "plain": plain}
    return type(plain.__name__, (_Watched, plain), members)
