"""Find what a user calls a tensor that the forward pass did not make."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, UntypedStorage, nn

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters
from modelkit._tensors import find_tensors
from modelkit.amp._debug.values import dense_parts

NamedTensors = Iterable[tuple[str, Tensor]]
_ROLES = {"weight": own_parameters, "buffer": own_buffers, "attribute": own_attributes}


def name_among(named: NamedTensors, storage: UntypedStorage | None) -> str:
    """The name of the first tensor that lies in `storage`, or an empty string."""
    for name, tensor in named:
        if any(part.untyped_storage() is storage for part in dense_parts([tensor])):
            return name
    return ""


def named_members(modules: Iterable[tuple[str, nn.Module]]) -> NamedTensors:
    """Their tensors, with names such as "the weight head.bias"."""
    for path, module in modules:
        for role, members in _ROLES.items():
            for key, tensor in members(module):
                if tensor is not None:
                    yield f"the {role} {f'{path}.' if path else ''}{key}", tensor


def named_inputs(arguments: Iterable[tuple[str, Any]]) -> NamedTensors:
    """Their tensors, with names such as "the input batch['image']"."""
    for name, value in arguments:
        if isinstance(value, (Mapping, list, tuple)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from named_inputs((f"{name}[{key!r}]", item) for key, item in items)
        else:
            yield from ((f"the input {name}", tensor) for tensor in find_tensors(value))


def positional_names(module: nn.Module) -> Iterator[str]:
    """The names of the arguments that a call of `module` is given by position."""
    forward = inspect.getattr_static(type(module), "forward")
    # A scripted module's class has no function there.
    parameters = inspect.signature(forward).parameters if inspect.isfunction(forward) else {}
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    return itertools.chain(names, (f"args[{index}]" for index in itertools.count(len(names))))
