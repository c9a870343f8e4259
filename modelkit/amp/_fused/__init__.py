"""GroupNorm and InstanceNorm, with the activation after them, as Triton kernels.

Each call of a norm takes one of four paths, which all give the same gradients:

- We know that an activation comes next (`pairs`): one kernel computes both.
- We do not know (`follow`): the norm's kernel runs. If the next op on its output turns out to be an
  activation, the two share one backward pass.
- Under checkpointing or other saved-tensor hooks, or when the norm is called by itself, its kernel
  runs alone.
- The kernels cannot take the input, or have failed their check on this device (`trust`): the norm
  runs as it would with fused=False.

Read the files in this order:

1. `blocks` finds the modules that call a norm, and `steps` chooses the path for each call.
2. `pairs` and `follow` are the first two paths. `operands` and `activations` say which tensors and
   activations the kernels accept, and `trust` checks the kernels against torch.
3. `node` is the autograd function. `formula` is its fallback in torch's own ops.
4. `launch` starts the Triton `kernels`, with the grids and tiles from `plan`. `operators` wraps the
   launches as torch operators, for tracers and fake tensors.
"""

from modelkit.amp._fused.blocks import block_steps
from modelkit.amp._fused.steps import Fused

__all__ = ["Fused", "block_steps"]
