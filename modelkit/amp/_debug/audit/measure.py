"""Run one forward pass on a copy, and see what it keeps and what it returns."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._tensors import find_tensors
from modelkit._torch.autograd import no_torch_function
from modelkit._torch.retention import SHOWS_SAVED_TENSORS
from modelkit.amp._debug.audit.ledger import Allocation, Allocations, Ledger
from modelkit.amp._debug.audit.real import RealDevice
from modelkit.amp._debug.audit.sandbox import Sandbox, StandIn
from modelkit.amp._debug.audit.simulation import SimulatedGpu, why_not_simulated
from modelkit.amp._debug.tracking import Running
from modelkit.amp._debug.values import dense_parts
from modelkit.amp._ops import is_ordinary

_MOST_COMPARED = 1 << 20
"""Of a larger output, only about so many numbers are kept to measure its error."""
_GRAPH_IS_HELD = (
    "The graph of the forward pass cannot be freed, and before torch 2.10 that hides what it "
    "keeps. If a hook or a cache holds one of its tensors, have it hold tensor.detach(). Otherwise "
    "a saved tensor was changed in place, or you need a newer torch."
)


@dataclasses.dataclass(frozen=True)
class Measurement:
    ledger: Ledger
    activations: list[Allocation]
    weights: list[Allocation]
    can_run_backward: bool
    """False if a tensor that backward needs has been changed in place."""
    outputs: list[Tensor]
    is_random: bool

    @property
    def activation_bytes(self) -> int:
        return sum(allocation.size for allocation in self.activations)

    @property
    def extra_bytes(self) -> int:
        """All that is kept beyond the model itself: activations, and copies of weights."""
        return self.activation_bytes + sum(a.size for a in self.weights if not a.is_own)


@dataclasses.dataclass
class Bench:
    """Measures one model on one batch, as it is or after a change."""

    model: nn.Module
    inputs: Any
    device: RealDevice | SimulatedGpu
    in_place: bool
    """Whether the modules themselves have to run, with copies of their state."""
    allocations: Allocations = dataclasses.field(default_factory=Allocations)
    """The allocations of all passes.

    A tensor that the first pass cached thus still counts in the next, and is not taken for a
    saving.
    """
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    """What the report should say about the passes."""

    @property
    def is_simulated(self) -> bool:
        return isinstance(self.device, SimulatedGpu)

    def describe(self, name: str) -> str:
        """The module's name and class, for a message."""
        return str(Running(name, dict(walk(self.model, unwrap=True)).get(name, self.model)))

    def measure(self, change: Callable[[nn.Module], object] = lambda model: None) -> Measurement:
        """`change` is given the copy of the model before it runs."""
        ledger = Ledger(self.allocations, self.device.type, self.in_place)

        def copy_input(tensor: Tensor) -> Tensor:
            leaf = self.device.input(tensor)
            with ledger:
                return leaf.clone()

        try:
            with self.sandbox(self.device.weight, copy_input) as sandbox:
                change(sandbox.model)
                _add_weights(sandbox, ledger)
                ends, outputs = self._forward(sandbox, ledger)
                sandbox.drop_copy()
                kept, can_run_backward = ledger.kept_by(ends, sandbox.weights)
                if not SHOWS_SAVED_TENSORS and _is_an_activation_held(ledger):
                    raise RuntimeError(_GRAPH_IS_HELD)
                is_random = sandbox.has_drawn()
        except Exception as error:
            if self.is_simulated and (reason := why_not_simulated(error, ledger.calls.current)):
                raise RuntimeError(f"{self.describe(ledger.raised_in or '')} {reason}") from error
            raise
        activations, weights = ([a for a in kept if a.is_weight == kind] for kind in (False, True))
        return Measurement(ledger, activations, weights, can_run_backward, outputs, is_random)

    @contextlib.contextmanager
    def sandbox(self, weight: StandIn, input: StandIn) -> Iterator[Sandbox]:
        with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as undo:
            undo.callback(self.device.end_pass)
            # Autocast caches its half copies of weights. Clear them, so that the pass neither
            # reuses earlier copies nor leaves its own behind.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            with Sandbox(self.model, self.inputs, weight, input, in_place=self.in_place) as sandbox:
                yield sandbox

    def _forward(self, sandbox: Sandbox, ledger: Ledger) -> tuple[list[Any], list[Tensor]]:
        """The last nodes of the graph, and the outputs' values."""
        model, (args, kwargs) = sandbox.model, sandbox.inputs
        with (
            ledger.stack.following(model, ledger.enter, ledger.leave),
            self.device.running(),
            ledger.calls,
            ledger,
        ):
            result = model(*args, **kwargs)
        torch.clear_autocast_cache()
        with no_torch_function():
            ends = [_last_node(tensor) for tensor in _with_a_graph(ledger, ledger.made)]
        return ends, [] if self.is_simulated else values_in(result)


def _with_a_graph(ledger: Ledger, among: set[Allocation]) -> list[Tensor]:
    """The tensors that are still alive, have a graph, and lie in one of these allocations."""
    # A loss may lie in any object that was returned, in an attribute, or in the batch.
    gc.collect()
    alive = [value for value in gc.get_objects() if issubclass(type(value), Tensor)]
    with no_torch_function():
        made = [t for t in alive if any(ledger.find(p) in among for p in dense_parts([t]))]
        return [tensor for tensor in made if tensor.grad_fn is not None]


def _is_an_activation_held(ledger: Ledger) -> bool:
    """Return whether an activation of this pass is still alive and attached to the graph.

    Weights do not count, since FSDP holds views of them that have a graph.
    """
    return bool(_with_a_graph(ledger, {made for made in ledger.made if not made.is_weight}))


def values_in(result: Any) -> list[Tensor]:
    """Flat copies of its floating tensors, on the CPU."""
    tensors = find_tensors(result)
    with no_torch_function():
        flat = [t.detach().flatten() for t in tensors if is_ordinary(t) and t.is_floating_point()]
        return [t[:: len(t) // _MOST_COMPARED | 1].cpu().to(torch.float32, copy=True) for t in flat]


def _add_weights(sandbox: Sandbox, ledger: Ledger) -> None:
    for name, module in walk(sandbox.model, unwrap=True):
        for _, tensor in *own_parameters(module), *own_buffers(module), *own_attributes(module):
            ledger.add_weight(tensor, name)
    for tensor in sandbox.weights:
        ledger.add_weight(tensor, "")


def _last_node(tensor: torch.Tensor) -> Any:
    """A node that keeps the tensor's graph alive once the tensor is gone."""
    if not isinstance(tensor.grad_fn, BackwardCFunction) or tensor.layout != torch.strided:
        return tensor.grad_fn
    # In older versions of torch, a custom function's node does not own the graph behind it.
    with torch.enable_grad():
        return torch.ops.aten.alias(tensor).grad_fn
