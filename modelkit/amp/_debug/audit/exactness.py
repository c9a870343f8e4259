"""Tell whether a call would make the model less exact than stock autocast has it."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.walk import walk
from modelkit.amp._autocast import HALF, without_autocast
from modelkit.amp._cast.steps import cast_steps
from modelkit.amp._debug.audit.measure import Bench, Measurement, values_in
from modelkit.amp._optimize import restore
from modelkit.amp._steps.forward import attach, steps_of

_MOST_ERROR = 1.5
"""The error that a call may give, as a multiple of stock autocast's."""
_FEWEST_NUMBERS = 16
"""An output with fewer numbers, such as a loss, is not compared: its error is mostly chance."""
_MOST_ADDED_SUMS = 3
"""How many more times in a row a sum may be rounded, where the error cannot be measured.

Errors add in squares, and one half layer rounds three times: its input, weight and output. Three
more roundings give at most the root of 2 times that error, and four may exceed `_MOST_ERROR`.
"""


class Exactness:
    """Judges by the outputs' values where it can, and otherwise by how often sums are rounded."""

    def __init__(self, bench: Bench, before: Measurement) -> None:
        self.bench, self.before = bench, before
        self.reference: list[Tensor] = []
        """The outputs in float32."""

    @functools.cached_property
    def limits(self) -> list[float]:
        """The error that each output may have, and then all together. Empty if none is known."""
        bench, before = self.bench, self.before
        if bench.is_simulated or bench.in_place:
            return []
        # The model may be unable to run in float32, for want of memory or of a kernel.
        with contextlib.suppress(Exception):
            self.reference = _in_float32(bench)
            is_stock = all(len(steps_of(m)) == len(cast_steps(m)) for _, m in walk(bench.model))
            stock = self._errors(before if is_stock else bench.measure(_undo_optimize))
            if stock and 0 < stock[-1] < torch.inf:
                pairs = zip(stock, self._errors(before), strict=True)
                return [max(_MOST_ERROR * max(own, stock[-1]), now) for own, now in pairs]
        return []

    @property
    def can_measure(self) -> bool:
        # Random numbers may come out differently in each dtype, and then hide any error.
        return bool(self.limits) and not self.before.is_random

    @property
    def reason(self) -> str:
        """Why a call was not allowed."""
        if self.can_measure:
            return f"its outputs have over {_MOST_ERROR} times stock autocast's error."
        return (
            "it moves a residual path from float32 to half precision, and the error of that could "
            "not be measured. To measure it, audit the unsharded model on a real device, in eval "
            "mode, with outputs that are more than a loss."
        )

    def allows(self, after: Measurement) -> bool:
        """Whether the pass `after` is exact enough."""
        errors = self._errors(after) if self.limits else []
        if len(errors) != len(self.limits) or not all(map(float.__le__, errors, self.limits)):
            return False
        sums = after.ledger.half_sums
        added = [sums.get(name, 0) - count for name, count in self.before.ledger.half_sums.items()]
        return self.can_measure or max(added, default=0) <= _MOST_ADDED_SUMS

    def _errors(self, measured: Measurement) -> list[float]:
        """The relative error of each output against float32, and then of all together."""
        if [t.shape for t in measured.outputs] != [t.shape for t in self.reference]:
            return []
        # An output may hold a mask, and as float32's lowest number that would outweigh the rest.
        pairs = [
            (value[is_plain].double(), exact[is_plain].double())
            for value, exact in zip(measured.outputs, self.reference, strict=True)
            if (is_plain := exact.abs() < 1e30).count_nonzero() >= _FEWEST_NUMBERS
        ]
        norms = torch.tensor([[(value - exact).norm(), exact.norm()] for value, exact in pairs])
        rows = [*norms, norms.norm(dim=0)] if pairs else []
        return [float(error / size.clamp(min=1e-30)) for error, size in rows]


def _in_float32(bench: Bench) -> list[Tensor]:
    def widen(tensor: Tensor) -> Tensor:
        new = bench.device.weight(tensor)
        if new.dtype in HALF:
            new.data = new.data.float()
        return new

    def drop(_: Any) -> Any:
        """With gradients on and nothing saved, the model takes the same paths as in training."""

    with bench.sandbox(widen, lambda tensor: widen(tensor).clone()) as sandbox:
        model, (args, kwargs) = restore(sandbox.model), sandbox.inputs
        eager = torch.compiler.set_stance("force_eager")
        with eager, torch.autograd.graph.saved_tensors_hooks(drop, drop):
            return values_in(without_autocast(lambda: model(*args, **kwargs)))


def _undo_optimize(model: nn.Module) -> None:
    for _, module in walk(model):
        if steps_of(module):
            attach(module, tuple(cast_steps(module)))
