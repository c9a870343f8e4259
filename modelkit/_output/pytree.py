"""Registration with torch's pytree, which DDP, vmap, checkpointing and export go through.

Exported programs store the type's name and the list of keys, so neither may change its format.
"""

from collections.abc import Iterable
from typing import Any

from modelkit._output.construction import restore
from modelkit._torch.graphs import MappingKey, register_pytree_node


def _flatten(output: dict[str, Any]) -> tuple[list[Any], list[str]]:
    return list(output.values()), list(output.keys())


def _flatten_with_keys(output: dict[str, Any]) -> tuple[list[tuple[Any, Any]], list[str]]:
    return [(MappingKey(key), value) for key, value in output.items()], list(output.keys())


def register_pytree(cls: Any) -> None:
    def unflatten(values: Iterable[Any], keys: list[str]) -> Any:
        # The leaves may be stand-ins, such as shapes or batch dimensions: skip __post_init__.
        output = dict.__new__(cls)
        restore(output, dict(zip(keys, values, strict=True)))
        return output

    register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
