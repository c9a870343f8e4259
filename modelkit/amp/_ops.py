"""Which tensors an op reads and writes, and what kind of tensors they are."""

from typing import Any

import torch
from torch import Tensor


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def _has_schema(op: Any) -> bool:
    """A higher-order op, such as `cond` or `flex_attention`, has none, and is taken as a whole."""
    return isinstance(op, torch._ops.OpOverload)


def op_name(op: Any) -> str:
    return str((op.overloadpacket if _has_schema(op) else op).__name__)


def is_view(op: Any) -> bool:
    if not _has_schema(op):
        return False
    return bool(op.is_view) or torch.Tag.inplace_view in op.tags or op_name(op) == "_unsafe_view"


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    is_mutable = _has_schema(op) and op._schema.is_mutable
    for index, argument in enumerate(op._schema.arguments if is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            found += tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
    return found


def is_wrapper(cls: type[Tensor]) -> bool:
    """Whether tensors of this class hold other tensors in place of data, as a DTensor does."""
    if cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not any(base.__name__ == "FakeTensor" for base in cls.__mro__)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of its own storage."""
    if is_wrapper(type(tensor)) or not torch._C._has_storage(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested
