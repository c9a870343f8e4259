"""What an op is called, and which tensors it writes."""

from typing import Any

import torch
from torch import Tensor

from modelkit.amp._ops import tensors_in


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
