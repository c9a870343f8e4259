"""Compute a norm and its activation in one kernel, where nothing else reads the norm's output.

We know that only of a `Sequential` and of the blocks that an adapter lists, and only while no hook
or wrapper lies between the two. There the norm returns a `PendingNorm`, and the activation's own
call runs both.
"""

from collections import Counter
from typing import Any, NoReturn

import torch
from torch import nn

from modelkit._torch.autograd import no_torch_function
from modelkit._torch.kernels import is_called_directly
from modelkit._torch.modules import child_slots
from modelkit.amp._fused.activations import (
    MODULES,
    NONE,
    activation_of,
    is_no_op_call,
    is_no_op_module,
)
from modelkit.amp._fused.node import NormCall
from modelkit.amp._pairs import Pairs
from modelkit.amp._steps.forward import Forward, steps_of
from modelkit.amp._steps.patches import is_unpatched


def paired_norms(block: nn.Module, pairs: Pairs | None) -> set[nn.Module | None]:
    """Find the block's norms whose output goes only to an activation.

    `pairs` is None for a `Sequential`, whose pairs follow from the order of its children.
    """
    children = child_slots(block)
    found = set()
    if pairs is None:
        leads_to_activation = False
        for child in reversed(children.values()):
            if leads_to_activation and _is_bare_norm(child):
                found.add(child)
            passes_on = leads_to_activation and is_no_op_module(child)
            leads_to_activation = (passes_on or type(child) in MODULES) and _is_bare(child)
    for name, follower in pairs or ():
        child = children.get(follower or "")
        is_activation = follower is None or (type(child) in MODULES and _is_bare(child))
        if is_activation and _is_bare_norm(norm := children.get(name)):
            found.add(norm)
    # A norm with two places in the block may be followed by something else in the other.
    places = Counter(children.values())
    return {norm for norm in found if places[norm] == 1}


def _is_bare(module: Any) -> bool:
    return (
        "forward" not in vars(module) and is_unpatched(type(module)) and is_called_directly(module)
    )


def _is_bare_norm(module: Any) -> bool:
    """Whether the fused step's result reaches the caller with no other step or hook between."""
    if module is None or type(vars(module).get("forward")) is not Forward:
        return False
    return len(steps_of(module)) == 1 and is_called_directly(module)


class PendingNorm:
    """Stands for a norm's output on its way to the activation.

    It is not a tensor. So if we were wrong about a block's code, that code raises an error, and
    cannot read values that were never computed.
    """

    __slots__ = ("had_grad", "norm")

    def __init__(self, norm: NormCall) -> None:
        self.norm: NormCall | None = norm
        self.had_grad = torch.is_grad_enabled()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self, kwargs = args[0] if args else None, kwargs or {}
        if not isinstance(self, PendingNorm) or self.had_grad != torch.is_grad_enabled():
            _refuse()
        norm = self.norm or _refuse()
        with no_torch_function():
            if is_no_op_call(func, kwargs, norm.x.dim()):
                return self
            activation = activation_of(func, args[1:], kwargs, norm.x)
        self.norm = None
        y = norm.run(activation or NONE)
        norm.offer(y, activation or NONE)
        return y if activation else func(y, *args[1:], **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MISUSED)


_MISUSED = (
    "fused=True took this block for one that gives its norm's output to the activation alone, but "
    "its code does something else. Optimise the model with fused=False."
)


def _refuse() -> NoReturn:
    raise RuntimeError(_MISUSED)
