"""Give a forward pass a copy of the model and its inputs, and leave the random state as it was.

Some modules cannot be replaced by copies, because something else knows them by identity, as FSDP
does. Such a model runs in place: each module holds a copy of its `__dict__` during the pass.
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

from modelkit._modules.fsdp import is_fsdp1, is_sharded
from modelkit._modules.walk import own_attributes, own_parameters, walk
from modelkit._tensors import find_tensors
from modelkit._torch.modules import parameter_slots
from modelkit.amp._debug.audit.copying import deep_copy
from modelkit.amp._debug.values import checkable_parts, has_data

StandIn = Callable[[Tensor], Tensor]
"""Gives the tensor that takes the place of one of the user's."""


class Sandbox(contextlib.ExitStack):
    """Inside it, `model` and `inputs` are copies, with stand-ins for all their tensors."""

    def __init__(
        self, model: nn.Module, inputs: Any, weight: StandIn, input: StandIn, *, in_place: bool
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.in_place = model, inputs, in_place
        self._weight, self._input = weight, input
        self.weights: list[Tensor] = []
        """The stand-ins for the model's own tensors."""
        self._originals: set[int] = set()
        self._thread, self._copy = threading.get_ident(), contextlib.ExitStack()

    def __enter__(self) -> "Sandbox":
        modules = [module for _, module in walk(self.model)]
        tensors = *self.model.parameters(), *self.model.buffers(), *find_tensors(self.inputs)
        devices = {tensor.device for tensor in tensors}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            # An offloaded model has no tensor on the GPU that it computes on.
            devices.add(torch.device("cuda"))
        with contextlib.ExitStack() as undo:
            self.has_drawn = undo.enter_context(_same_random_state(devices))
            shared = undo.enter_context(_sharing_shards(modules))
            undo.callback(self.weights.clear)
            undo.callback(self.drop_copy)
            if not self.in_place:
                undo.enter_context(register_module_forward_pre_hook(self._refuse_original))
            # The copy does not enter FSDP1's wrappers, which are shared. So pass every module, and
            # not just the root, to reach those inside the wrappers.
            copies, self._alive = deep_copy((modules, self.inputs), self._replace, shared)
            (self.model, *_), self.inputs = copies
            self.push(undo.pop_all())
        return self

    def drop_copy(self) -> None:
        """Let go of the copied model and inputs. Only `weights` stays."""
        self.inputs = self._alive = None
        self._copy.close()

    def _replace(self, value: Any, is_in_module: bool) -> Any:
        if isinstance(value, nn.Module):
            module = value if self.in_place else object.__new__(type(value))
            self._originals.add(id(value))
            self._copy.callback(_release, module, value, vars(value))
            return module
        if is_lazy(value):
            return value
        if not (is_in_module or isinstance(value, nn.Parameter)):
            return self._input(value)
        new = self._weight(value)
        # The model may change a non-leaf tensor in place. Autograd forbids that for a leaf such as
        # `new`, so a non-leaf is replaced by a clone of it.
        self.weights.append(new if value.is_leaf else new.clone())
        return self.weights[-1]

    def _refuse_original(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            raise LookupError("The copy of a model called the original, as through a global.")


def _release(used: nn.Module, original: nn.Module, state: dict[str, Any]) -> None:
    """Give the module that ran the original's state, so that it holds no stand-in any more."""
    object.__setattr__(used, "__dict__", state)
    if used is not original and hasattr(type(used), "__del__"):
        # Its finaliser would close what the original still uses.
        object.__setattr__(used, "__class__", nn.Module)


def manages_shards(module: nn.Module) -> bool:
    """Whether it is a unit of FSDP, or has weights that DeepSpeed's ZeRO-3 has split."""
    return is_sharded(module) or any(hasattr(w, "ds_id") for _, w in own_parameters(module))


@contextlib.contextmanager
def _sharing_shards(modules: list[nn.Module]) -> Iterator[list[Any]]:
    """Yield the objects that FSDP and ZeRO-3 manage, which the sandbox must share and not copy.

    On exit, restore the values of the shared weights, in case the pass has written to them.
    """
    shared: list[Any] = list(filter(is_fsdp1, modules))
    with contextlib.ExitStack() as undo:
        # FSDP2 leaves weights gathered after a forward pass that no backward follows.
        fsdp2: list[Any] = [m for m in modules if is_sharded(m) and not is_fsdp1(m)]
        for unit in fsdp2:
            unit.reshard()
        for module in {m: None for root in filter(manages_shards, modules) for _, m in walk(root)}:
            # FSDP1 may hold views of its flat weight as plain attributes, and has freed them.
            freed = [t for _, t in own_attributes(module) if t is not None and not has_data(t)]
            weights = [w for w in parameter_slots(module).values() if w is not None]
            shared += [parameter_slots(module), *weights, *freed]
            for part in checkable_parts(weights):
                undo.callback(_put_back, part.data, part.data.to("cpu", copy=True))
        for unit in fsdp2:
            undo.callback(unit.reshard)
        yield shared


def _put_back(tensor: Tensor, values: Tensor) -> None:
    if has_data(tensor):
        tensor.copy_(values)


@contextlib.contextmanager
def _same_random_state(devices: set[torch.device]) -> Iterator[Callable[[], bool]]:
    """Restore the random state of torch, Python and NumPy on exit.

    Yield a function that tells whether torch has drawn random numbers since entry.
    """
    generators: list[tuple[Any, Any]] = [(torch.random, ())]
    for device in devices:
        if device.type not in ("cpu", "meta"):
            generators.append((torch.get_device_module(device), (device,)))
    states = [(owner, where, owner.get_rng_state(*where)) for owner, where in generators]
    with contextlib.ExitStack() as undo:
        for owner, where, state in states:
            undo.callback(owner.set_rng_state, state, *where)
        # Layer dropping tends to draw from these.
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            undo.callback(numpy.set_state, numpy.get_state())
        yield lambda: any(not state.equal(o.get_rng_state(*where)) for o, where, state in states)
