"""Run one forward pass in the sandbox, and see what it keeps and what it returns."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import unwrap
from modelkit._tensors import find_tensors
from modelkit._torch.autograd import no_torch_function
from modelkit.amp._debug.audit.ledger import Entries, Entry, Ledger
from modelkit.amp._debug.audit.objects import tensors_within
from modelkit.amp._debug.audit.sandbox import Sandbox, must_lend
from modelkit.amp._debug.audit.simulation import Simulation
from modelkit.amp._debug.audit.stand_ins import RealStandIns
from modelkit.amp._debug.tracking import Running
from modelkit.amp._ops import is_ordinary

_MOST_COMPARED = 1 << 20
"""Of a larger output, only about so many numbers are kept to measure its error."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    ledger: Ledger
    activations: list[Entry]
    weights: list[Entry]
    can_run_backward: bool
    """False if a tensor that backward needs has been changed in place."""
    outputs: list[Tensor]
    is_random: bool

    @property
    def activation_bytes(self) -> int:
        return sum(entry.size for entry in self.activations)

    @property
    def copy_bytes(self) -> int:
        """Of what the pass has made from weights alone, such as autocast's copies."""
        return sum(entry.size for entry in self.weights if entry not in self.ledger.weights)


class Bench:
    """Measures one model on one batch, as it is or after a change."""

    def __init__(self, model: nn.Module, inputs: Any, stand_ins: RealStandIns | Simulation) -> None:
        self.model, self.inputs, self.stand_ins = model, inputs, stand_ins
        self.lends, self.is_simulated = must_lend(model), isinstance(stand_ins, Simulation)
        self.escaped: Entries = weakref.WeakKeyDictionary()
        """What the passes have left outside the model, such as in an `lru_cache`."""
        self.unknown_autocasts: dict[Running, None] = {}
        """The modules that enter an autocast which torch switched off for want of a GPU."""

    def measure(self, change: Callable[[nn.Module], object] = lambda model: None) -> Measurement:
        """`change` is given the copy of the model."""
        ledger = Ledger(Running("", unwrap(self.model)), self.stand_ins.device, self.lends)
        # A tensor that the first pass made and cached must not look like a saving in the next.
        ledger.entries.update(self.escaped)

        def copy_input(tensor: Tensor) -> Tensor:
            leaf = self.stand_ins.input(tensor)
            with ledger:
                return leaf.clone()

        try:
            with self.sandbox(self.stand_ins.weight, copy_input) as sandbox:
                change(sandbox.model)
                return self._run(sandbox, ledger)
        except Exception as error:
            place, op = ledger.raised_in or ledger.root, ledger.calls.current
            if (refusal := self.stand_ins.refusal(error, place, op)) is None:
                raise
            raise refusal from error

    @contextlib.contextmanager
    def sandbox(self, weight: Callable[..., Any], input: Callable[..., Any]) -> Iterator[Sandbox]:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.enable_grad())
            contexts.callback(self.stand_ins.end_pass)
            # Autocast keeps its casts of the weights, from before and until after.
            torch.clear_autocast_cache()
            contexts.callback(torch.clear_autocast_cache)
            with Sandbox(self.model, self.inputs, weight, input, lends=self.lends) as sandbox:
                yield sandbox

    def _run(self, sandbox: Sandbox, ledger: Ledger) -> Measurement:
        _add_weights(sandbox, ledger)
        ends, outputs = self._forward(sandbox, ledger)
        is_random = sandbox.has_drawn()
        sandbox.drop_copy()
        kept, can_run_backward = ledger.kept_by(ends)
        self.escaped = ledger.survivors()
        activations, weights = ([e for e in kept if e.is_weight == kind] for kind in (False, True))
        return Measurement(ledger, activations, weights, can_run_backward, outputs, is_random)

    def _forward(self, sandbox: Sandbox, ledger: Ledger) -> tuple[list[Any], list[Tensor]]:
        """The last nodes of the graph, and the outputs' values."""
        model, (args, kwargs) = sandbox.model, sandbox.inputs
        device = self.stand_ins.running(lambda: self.unknown_autocasts.update({ledger.place: None}))
        with (
            ledger.stack.following(model, ledger.enter, ledger.leave),
            device,
            ledger.calls,
            ledger,
        ):
            result = model(*args, **kwargs)
        torch.clear_autocast_cache()
        # A module may leave a loss in an attribute, or in the dict that it was given.
        reached = tensors_within(result, model, sandbox.inputs)
        ends = [_last_node(tensor) for tensor in reached if tensor.grad_fn is not None]
        return ends, [] if self.is_simulated else values_in(result)


def values_in(result: Any) -> list[Tensor]:
    """Flat copies of its floating tensors, on the CPU."""
    tensors = find_tensors(result)
    with no_torch_function():
        flat = [t.detach().flatten() for t in tensors if is_ordinary(t) and t.is_floating_point()]
        return [
            t[:: len(t) // _MOST_COMPARED | 1].to("cpu", torch.float32, copy=True) for t in flat
        ]


def _add_weights(sandbox: Sandbox, ledger: Ledger) -> None:
    for name, module in walk(sandbox.model, unwrap=True):
        for _, tensor in *own_parameters(module), *own_buffers(module), *own_attributes(module):
            ledger.add_weight(tensor, Running(name, module))
    for tensor in sandbox.weights:
        ledger.add_weight(tensor, ledger.root)


def _last_node(tensor: torch.Tensor) -> Any:
    """A node that keeps the tensor's graph alive once the tensor is gone."""
    if not isinstance(tensor.grad_fn, BackwardCFunction) or tensor.layout != torch.strided:
        return tensor.grad_fn
    # In older versions of torch, a custom function's node does not own the graph behind it.
    with no_torch_function(), torch.enable_grad():
        return torch.ops.aten.alias(tensor).grad_fn
