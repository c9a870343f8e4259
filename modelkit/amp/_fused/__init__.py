"""GroupNorm and InstanceNorm, with the activation after them, as Triton kernels.

A norm's step goes one of four ways, each with the same gradients:

- `pairs`: the activation is known to come next, so one kernel computes both.
- `follow`: the norm computes its output. If an activation turns out to come next, the two share
  one backward pass.
- Inside another's saved-tensor hooks, or with no block around it, the norm's kernel runs alone.
- Whatever a kernel cannot do, or has not been seen to do (`trust`), takes the row's ordinary step.
"""

from modelkit.amp._fused.blocks import block_steps
from modelkit.amp._fused.steps import Fused

__all__ = ["Fused", "block_steps"]
