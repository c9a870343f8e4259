"""Which dtype and device a module wants, read from the first tensor that can tell."""

from types import EllipsisType
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import check_module

Kind = Literal["compute", "storage"]
T = TypeVar("T")


@overload
def module_dtype(
    module: nn.Module, *, kind: Kind = "compute", default: EllipsisType = ...
) -> torch.dtype: ...
@overload
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: T) -> torch.dtype | T: ...
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: Any = ...) -> Any:
    """Return the dtype that a module's inputs should have, or with `kind="storage"`, that it holds.

    The first floating parameter decides, then buffers, then plain tensor attributes. Autocast is
    ignored. With nothing to go on, return `default` or raise a ValueError.

    >>> module_dtype(nn.DataParallel(nn.Linear(2, 2).half()))
    torch.float16
    >>> module_dtype(nn.ReLU(), default=torch.float32)
    torch.float32
    """
    _check_arguments(module, kind)
    tensor = _deciding_tensor(module, any_dtype=kind == "storage")
    if tensor is not None:
        return tensor.dtype
    if default is ...:
        lacking = "tensor" if kind == "storage" else "floating tensor of 16 bits or more"
        raise ValueError(
            f"{type(module).__name__} holds no {lacking}, so it has no {kind} dtype. "
            "Pass default=torch.float32, or whichever dtype it should count as."
        )
    return default


@overload
def module_device(
    module: nn.Module, *, kind: Kind = "compute", default: EllipsisType = ...
) -> torch.device: ...
@overload
def module_device(module: nn.Module, *, kind: Kind = "compute", default: T) -> torch.device | T: ...
def module_device(module: nn.Module, *, kind: Kind = "compute", default: Any = ...) -> Any:
    """Return the device that a module's inputs go to, or with `kind="storage"`, that it is on.

    Parameters decide, then buffers, then plain tensor attributes. With nothing to go on, return
    `default` or raise a ValueError.

    >>> module_device(nn.Linear(2, 2, device="meta"))
    device(type='meta')
    """
    _check_arguments(module, kind)
    tensor = _deciding_tensor(module, any_dtype=True)
    if tensor is not None:
        return tensor.device
    if default is ...:
        raise ValueError(
            f"{type(module).__name__} holds no tensor, so it has no device. "
            'Pass default=torch.device("cpu"), or whichever device it should count as.'
        )
    return default


def _check_arguments(module: object, kind: object) -> None:
    check_module(module)
    if kind not in ("compute", "storage"):
        raise ValueError(f'kind must be "compute" or "storage", but got {kind!r}.')


def _deciding_tensor(root: nn.Module, *, any_dtype: bool) -> Tensor | None:
    """The first floating tensor. With `any_dtype`, a group that has none offers its first."""
    for members in (own_parameters, own_buffers, own_attributes):
        first = None
        for _, module in walk(root):
            for _, tensor in members(module):
                if tensor is None:
                    continue
                dtype = tensor.dtype
                # float8 counts as floating point, but only stores weights.
                if (dtype.is_floating_point or dtype.is_complex) and (
                    any_dtype or dtype.itemsize > 1
                ):
                    return tensor
                if first is None:
                    first = tensor
        if any_dtype and first is not None:
            return first
    return None
