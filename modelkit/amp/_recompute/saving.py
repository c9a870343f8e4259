"""What autograd holds in place of a tensor, and when we may give it that."""

from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import (
    can_add_saved_tensor_hooks,
    is_transformed,
    no_autocast,
    no_torch_function,
)
from modelkit.amp._recompute.recipes import Recipe, Watched


def may_hook() -> bool:
    """False inside another's saved-tensor hooks, such as checkpointing's: ours would hide them."""
    return torch.is_grad_enabled() and not is_transformed() and can_add_saved_tensor_hooks()


class Saved:
    """A tensor with autograd's check for changes, or a recipe that has taken its place."""

    __slots__ = ("source",)

    def __init__(self, tensor: Tensor) -> None:
        with no_torch_function():
            self.source: Recipe = Watched(tensor)

    def unpack(self) -> Tensor:
        with no_torch_function(), no_autocast():
            if not torch.is_grad_enabled():
                return self.source()
            with torch.no_grad():
                return self.source()


def held_by(packed: Any) -> Any:
    """What a node's saved-tensor slot keeps alive in plain sight. A recipe gives None."""
    if not isinstance(packed, Saved):
        return packed
    return packed.source.tensor if isinstance(packed.source, Watched) else None
