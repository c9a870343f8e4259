"""The launches as torch operators, for dispatch modes, tracers and fake tensors.

Those cannot see a Triton kernel, and would take its result for uninitialised memory. An operator
costs more host time than a launch, so it is used, and this module imported, only for them.
"""

from typing import Any

import torch
from torch import Tensor

from modelkit.amp._fused import launch

norm = torch.library.custom_op("modelkit::fused_norm", launch.norm, mutates_args=())
norm_again = torch.library.custom_op(
    "modelkit::fused_norm_again", launch.norm_again, mutates_args=()
)
norm_backward = torch.library.custom_op(
    "modelkit::fused_norm_backward", launch.norm_backward, mutates_args=()
)


def _like(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(launch.dense(x))


norm.register_fake(lambda x, *others: (_like(x), launch.table(x, 4)))
norm_again.register_fake(_like)
norm_backward.register_fake(lambda x, *others: (_like(x), launch.table(x, 5)))
