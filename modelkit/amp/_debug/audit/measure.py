"""Run one forward pass in the sandbox, and see what it keeps."""

import contextlib
import dataclasses
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import unwrap
from modelkit._torch.autograd import no_torch_function
from modelkit.amp._debug.audit.ledger import Entries, Entry, Ledger, Site
from modelkit.amp._debug.audit.objects import tensors_within
from modelkit.amp._debug.audit.sandbox import Sandbox
from modelkit.amp._debug.audit.simulation import Simulation
from modelkit.amp._debug.audit.stand_ins import RealStandIns
from modelkit.amp._debug.tracking import Running


@dataclasses.dataclass(frozen=True)
class Measurement:
    activations: list[Entry]
    weights: list[Entry]
    upcasts: list[Site]
    can_run_backward: bool
    """False if a tensor that backward needs has been changed in place."""
    saw_autocast: bool
    replaceable: list[Running]
    """The modules that call a function which `functional=` replaces."""

    @property
    def activation_bytes(self) -> int:
        return sum(entry.size for entry in self.activations)

    @property
    def total_bytes(self) -> int:
        return self.activation_bytes + sum(entry.size for entry in self.weights)


class Bench:
    """Measures one model on one batch, as it is or after a change."""

    def __init__(self, model: nn.Module, inputs: Any, stand_ins: RealStandIns | Simulation) -> None:
        self.model, self.inputs, self.stand_ins = model, inputs, stand_ins
        self.escaped: Entries = weakref.WeakKeyDictionary()
        """What the passes have left outside the model, such as in an `lru_cache`."""

    def measure(self) -> Measurement:
        with self._sandbox(isolate_hooks=False) as (sandbox, ledger):
            return self._run(sandbox, ledger)

    def measure_after(self, change: Callable[[], bool]) -> Measurement | None:
        """`change` acts on the model's copied state. If it returns False, no pass is run."""
        with self._sandbox(isolate_hooks=True) as (sandbox, ledger):
            return self._run(sandbox, ledger) if change() else None

    @contextlib.contextmanager
    def _sandbox(self, *, isolate_hooks: bool) -> Iterator[tuple[Sandbox, Ledger]]:
        ledger = Ledger(Running("", unwrap(self.model)), self.stand_ins.device)
        # A tensor that the first pass made and cached must not look like a saving in the next.
        ledger.entries.update(self.escaped)

        def copy_input(tensor: Tensor) -> Tensor:
            leaf = self.stand_ins.input(tensor)
            with ledger:
                return leaf.clone()

        with contextlib.ExitStack() as contexts:
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.enable_grad())
            contexts.callback(self.stand_ins.end_pass)
            contexts.callback(ledger.undo_writes)
            copiers = self.stand_ins.weight, copy_input
            sandbox = Sandbox(self.model, self.inputs, *copiers, isolate_hooks=isolate_hooks)
            try:
                yield contexts.enter_context(sandbox), ledger
            except Exception as error:
                error_id, op = ledger.calls.failure
                place = self._failed_module(error) or ledger.root
                refusal = self.stand_ins.refusal(error, place, op if error_id == id(error) else "")
                if refusal is None:
                    raise
                raise refusal from error

    def _failed_module(self, error: Exception) -> Running | None:
        """The innermost module whose `forward` the error came through."""
        places = {id(m): Running(name, m) for name, m in walk(self.model, unwrap=True)}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [f.f_locals.get("self") for f in frames if f.f_code.co_name == "forward"]
        return next((places[id(owner)] for owner in reversed(owners) if id(owner) in places), None)

    def _run(self, sandbox: Sandbox, ledger: Ledger) -> Measurement:
        self._add_weights(sandbox, ledger)
        ends = self._forward(sandbox, ledger)
        sandbox.drop_copy()
        kept, can_run_backward = ledger.kept_by(ends)
        self.escaped = ledger.survivors()
        return Measurement(
            activations=[entry for entry in kept if not entry.is_weight],
            weights=[entry for entry in kept if entry.is_weight],
            upcasts=list(ledger.upcasts),
            can_run_backward=can_run_backward,
            saw_autocast=ledger.calls.saw_autocast,
            replaceable=list(ledger.calls.replaceable),
        )

    def _add_weights(self, sandbox: Sandbox, ledger: Ledger) -> None:
        for name, module in walk(self.model, unwrap=True):
            for members in own_parameters, own_buffers, own_attributes:
                for _, tensor in members(module):
                    if tensor is not None:
                        ledger.add_weight(tensor, Running(name, module))
        for tensor in sandbox.weights:
            ledger.add_weight(tensor, ledger.root)
        for tensor in sandbox.shared:
            ledger.guard(tensor)

    def _forward(self, sandbox: Sandbox, ledger: Ledger) -> list[Any]:
        """The last nodes of the graph."""
        args, kwargs = sandbox.inputs
        # Autocast keeps its casts of the weights, from before and until after.
        torch.clear_autocast_cache()
        try:
            with ledger.stack.following(self.model), self.stand_ins.running(), ledger.calls, ledger:
                result = self.model(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()
        # A module may leave a loss in an attribute, or in the dict that it was given.
        reached = tensors_within(result, self.model, sandbox.inputs)
        return [_last_node(tensor) for tensor in reached if tensor.grad_fn is not None]


def _last_node(tensor: torch.Tensor) -> Any:
    """A node that keeps the tensor's graph alive once the tensor is gone."""
    if not isinstance(tensor.grad_fn, BackwardCFunction) or tensor.layout != torch.strided:
        return tensor.grad_fn
    # In older versions of torch, a custom function's node does not own the graph behind it.
    with no_torch_function(), torch.enable_grad():
        return torch.ops.aten.alias(tensor).grad_fn
