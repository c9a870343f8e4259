"""Find what a user calls a tensor that the forward pass did not make."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors
from modelkit._torch.operators import arguments_of_running
from modelkit.amp._debug.nonfinite.values import dense_parts
from modelkit.amp._debug.tracking import Running

_MEMBERS = {"weight": own_parameters, "buffer": own_buffers, "attribute": own_attributes}


def name_of(tensor: Tensor, model: nn.Module, running: Sequence[Running]) -> tuple[str, str] | None:
    """Its role, which is "input", "weight", "buffer" or "attribute", and its name."""
    storage = tensor.untyped_storage()
    for role, name, candidate in _candidates(model, running):
        if any(part.untyped_storage() is storage for part in dense_parts([candidate])):
            return role, name
    return None


def _candidates(model: nn.Module, running: Sequence[Running]) -> Iterator[tuple[str, str, Tensor]]:
    # A replica is not in the model, but it is running.
    yield from _members(reversed(running))
    for name, value in _arguments(running[0].module).items() if running else ():
        yield from (("input", *pair) for pair in _named_tensors(name, value))
    yield from _members(walk(model, unwrap=True))


def _members(modules: Iterator[tuple[str, nn.Module]]) -> Iterator[tuple[str, str, Tensor]]:
    for path, module in modules:
        for role, members in _MEMBERS.items():
            for key, tensor in members(module):
                if tensor is not None:
                    yield role, f"{path}.{key}" if path else key, tensor


def _arguments(module: nn.Module) -> dict[str, Any]:
    """Those of the module's running call, by name."""
    args, kwargs = arguments_of_running(module)
    forward = inspect.getattr_static(type(module), "forward")
    # A scripted module's class has no function there.
    parameters = inspect.signature(forward).parameters if inspect.isfunction(forward) else {}
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}[{key!r}]", item)
    else:
        yield from ((name, tensor) for tensor in find_tensors(value))
