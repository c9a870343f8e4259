"""Let a model run, and leave it and the random generators as they were."""

import contextlib
import copy
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.fsdp import is_sharded
from modelkit._modules.walk import own_attributes, walk
from modelkit.amp._ops import is_ordinary

StandIn = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def sandbox(
    model: nn.Module, inputs: Any, simulation: contextlib.AbstractContextManager[StandIn] | None
) -> Iterator[StandIn]:
    """Give the modules a simulation's stand-ins for all their tensors, or copies of their buffers.

    BatchNorm's kernel does not declare that it changes its statistics, hence the copies. Yields
    the function that makes either.
    """
    modules = [module for _, module in walk(model)]
    # FSDP swaps weights by itself, and would not know of their being swapped back.
    is_managed = any(map(is_sharded, modules))
    replacements: dict[int, tuple[Tensor, Tensor]] = {}

    def replace(tensor: Tensor) -> Tensor:
        if id(tensor) not in replacements:
            replacements[id(tensor)] = tensor, stand_in(tensor)
        return replacements[id(tensor)][1]

    with contextlib.ExitStack() as undo:
        undo.enter_context(_same_random_state(modules))
        seen: set[int] = set()
        _snapshot(inputs, undo, seen, depth=3)
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule) or is_managed:
                undo.callback(getattr(module, "reshard", lambda: None))
            else:
                _snapshot(vars(module), undo, seen, depth=0)
                for weight in filter(is_ordinary, module.parameters(recurse=False)):
                    undo.callback(_put_data_back, weight, weight.data)
        stand_in = undo.enter_context(simulation) if simulation else _copy
        for module in modules:
            holders: list[Any] = [module._buffers, *([module._parameters] if simulation else [])]
            swaps = [(holder, *item) for holder in holders for item in holder.items()]
            swaps += [(vars(module), *item) for item in own_attributes(module) if simulation]
            for holder, name, tensor in swaps:
                if tensor is not None:
                    holder[name] = replace(tensor)
                    undo.callback(holder.__setitem__, name, tensor)
        yield stand_in


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _snapshot(value: Any, undo: contextlib.ExitStack, seen: set[int], depth: int) -> None:
    """Have `undo` reset the containers and generators in `value`: a forward pass fills caches.

    Other objects are entered `depth` levels deep. A module's could be a whole trainer.
    """
    if id(value) in seen or isinstance(value, Tensor) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, (dict, list, set, deque, tuple)):
        if type(value) in (dict, OrderedDict, defaultdict, list, set, deque):
            undo.callback(_put_back, value, copy.copy(value))
        for item in list(value.values() if isinstance(value, dict) else value):
            _snapshot(item, undo, seen, depth)
    elif isinstance(value, SimpleNamespace) or (depth and hasattr(value, "__dict__")):
        _snapshot(vars(value), undo, seen, max(depth - 1, 0))


def _put_data_back(weight: Tensor, data: Tensor) -> None:
    if weight.untyped_storage() is not data.untyped_storage():
        weight.data = data


def _put_back(container: Any, contents: Any) -> None:
    is_same = len(container) == len(contents) and all(
        a is b for a, b in zip(_flat(container), _flat(contents), strict=True)
    )
    if not is_same:
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(contents)


def _flat(container: Any) -> list[Any]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


@contextlib.contextmanager
def _same_random_state(modules: list[nn.Module]) -> Iterator[None]:
    devices = {weight.device for module in modules for weight in module.parameters(recurse=False)}
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        # Layer dropping tends to draw from these.
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            undo.callback(numpy.set_state, numpy.get_state())
        yield
