"""Give a forward pass a copy of the model and its inputs, and leave the random state as it was.

Some modules cannot be stood in for, because something that is not copied knows them by identity,
as FSDP does. Those are lent the copy's state for the pass, and get their own back afterwards.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.apply.backup import Backup
from modelkit._modules.fsdp import is_fsdp1, is_sharded
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors, map_tensors
from modelkit._torch.modules import parameter_slots
from modelkit.amp._debug.audit.objects import Copy, input_tensors, state_within
from modelkit.amp._ops import is_ordinary

StandIn = Callable[[Tensor], Tensor]


def must_lend(model: nn.Module) -> bool:
    """True if it is sharded, or if a copy's finaliser could close what the original uses."""
    return any(_shards(module) or hasattr(type(module), "__del__") for _, module in walk(model))


class Sandbox:
    """Inside it, `model` and `inputs` are copies, with stand-ins for all their tensors."""

    def __init__(
        self, model: nn.Module, inputs: Any, weight: StandIn, input: StandIn, *, lends: bool
    ) -> None:
        self.model, self.inputs, self.lends = model, inputs, lends
        self.weights: list[Tensor] = []
        """What the model computes with in place of its own tensors."""
        self._weight, self._input = weight, input
        self._state = state_within(model, inputs)
        modules = [v for v in self._state.values() if issubclass(type(v), nn.Module)]
        self._modules = {m: None for m in modules if not isinstance(m, torch.jit.ScriptModule)}
        self._undo, self._thread = contextlib.ExitStack(), threading.get_ident()

    def __enter__(self) -> "Sandbox":
        given = input_tensors(self.inputs)
        for module in self._modules:
            for _, tensor in (*own_parameters(module), *own_buffers(module)):
                given.pop(id(tensor), None)
            if self.lends:
                del self._state[id(module)]
        self._reshard()
        shared = self._share_sharded_weights()
        self._backup = Backup(
            [], [], {str(index): tensor.data for index, tensor in enumerate(shared)}
        )
        copy = Copy(self._state, lambda t: self._input(t) if id(t) in given else self._stand_in(t))
        with contextlib.ExitStack() as undo:
            devices = {v.device for v in self._state.values() if issubclass(type(v), Tensor)}
            self.has_drawn = undo.enter_context(_same_random_state(devices))
            for module in self._modules:
                if not is_fsdp1(module):
                    # So a copy that is left over, as in a traceback, holds no stand-in either.
                    undo.callback(object.__setattr__, copy.of(module), "__dict__", vars(module))
                    object.__setattr__(copy.of(module), "__dict__", copy.of(vars(module)))
            if not self.lends:
                undo.enter_context(register_module_forward_pre_hook(self._refuse_original))
            self.model, self.inputs = copy.of(self.model), self._copy_inputs(copy, shared)
            self._undo = undo.pop_all()
        return self

    def drop_copy(self) -> None:
        """Let go of the copied state. Of that, only `weights` stays."""
        self.inputs = None
        self._undo.close()

    def __exit__(self, *exception: object) -> None:
        self.drop_copy()
        self.weights.clear()
        self._backup.restore()
        self._reshard()

    def _refuse_original(self, module: nn.Module, args: Any) -> None:
        if module in self._modules and threading.get_ident() == self._thread:
            raise LookupError("The copy of a model called the original, as through a global.")

    def _reshard(self) -> None:
        for module in self._modules:
            if is_sharded(module) and not is_fsdp1(module):
                module.reshard()

    def _copy_inputs(self, copy: Copy, shared: list[Tensor]) -> Any:
        """A container that `Copy` has to share, such as a read-only mapping, is built anew."""
        inputs = copy.of(self.inputs)
        made = {id(value) for value in (*copy.copies.values(), *shared)}
        missed = {id(t): t for t in find_tensors(inputs) if id(t) not in made}
        new = {
            key: copy.of(t) if key in self._state else self._input(t) for key, t in missed.items()
        }
        return map_tensors(lambda t: new.get(id(t), t), inputs) if new else inputs

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return tensor
        new = self._weight(tensor)
        # The model may change one that is no leaf in place, which autograd forbids for a leaf.
        self.weights.append(new if tensor.is_leaf else new.clone())
        return self.weights[-1]

    def _share_sharded_weights(self) -> list[Tensor]:
        """FSDP and ZeRO-3 exchange weights and their data by themselves, from their own records."""
        shared = []
        for root in filter(_shards, self._modules if self.lends else ()):
            for _, module in walk(root):
                slots = parameter_slots(module)
                # FSDP1 may hold views of its flat weight as plain attributes, and has freed them.
                freed = [v for v in vars(module).values() if isinstance(v, Tensor) and _is_freed(v)]
                for value in slots, *slots.values(), *freed:
                    if self._state.pop(id(value), None) is not None and isinstance(value, Tensor):
                        shared.append(value)
        return shared


def _shards(module: nn.Module) -> bool:
    return is_sharded(module) or any(hasattr(w, "ds_id") for _, w in own_parameters(module))


def _is_freed(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and tensor.untyped_storage().nbytes() == 0


@contextlib.contextmanager
def _same_random_state(devices: set[torch.device]) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether torch has drawn random numbers meanwhile."""
    generators = [(torch.random, ())] + [
        (backend, (device,))
        for device in devices
        # A fake tensor that a cache has kept may name a GPU that is not there.
        if device.type not in ("cpu", "meta")
        and (backend := torch.get_device_module(device)).is_available()
    ]
    states = [(owner, where, owner.get_rng_state(*where)) for owner, where in generators]
    with contextlib.ExitStack() as undo:
        for owner, where, state in states:
            undo.callback(owner.set_rng_state, state, *where)
        # Layer dropping tends to draw from these.
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            undo.callback(numpy.set_state, numpy.get_state())
        yield lambda: any(not state.equal(o.get_rng_state(*where)) for o, where, state in states)
