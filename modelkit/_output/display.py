"""A `repr` that shows tensors and arrays by shape, dtype and device, at any depth."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from modelkit._torch.tracing import has_readable_values


def describe_fields(value: Any, names: Iterable[str], parents: tuple[int, ...] = ()) -> str:
    parents = (*parents, id(value))
    shown = (f"{name}={_describe(getattr(value, name), parents)}" for name in names)
    return f"{type(value).__name__}({', '.join(shown)})"


def shown_fields(value: Any) -> list[str]:
    """A dataclass's fields; if it is also a mapping, those that are keys."""
    return [
        field.name
        for field in dataclasses.fields(value)
        if field.repr and (not isinstance(value, Mapping) or field.name in value)
    ]


def _value_or_shape(tensor: torch.Tensor) -> str:
    """A scalar is nearly always a loss, so its value is what the reader wants."""
    if torch.nn.parameter.is_lazy(tensor):
        return "shape=unknown"
    if tensor.is_nested:
        return "shape=nested"
    if tensor.ndim == 0 and has_readable_values(tensor):
        with contextlib.suppress(RuntimeError):  # Some dtypes, such as packed bits, have no item().
            number = tensor.item()
            return str(number) if isinstance(number, int) else f"{number:.5g}"
    return f"shape={tuple(tensor.shape)}"


def _describe(value: Any, parents: tuple[int, ...]) -> str:
    kind = type(value).__name__
    if id(value) in parents:
        return "..."
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{kind}({_value_or_shape(value)}, dtype={dtype}, device={value.device})"
    if isinstance(value, type):
        return repr(value)
    if getattr(value, "ndim", 0) and hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{kind}(shape={tuple(value.shape)}, dtype={value.dtype})"
    if dataclasses.is_dataclass(value):
        return describe_fields(value, shown_fields(value), parents)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return describe_fields(value, value._fields, parents)

    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        items = ", ".join(f"{key!r}: {_describe(item, parents)}" for key, item in value.items())
        text = f"{{{items}}}"
    elif isinstance(value, (list, tuple, deque)):
        items = ", ".join(_describe(item, parents) for item in value)
        text = f"({items}{',' * (len(value) == 1)})" if type(value) is tuple else f"[{items}]"
    else:
        return repr(value)
    return text if type(value) in (dict, list, tuple) else f"{kind}({text})"
