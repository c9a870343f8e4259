"""The private ways to tell storages apart and to exchange tensors' contents."""

import torch
from torch import Tensor


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one storage, also if that is empty or on the meta device."""
    return int(tensor.untyped_storage()._cdata)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Like `torch.utils.swap_tensors`, but each keeps its class, attributes and weak references."""
    torch._C._swap_tensor_impl(tensor, other)
