"""Fuse a norm's backward pass with that of its activation, in a block whose code we do not know.

We watch the norm's output until its block returns. If the first op on it is a known activation, and
nothing has written to it, torch computes that activation and we give the result the fused node.
"""

from typing import Any

from torch import Tensor

from modelkit._torch.autograd import (
    is_copy_on_write,
    mark_copy_on_write,
    no_torch_function,
    version_of,
)
from modelkit._torch.fakes import is_fake
from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._fused.activations import NONE, activation_of, is_no_op_call
from modelkit.amp._fused.node import NormCall
from modelkit.amp._layers._activations import FOLLOWERS, offer_recipe
from modelkit.amp._recompute import may_hook, release, unwatched


class NextActivation:
    """Gets the next op on `y`, the output of `norm`, and fuses it if it is an activation."""

    def __init__(self, y: Tensor, norm: NormCall) -> None:
        self.norm = norm
        self.node: Any = None
        """The activation's autograd node, once it has been fused."""
        with no_torch_function():
            self.versions = self._versions_now(y)
            # Mark `y` copy-on-write. Any write removes the mark, even one that does not raise the
            # tensor's version. If recompute has set the mark, it is not ours to remove.
            self.owns_seal = not (is_fake(y) or is_copy_on_write(y)) and mark_copy_on_write(y)

    def run(self, y: Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with no_torch_function():
            if is_no_op_call(func, kwargs, y.dim()):
                return y
            activation = activation_of(func, args, kwargs, y)
            if activation is None or not self._can_fuse(y):
                return NotImplemented

        def compute() -> Any:
            # Gradients are off here, so autocast must not cache its copy of the slope.
            slope = activation.slope
            return func(y, **kwargs) if slope is None else func(y, slope.detach())

        self._unseal(y)
        with unwatched(y):
            result = self.norm.activate(y, activation, compute)
        if result is y:
            # The activation has overwritten `y`, so nobody can ask for the norm's gradient.
            release(y)
        else:
            with no_torch_function():
                self.node = result.grad_fn
        # torch's activation saw the rounded output, so the recipe has to round before it too.
        follow, norm = FOLLOWERS[func], self.norm
        offer_recipe(result, norm.x, lambda: follow(func, norm.recipe(NONE), args, kwargs, []))
        return result

    def end(self, y: Tensor) -> None:
        self._unseal(y)
        if self.node is not None:
            self.node.goes_through_y = True

    def _can_fuse(self, y: Tensor) -> bool:
        """Whether the norm's input still gives `y`, and the op runs as the norm did."""
        if self.node is not None or not may_hook() or autocast_dtype(y) != y.dtype:
            return False
        is_unwritten = is_fake(y) or is_copy_on_write(y)
        return is_unwritten and self.versions == self._versions_now(y)

    def _versions_now(self, y: Tensor) -> list[int]:
        tensors = y, self.norm.x, self.norm.weight, self.norm.bias
        return [version_of(t) for t in tensors if t is not None]

    def _unseal(self, y: Tensor) -> None:
        if self.owns_seal:
            self.owns_seal = False
            with no_torch_function():
                y.data_ptr()
