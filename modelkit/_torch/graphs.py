"""The private parts of `torch.compile`, TorchScript and pytree."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._pytree import SUPPORTED_NODES, MappingKey, register_pytree_node

__all__ = [
    "MappingKey",
    "called_not_traced",
    "is_packed_weight",
    "pytree_node",
    "register_pytree_node",
    "script_attributes",
    "script_graphs",
]

F = TypeVar("F", bound=Callable[..., Any])


def called_not_traced(function: F) -> F:
    """Have `torch.compile` call `function` and take its result as a constant.

    This is `torch.compiler.assume_constant_result`, which would import `torch._dynamo`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def pytree_node(cls: type) -> Any:
    """The `flatten_fn`, `flatten_with_keys_fn` and `unflatten_fn` that a class has, or None."""
    return SUPPORTED_NODES.get(cls)


def script_attributes(module: Any) -> list[object]:
    """The attributes of a scripted module, as (name, value) pairs."""
    found = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    return list(found["named_attributes"])


def script_graphs(module: Any) -> Iterator[Any]:
    """The graph of each method of a scripted module."""
    return (module._c._get_method(name).graph for name in module._c._method_names())


def is_packed_weight(value: Any) -> bool:
    """Whether `value` is the object in which a quantised layer of torch's holds its weights."""
    return isinstance(value, torch.ScriptObject) and ".quantized." in value._type().qualified_name()
