"""What autograd holds in place of a tensor, and when we may give it that."""

from typing import Any

import torch
from torch import Tensor

from modelkit.amp._autocast import is_transformed
from modelkit.amp._recompute.recipes import Recipe, Watched

plainly = torch._C.DisableTorchFunction
"""Tensor subclasses, such as MetaTensor, have no part in the bookkeeping."""


def may_hook() -> bool:
    """False inside another's saved-tensor hooks, such as checkpointing's: ours would hide them."""
    autograd: Any = torch._C._autograd
    if not (torch.is_grad_enabled() and autograd._saved_tensors_hooks_is_enabled()):
        return False
    if is_transformed():
        return False
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(True) is None
    # torch 2.7 tells only by refusing to disable hooks while some are set.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


class Saved:
    """A tensor with autograd's check for changes, or a recipe that has taken its place."""

    __slots__ = ("source",)

    def __init__(self, tensor: Tensor) -> None:
        with plainly():
            self.source: Recipe = Watched(tensor)

    def unpack(self) -> Tensor:
        with plainly(), torch._C._DisableAutocast():
            if not torch.is_grad_enabled():
                return self.source()
            with torch.no_grad():
                return self.source()


def held_by(packed: Any) -> Any:
    """What a node's saved-tensor slot keeps alive in plain sight. A recipe gives None."""
    if not isinstance(packed, Saved):
        return packed
    return packed.source.tensor if isinstance(packed.source, Watched) else None
