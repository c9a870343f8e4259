"""Find the modules that call a fused norm, and which of their norms feed an activation alone."""

from collections.abc import Collection

from torch import nn

from modelkit._modules.walk import walk
from modelkit._modules.wrappers import wrapped_name
from modelkit.amp._fused.steps import Block
from modelkit.amp._pairs import KnownBlocks
from modelkit.amp._steps.forward import is_callable, runs_forward_of


def block_steps(
    model: nn.Module, norms: Collection[nn.Module], known: KnownBlocks
) -> dict[nn.Module, Block]:
    """A step for the nearest module above each of `norms` that can be called."""
    by_path = dict(walk(model, remove_duplicate=False)) if norms else {}
    blocks = set()
    for path in [path for path, module in by_path.items() if module in norms]:
        while path:
            path = path.rpartition(".")[0]
            if is_callable(above := by_path[path]) and wrapped_name(above) is None:
                blocks.add(above)
                break
    return {block: _step_for(block, known) for block in blocks}


def _step_for(block: nn.Module, known: KnownBlocks) -> Block:
    for cls, pairs_of in known.items():
        if runs_forward_of(block, cls):
            return Block(pairs_of(block))
    return Block(None if runs_forward_of(block, nn.Sequential) else ())
