"""The steps of a fused norm and of the module that calls it."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._stored import old_names
from modelkit._torch.autograd import is_transformed, no_torch_function
from modelkit._torch.fakes import is_fake
from modelkit._torch.kernels import is_jit_tracing
from modelkit.amp._fused.activations import NONE
from modelkit.amp._fused.follow import NextActivation
from modelkit.amp._fused.node import NormCall
from modelkit.amp._fused.operands import is_input, is_weight_for
from modelkit.amp._fused.pairs import PendingNorm, paired_norms
from modelkit.amp._fused.plan import fits
from modelkit.amp._fused.trust import is_trusted
from modelkit.amp._pairs import Pairs
from modelkit.amp._recompute import claim, may_hook, release
from modelkit.amp._steps.attached import Call, Step
from modelkit.amp._steps.patches import knows_forward


@knows_forward
@dataclasses.dataclass(frozen=True)
class Fused:
    """The step of a norm. Whatever a kernel cannot do is left to the `ordinary` step."""

    ordinary: Step
    count_groups: Callable[[Any, Tensor], int | None]
    """Given the layer and its input. None if no kernel does what the layer would."""

    def __call__(self, layer: Any, call: Call, /, input: Tensor) -> Any:
        norm = None if torch.compiler.is_compiling() else self._norm_for(layer, input)
        if norm is None:
            return self.ordinary(layer, call, input)
        # A checkpointed part must save the same tensors when it runs again, perhaps outside its
        # block. So under saved-tensor hooks, the norm is not fused with its activation.
        block = _thread.block if may_hook() or not torch.is_grad_enabled() else None
        if block is not None and block.is_paired(layer):
            return PendingNorm(norm)
        y = norm.run(NONE)
        with no_torch_function():
            has_backward = y.requires_grad
        norm.offer(y, NONE)
        if block is not None and has_backward:
            block.outputs.append(weakref.ref(y))
            claim(y, NextActivation(y, norm))
        return y

    def _norm_for(self, layer: Any, x: object) -> NormCall | None:
        if not isinstance(x, Tensor) or is_transformed() or is_jit_tracing():
            return None
        with no_torch_function():
            if not is_input(x) or not (groups := self.count_groups(layer, x)):
                return None
        # A parametrisation runs here.
        weight, bias = layer.weight, layer.bias
        with no_torch_function():
            if not all(each is None or is_weight_for(x, each) for each in (weight, bias)):
                return None
            if fits(x.shape, groups) and (is_fake(x) or is_trusted(x.device, x.dtype)):
                return NormCall(x, weight, bias, groups, float(layer.eps))
        return None


@dataclasses.dataclass(frozen=True)
class Block:
    """The step of a module that calls a fused norm, and so may call the activation after it."""

    pairs: Pairs | None = ()
    """None for a module that runs its children in sequence."""

    @property
    def knows_forward(self) -> bool:
        return self.pairs != ()

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        outer, running = _thread.block, _RunningBlock(module, self.pairs)
        try:
            _thread.block = running
            return call(*args, **kwargs)
        finally:
            _thread.block = outer
            for reference in running.outputs:
                if (y := reference()) is not None:
                    release(y)


class _RunningBlock:
    def __init__(self, module: nn.Module, pairs: Pairs | None) -> None:
        self.module, self.pairs = module, pairs
        self.paired: set[nn.Module | None] | None = None
        self.outputs: list[weakref.ref[Tensor]] = []
        """The norms' outputs that are being watched for an activation."""

    def is_paired(self, layer: nn.Module) -> bool:
        if self.paired is None:
            self.paired = paired_norms(self.module, self.pairs)
        return layer in self.paired


class _Thread(threading.local):
    block: _RunningBlock | None = None
    """The innermost block that is running."""


_thread = _Thread()

__getattr__ = old_names(__name__)
