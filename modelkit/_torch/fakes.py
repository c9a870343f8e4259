"""Recognise fake tensors, which have a shape, a dtype and a device but no data."""

import functools
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

T = TypeVar("T", bound=Tensor)


def is_fake(tensor: Tensor) -> bool:
    """False while compiling, where a fake tensor stands for a real one."""
    return not torch.compiler.is_compiling() and isinstance(tensor, FakeTensor)


def runs_as_fake(tensor: Tensor) -> bool:
    """Whether Python runs on a fake tensor: in a simulation, or an export that is not strict."""
    return not torch.compiler.is_dynamo_compiling() and isinstance(tensor, FakeTensor)


def fake_as_subclass(tensor: Tensor, cls: type[T]) -> T:
    """`as_subclass` raises for a fake tensor. This gives one that is both fake and a `cls`."""
    view: Any = tensor.view_as(tensor)
    view.__class__ = _also_fake(cls)
    return cast(T, view)


@functools.cache
def _also_fake(cls: Any) -> type:
    return type(cls.__name__, (cls, FakeTensor), {})
