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


class Watched:
    """A tensor that is needed in backward, with the check for changes that autograd would make."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # A result would keep its own node alive, in a cycle. A weight must stay the same object,
        # because sharding swaps its data.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self.version = version_of(tensor)

    def __call__(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise modified_error(self.tensor)
        return self.tensor


def modified_error(tensor: Tensor) -> RuntimeError:
    """Autograd leaves this check to whoever sets saved-tensor hooks."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)}. Make that operation "
        "out of place."
    )
