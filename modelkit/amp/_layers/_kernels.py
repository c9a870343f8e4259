"""What decides which of torch's kernels a norm takes."""

import torch
from torch import Tensor


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def is_cpu(tensor: Tensor) -> bool:
    """Tests replace this, to take a GPU's path with the CPU's kernels."""
    return tensor.is_cpu


def can_stay(input: Tensor, dtype: torch.dtype) -> bool:
    """Whether to hand `input` to a half kernel. The compiler fuses the casts of the other way."""
    return input.dtype == dtype and not torch.compiler.is_compiling()
