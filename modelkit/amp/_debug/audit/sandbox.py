"""Let a model run on a copy of its state, and leave the random generators as they were.

Each module stays the same object and is lent a copy of its `__dict__`. So whatever refers to it,
such as a hook's closure or FSDP, reaches the copy, and one assignment gives it its own state back.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._modules.fsdp import is_fsdp1, is_sharded
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors, map_tensors
from modelkit._torch.modules import buffer_slots, parameter_slots
from modelkit.amp._debug.audit.objects import Copy, has_plain_dict, input_tensors, state_within
from modelkit.amp._ops import is_ordinary

StandIn = Callable[[Tensor], Tensor]


class Sandbox:
    """Inside it, the model has stand-ins for all its tensors, and `inputs` is a copy.

    With `isolate_hooks`, the data that hooks and other functions refer to is copied as well.
    """

    def __init__(
        self, model: nn.Module, inputs: Any, weight: StandIn, input: StandIn, *, isolate_hooks: bool
    ) -> None:
        self.inputs = inputs
        self.weights: list[Tensor] = []
        """What the model computes with in place of its own tensors."""
        self.shared: list[Tensor] = []
        """The weights that have no stand-in, so that the caller has to undo writes to them."""
        self._weight, self._input = weight, input
        self._state = state_within(model, inputs, enclosed=isolate_hooks)
        self._modules = [v for v in self._state.values() if issubclass(type(v), nn.Module)]
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Sandbox":
        self._share_sharded_weights()
        given = input_tensors(self.inputs)
        for module in self._modules:
            for _, tensor in (*own_parameters(module), *own_buffers(module)):
                given.pop(id(tensor), None)
                if isinstance(module, torch.jit.ScriptModule) and tensor is not None:
                    self._state[id(tensor)] = tensor
        copy = Copy(self._state, lambda t: self._input(t) if id(t) in given else self._stand_in(t))
        with contextlib.ExitStack() as undo:
            undo.enter_context(_same_random_state(self._state.values()))
            for module in self._modules:
                if has_plain_dict(module):
                    undo.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", copy.of(vars(module)))
                elif isinstance(module, torch.jit.ScriptModule):
                    for slots in parameter_slots(module), buffer_slots(module):
                        for name, tensor in slots.items():
                            undo.callback(slots.__setitem__, name, tensor)
                            slots[name] = copy.of(tensor)
            self.inputs = self._copy_inputs(copy)
            self._undo = undo.pop_all()
        return self

    def drop_copy(self) -> None:
        """Give the modules their own state back. Of the copy, only `weights` stays."""
        self.inputs = None
        self._undo.close()

    def __exit__(self, *exception: object) -> None:
        self.drop_copy()
        self.weights.clear()
        for module in self._modules:
            if is_sharded(module) and not is_fsdp1(module):
                module.reshard()

    def _copy_inputs(self, copy: Copy) -> Any:
        """A container that `Copy` has to share, such as a read-only mapping, is built anew."""
        inputs = copy.of(self.inputs)
        made = {id(value) for value in (*copy.copies.values(), *self.shared)}
        missed = {id(t): t for t in find_tensors(inputs) if id(t) not in made}
        new = {
            key: copy.of(t) if key in self._state else self._input(t) for key, t in missed.items()
        }
        return map_tensors(lambda t: new.get(id(t), t), inputs) if new else inputs

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return tensor
        new = self._weight(tensor)
        if not tensor.is_leaf:
            # The model may change it in place, which autograd forbids for a leaf.
            new = new.clone()
        self.weights.append(new)
        return new

    def _share_sharded_weights(self) -> None:
        """FSDP and ZeRO-3 exchange weights and their data by themselves, from their own records."""
        for root in self._modules:
            is_zero3 = any(hasattr(weight, "ds_id") for _, weight in own_parameters(root))
            for _, module in walk(root) if is_zero3 or is_sharded(root) else ():
                slots = parameter_slots(module)
                # FSDP1 may hold views of its flat weight as plain attributes, and has freed them.
                freed = [v for v in vars(module).values() if isinstance(v, Tensor) and _is_freed(v)]
                for value in slots, *slots.values(), *freed:
                    if self._state.pop(id(value), None) is not None and isinstance(value, Tensor):
                        self.shared.append(value)


def _is_freed(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and tensor.untyped_storage().nbytes() == 0


@contextlib.contextmanager
def _same_random_state(state: Iterable[Any]) -> Iterator[None]:
    devices = {value.device for value in state if issubclass(type(value), Tensor)}
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            # A fake tensor that a hook has kept may name a GPU that is not there.
            backend = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
            if backend is not None and backend.is_available():
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        # Layer dropping tends to draw from these.
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            undo.callback(numpy.set_state, numpy.get_state())
        yield
