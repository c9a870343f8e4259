"""Find the tensors among an op's arguments, and tell what kind they are."""

from typing import Any

import torch
from torch import Tensor

from modelkit._modules.classes import is_defined_in
from modelkit._torch.autograd import has_storage


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def is_wrapper(cls: type[Tensor]) -> bool:
    """Whether tensors of this class hold other tensors in place of data, as a DTensor does."""
    if cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not any(c.__name__ == "FakeTensor" and is_defined_in(c, "torch") for c in cls.__mro__)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of its own storage."""
    if is_wrapper(type(tensor)) or not has_storage(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested
