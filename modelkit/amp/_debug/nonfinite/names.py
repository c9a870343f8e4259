"""Find what a user calls a tensor that the forward pass did not make."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors
from modelkit.amp._debug.nonfinite.values import dense_parts
from modelkit.amp._debug.tracking import Running

_MEMBERS = {"weight": own_parameters, "buffer": own_buffers, "attribute": own_attributes}


def member_name(tensor: Tensor, model: nn.Module, running: Sequence[Running]) -> tuple[str, str]:
    """Its role, which is "weight", "buffer" or "attribute", and its name. Both may be empty."""
    # A replica is not in the model, but it is running.
    for path, module in itertools.chain(reversed(running), walk(model, unwrap=True)):
        for role, members in _MEMBERS.items():
            for key, member in members(module):
                if member is not None and lies_in(member, tensor.untyped_storage()):
                    return role, f"{path}.{key}" if path else key
    return "", ""


def lies_in(tensor: Tensor, storage: UntypedStorage | None) -> bool:
    return any(part.untyped_storage() is storage for part in dense_parts([tensor]))


def positional_names(module: nn.Module) -> Iterator[str]:
    """The names of the arguments that a call of `module` is given by position."""
    forward = inspect.getattr_static(type(module), "forward")
    # A scripted module's class has no function there.
    parameters = inspect.signature(forward).parameters if inspect.isfunction(forward) else {}
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    return itertools.chain(names, (f"args[{index}]" for index in itertools.count(len(names))))


def named_inputs(arguments: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments:
        if isinstance(value, (Mapping, list, tuple)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from named_inputs((f"{name}[{key!r}]", item) for key, item in items)
        else:
            yield from ((name, tensor) for tensor in find_tensors(value))
