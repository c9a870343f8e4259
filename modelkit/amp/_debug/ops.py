"""What an op is called, and which tensors it writes."""

from typing import Any

from torch import Tensor

from modelkit._torch.operators import schema_of
from modelkit.amp._ops import tensors_in


def op_name(op: Any) -> str:
    return schema_of(op).name


def is_view(op: Any) -> bool:
    return schema_of(op).is_view


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that the op declares it writes."""
    return _tensors_at(schema_of(op).written, args, kwargs)


def statistics_of(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The running statistics that a batch norm's op may update, though it declares no write."""
    return _tensors_at(schema_of(op).statistics, args, kwargs)


def _tensors_at(
    places: tuple[tuple[int, str], ...], args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    return tensors_in(*(args[i] if i < len(args) else kwargs.get(name) for i, name in places))
