"""What autograd holds in place of a tensor, and when we may give it that."""

from typing import Any

import torch
from torch import Tensor

from modelkit._torch.autograd import (
    can_add_saved_tensor_hooks,
    is_transformed,
    no_autocast,
    no_torch_function,
    version_of,
)
from modelkit.amp._recompute.recipes import Recipe, modified_error


def may_hook() -> bool:
    """Whether we may set saved-tensor hooks. Ours would hide others, such as checkpointing's."""
    return torch.is_grad_enabled() and not is_transformed() and can_add_saved_tensor_hooks()


class Saved:
    """A tensor with autograd's check for changes, until a recipe takes its place."""

    __slots__ = ("source", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | Recipe = tensor
        with no_torch_function():
            self.version = version_of(tensor)

    def unpack(self) -> Tensor:
        source = self.source
        with no_torch_function():
            if isinstance(source, Tensor):
                if version_of(source) != self.version:
                    raise modified_error(source)
                return source
            with no_autocast():
                if not torch.is_grad_enabled():
                    return source()
                with torch.no_grad():
                    return source()


def held_by(packed: Any) -> Any:
    """The tensor in a node's saved-tensor slot, or None if a recipe has replaced it."""
    if not isinstance(packed, Saved):
        return packed
    return packed.source if isinstance(packed.source, Tensor) else None
