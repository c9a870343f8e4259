"""What scripted, frozen and exported modules keep in their graph instead of on the module."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.quantised import can_compute
from modelkit._torch.graphs import (
    called_not_traced,
    is_packed_weight,
    script_attributes,
    script_graphs,
)


class _Described(NamedTuple):
    """Stands in for a tensor that is not there to be read."""

    dtype: torch.dtype
    device: torch.device


def graph_tensors(module: nn.Module) -> Iterable[tuple[str, Any]]:
    """An exported module's example input, or a scripted one's attributes and constants."""
    if is_a(module, "torch.jit", "ScriptModule"):
        return (("", tensor) for value in _script_values(module) for tensor in _tensors(value))
    example = _first_floating_input(module) if _is_exported(module) else None
    return [] if example is None else [("", _Described(example[0], example[1]))]


def asserted_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype that an exported module insists on for its first floating input.

    Export adds that check wherever the model casts its input, so the weights may have another.
    """
    example = _first_floating_input(module) if _is_exported(module) else None
    return example[0] if example is not None and example[2] else None


def _is_exported(module: nn.Module) -> bool:
    return is_a(module, "torch.export", "_StatefulGraphModule", "UnflattenedModule")


@called_not_traced
def _first_floating_input(module: Any) -> tuple[torch.dtype, torch.device, bool] | None:
    """Its dtype and device when the module was exported, and whether the graph checks them."""
    for node in module.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        if isinstance(example, Tensor) and can_compute(example.dtype):
            is_checked = any("_assert_tensor_metadata" in str(user.target) for user in node.users)
            return example.dtype, example.device, is_checked
    return None


def _script_values(module: Any) -> Iterator[object]:
    yield from script_attributes(module)
    for graph in script_graphs(module):
        yield from _constants(graph)


def _constants(block: Any) -> Iterator[object]:
    """Constants in the order of their use. Freezing declares them in no useful order."""
    for node in block.nodes():
        for value in node.inputs():
            source = value.node()
            if source.kind() == "prim::ConstantMKLDNNTensor":
                yield source.t("value")
            elif source.kind() == "prim::Constant":
                constant = value.toIValue()
                # Tracing turns a Python number into a float64 scalar, whatever the model's dtype.
                if not (isinstance(constant, Tensor) and constant.dim() == 0):
                    yield constant
        for inner in node.blocks():
            yield from _constants(inner)


def _tensors(value: Any) -> Iterator[Tensor | _Described]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
    elif is_packed_weight(value):
        # Packed weights run in float32 on the CPU.
        yield _Described(torch.float32, torch.device("cpu"))
