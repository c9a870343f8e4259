"""What a layer needs to say how its output is computed again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modelkit._torch.autograd import version_of

Recipe = Callable[[], Tensor]
"""Returns a new tensor each time. Runs with gradients and autocast off."""
Follower = Callable[[Any, Recipe, tuple[Any, ...], dict[str, Any], list[Tensor]], Recipe | None]
"""The recipe of an op's result, if it has one.

It is given the op, the recipe of its first argument, its other arguments by position and by
keyword, and the tensors that it saved.
"""


class VersionChecked:
    """A tensor that is needed in backward, with the check for changes that autograd would make."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Detach a non-leaf, which would otherwise form a reference cycle with its autograd node.
        # Keep a leaf as the same object, because sharding swaps the data of a weight.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self.version = version_of(tensor)

    def __call__(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise modified_error(self.tensor)
        return self.tensor


def modified_error(tensor: Tensor) -> RuntimeError:
    """Build the error for a saved tensor that was changed in place before backward.

    Autograd skips its own check for tensors that pass through saved-tensor hooks.
    """
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)}. Make that operation "
        "out of place."
    )
