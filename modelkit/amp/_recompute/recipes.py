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

    __slots__ = ("has_node", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # A result would keep its own node alive, in a cycle. A weight must stay the same object,
        # because sharding swaps its data.
        self.has_node = tensor.grad_fn is not None
        self.tensor = tensor.detach() if self.has_node else tensor
        self.version = version_of(tensor)

    def __call__(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self.tensor.dtype} tensor of shape "
                f"{tuple(self.tensor.shape)}. Make that operation out of place."
            )
        return self.tensor
