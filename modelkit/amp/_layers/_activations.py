"""The functions whose result can be rebuilt from a norm's output."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from modelkit.amp._recompute import Recipe, remember

# Each is deterministic, and keeps its input or its result and nothing else.
_ACTIVATIONS = {
    *(F.silu, F.gelu, F.mish, F.hardswish, F.elu, F.relu6, F.hardtanh, F.leaky_relu, F.leaky_relu_),
    *(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
}


def offer_recipe(output: Tensor, input: Tensor, make_recipe: Callable[[], Recipe | None]) -> None:
    """Let recompute rebuild a norm's `output`, and the activations after it."""
    remember(output, input, make_recipe, _ACTIVATIONS)
