"""One autograd node for a norm and its activation, which keeps only the norm's input."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import is_transformed, no_torch_function
from modelkit._torch.fakes import is_fake
from modelkit._torch.kernels import is_dispatch_watched
from modelkit.amp._fused import formula, launch
from modelkit.amp._fused.activations import Activation
from modelkit.amp._fused.operands import copy_subclass, is_readable
from modelkit.amp._layers._activations import offer_recipe
from modelkit.amp._recompute import Recipe, VersionChecked


@dataclasses.dataclass(slots=True)
class NormCall:
    """One call of a norm layer."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    groups: int
    eps: float
    statistics: Any = None
    """Each channel's scale, bias, mean and 1 / deviation, once the kernel has run."""

    def run(self, activation: Activation) -> Tensor:
        """Compute the norm and the activation at once."""
        with no_torch_function():
            y: Tensor = FusedNorm.apply(
                None, self.x, self.weight, self.bias, activation.slope, self, activation, None
            )
        copy_subclass(y, self.x)
        return y

    def activate(self, y: Tensor, activation: Activation, compute: Callable[[], Tensor]) -> Tensor:
        """Let `compute` activate the norm's output `y`, but give its result the fused backward."""
        with no_torch_function():
            result: Tensor = FusedNorm.apply(
                y, self.x, self.weight, self.bias, activation.slope, self, activation, compute
            )
        if result is not y:
            copy_subclass(result, y)
        return result

    def offer(self, result: Tensor, activation: Activation) -> None:
        """Let recompute rebuild `result` with one launch."""
        offer_recipe(result, self.x, lambda: self.recipe(activation))

    def recipe(self, activation: Activation) -> Recipe:
        x, statistics, groups = VersionChecked(self.x), self.statistics, self.groups
        kind, leak, slope, _ = activation
        # A copy, since FSDP frees its weights after the forward pass.
        slope = None if slope is None else slope.detach().clone()
        return lambda: _compute("norm_again", x(), statistics, slope, groups, kind, leak)


class FusedNorm(torch.autograd.Function):
    """activation(norm(x)), whose backward sends its gradient straight to `x` and the weights.

    `y` is the norm's output if that was computed by itself first, and otherwise None. Backward
    skips `y`, which is right only while nobody else can use it or ask for its gradient. Once
    someone can, set the node's `goes_through_y`: backward then gives `y` its gradient, and the
    norm's own node does the rest.
    """

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Tensor | None,
        norm: NormCall,
        activation: Activation,
        compute: Callable[[], Tensor] | None,
    ) -> Tensor:
        ctx.options = options = norm.groups, norm.eps, activation.kind, activation.leak
        ctx.goes_through_y = False
        if compute is None:
            result, norm.statistics = _compute("norm", x, weight, bias, slope, *options)
        elif (result := compute()) is y:
            ctx.mark_dirty(y)
        ctx.save_for_backward(x, weight, bias, slope, norm.statistics)
        # When backward skips `y`, autograd still calls the norm's node. Let it get None, not zeros.
        ctx.set_materialize_grads(False)
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 8
        # Unpacking may run a checkpointed forward pass again, which has to see subclasses.
        saved = ctx.saved_tensors
        with no_torch_function():
            return *_gradients(ctx, dy, *saved), None, None, None


def _gradients(
    ctx: Any,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Any,
    statistics: Tensor,
) -> tuple[Tensor | None, ...]:
    """The gradients of y, x, weight, bias and slope. Autograd casts each to the right dtype."""
    groups, eps, kind, leak = ctx.options
    _, wants_x, wants_weight, wants_bias, wants_slope = ctx.needs_input_grad[:5]
    dz = dx = dweight = dbias = dslope = None
    if not (ctx.goes_through_y or torch.is_grad_enabled() or is_transformed()) and is_readable(dy):
        # Someone else's saved-tensor hooks may have changed the strides.
        statistics, slope = statistics.contiguous(), slope if slope is None else slope.contiguous()
        with contextlib.suppress(launch.KernelError):
            dx, shares = _launcher(x).norm_backward(x, dy, statistics, slope, groups, kind, leak)
            if wants_weight or wants_bias or wants_slope:
                dbias, dweight, dslope, _, _ = shares.sum(0).unbind()
    if dx is None:
        dz, dx, dweight, dbias, dslope = formula.backward(
            x, dy, weight, bias, slope, groups, eps, kind, leak
        )
    dslope = dslope.sum_to_size(slope.shape) if wants_slope and dslope is not None else None
    if ctx.goes_through_y:
        return dz, None, None, None, dslope
    return (
        None,
        dx if wants_x else None,
        dweight if wants_weight else None,
        dbias if wants_bias else None,
        dslope,
    )


def _compute(name: str, x: Tensor, *arguments: Any) -> Any:
    try:
        return getattr(_launcher(x), name)(x, *arguments)
    except launch.KernelError:
        return getattr(formula, name)(x, *arguments)


def _launcher(tensor: Tensor) -> Any:
    """`launch`, or the operators of the same names where something has to see each op."""
    if torch.compiler.is_compiling() or is_dispatch_watched() or is_fake(tensor):
        return importlib.import_module("modelkit.amp._fused.operators")
    return launch
