"""How to compute a norm's output again, from what its own backward pass keeps anyway.

Weights are copied, since FSDP frees them after the forward pass. They are small.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Recipe = Callable[[], Tensor]
"""Returns a new tensor each time. Runs with gradients and autocast off."""


class Watched:
    """A tensor that is needed in backward, with the check for changes that autograd would make."""

    def __init__(self, tensor: Tensor) -> None:
        # A result would keep its own node alive, in a cycle. A weight must stay the same object,
        # because sharding swaps its data.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = tensor._version

    def __call__(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self.tensor.dtype} tensor of shape "
                f"{tuple(self.tensor.shape)}. Make that operation out of place."
            )
        return self.tensor


def group_norm_recipe(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Recipe | None:
    """One multiply-add per element, from the input and statistics that the kernel saved."""
    node: Any = output.grad_fn
    while node.name() in ("AliasBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]
    if node.name() != "NativeGroupNormBackward0":
        return None
    input = Watched(node._saved_input)
    batch, channels, *space = output.shape
    mean, scale = (
        statistic.float().reshape(batch, node._saved_group, 1)
        for statistic in (node._saved_result1, node._saved_result2)
    )
    grouped = (node._saved_group, channels // node._saved_group)
    scale = scale.expand(batch, *grouped) if weight is None else scale * weight.reshape(grouped)
    shift = -mean * scale if bias is None else bias.reshape(grouped) - mean * scale
    scale, shift = (part.reshape(batch, channels, *[1] * len(space)) for part in (scale, shift))
    dtype = output.dtype
    # With out=, a GPU computes in float32 and rounds once, without a float32 tensor.
    return lambda: torch.addcmul(shift, input(), scale, out=torch.empty_like(input(), dtype=dtype))


def rerun_recipe(
    compute: Callable[..., Tensor], input: Tensor, *weights: Tensor | None
) -> Recipe | None:
    """For norms over the last dimensions, whose kernel finds the statistics in the same pass."""
    watched = Watched(input)
    copies = [None if weight is None else weight.clone() for weight in weights]
    return lambda: compute(watched(), *copies)
