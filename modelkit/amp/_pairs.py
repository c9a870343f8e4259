"""How an adapter tells `fused=True` that a block gives a norm's output to an activation alone."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Pairs = tuple[tuple[str, str | None], ...]
"""For each such norm, its name in the block and that of the activation module.

None in place of the second name says that the block calls an activation function.
"""
KnownBlocks = Mapping[type[nn.Module], Callable[[Any], Pairs]]
"""A block's class -> a function that gives the pairs of one of its instances."""
