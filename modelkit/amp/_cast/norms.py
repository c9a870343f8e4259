"""Tell from the ops that a float32 module runs whether it is a norm whose result fits in float16.

Whatever is not recognised here counts as large. That costs bytes, and never overflows.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modelkit._torch.functions import op_name
from modelkit.amp._cast.ops import NORMS, is_write

_NORMALISED = 256.0
"""The bound assumed for a normalised value: among 65,536 values, none exceeds sqrt(65,536)."""
_CASTS = {"to", "type", "type_as", "float", "contiguous", "clone"}
_RESHAPES = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_REORDERINGS = {"permute", "transpose", "movedim", "expand", "expand_as"}
_NO_GROWTH = {"getitem", "relu", "leaky_relu", "gelu", "silu", "hardswish"}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("linalg_norm", "linalg_vector_norm"), "norm"),
    **{"radd": "add", "rmul": "mul", "multiply": "mul", "subtract": "sub", "clamp_min": "clamp"},
}
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
# The steps of a hand-written norm: (op, the role of each operand) -> the role of the result.
_STEPS = {
    ("mean", "value"): "mean",
    ("sub", "value", "mean"): "value",
    ("square", "value"): "square",
    ("mul", "value", "value"): "square",
    ("var", "value"): "square",
    ("mean", "square"): "square",
    ("sum", "square"): "square",
    ("add", "square"): "square",
    ("clamp", "square"): "square",
    ("std", "value"): "spread",
    ("norm", "value"): "spread",
    ("sqrt", "square"): "spread",
    ("add", "spread"): "spread",
    ("clamp", "spread"): "spread",
    ("rsqrt", "square"): "inverse",
    ("reciprocal", "spread"): "inverse",
    ("div", "value", "spread"): "normalised",
    ("mul", "value", "inverse"): "normalised",
    ("mul", "inverse", "value"): "normalised",
}
# These ops subtract the mean, so their results describe x - mean(x) and not x itself.
_CENTRING = {"sub", "var", "std"}


class _Known(NamedTuple):
    """What is known of a tensor: a bound on its size, or else its role in a norm."""

    bound: float = math.inf
    role: str = ""
    source: int = 0
    """A number for the tensor that is being normalised. It is negated once that is centred."""


class NormWatch(TorchFunctionMode):
    """Watches a module's ops, and changes none. `weights` come with their largest magnitudes."""

    def __init__(self, weights: list[tuple[Tensor, float]]) -> None:
        super().__init__()
        self.weights = [(tensor, _Known(peak)) for tensor, peak in weights]
        self.seen: list[tuple[Tensor, _Known]] = []
        self.sources = 0

    def is_in_range(self, tensor: Tensor) -> bool:
        """Whether `tensor` came out of a norm, and has not been scaled beyond float16 since."""
        known = self._known(tensor)
        return known.role == "normalised" and known.bound <= torch.finfo(torch.float16).max

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, known = op_name(func), None
        if isinstance(result, Tensor) and args and isinstance(args[0], Tensor):
            known = self._infer(name.strip("_"), args, kwargs or {})
        # A norm's ops are consecutive, so forget the tracked tensors at any unrecognised op. Forget
        # them at an in-place op too, which may have changed them through a view.
        if is_write(name) or (known is None and isinstance(result, Tensor)):
            self.seen = []
        if known is not None:
            self.seen.append((result, known))
        return result

    def _known(self, value: Any) -> _Known:
        if not isinstance(value, Tensor):
            return _Known(abs(value) if isinstance(value, (int, float)) else math.inf)
        for tensor, known in self.seen[::-1] + self.weights:
            if tensor is value:
                return known
        self.sources += 1
        self.seen.append((value, _Known(role="value", source=self.sources)))
        return self.seen[-1][1]

    def _infer(self, name: str, args: Any, kwargs: dict[str, Any]) -> _Known | None:
        name, first = _SYNONYMS.get(name, name), self._known(args[0])
        if name in NORMS:
            affine = [kwargs["weight"], kwargs.get("bias")] if "weight" in kwargs else args[1:]
            gains = [self._known(t).bound for t in affine if isinstance(t, Tensor)]
            return _Known((_NORMALISED + 1) * max([1.0, *gains]), "normalised")
        if name == "normalize":
            return _Known(1.0, "normalised")
        if name in _CASTS or name in _RESHAPES or name in _REORDERINGS:
            return first
        if "out" in kwargs or "alpha" in kwargs or "max" in kwargs:
            return None
        if first.bound < math.inf and name in _NO_GROWTH:
            return first
        second = self._known(args[1]) if len(args) > 1 else _Known()
        if name in ("add", "sub", "mul") and max(first.bound, second.bound) < math.inf:
            bound = first.bound * second.bound if name == "mul" else first.bound + second.bound
            return _Known(bound, first.role or second.role)
        if name == "pow" and len(args) > 1 and isinstance(args[1], (int, float)):
            name = _POWERS.get(args[1], name)
        return _next_step(name, first, second)


def _next_step(name: str, first: _Known, second: _Known) -> _Known | None:
    """The result of one op of a hand-written norm, or None if this is no such op."""
    if second.role and second.source != first.source:
        return None
    role = _STEPS.get((name, first.role, second.role) if second.role else (name, first.role))
    if role == "normalised":
        return _Known(_NORMALISED, role)
    source = -abs(first.source) if name in _CENTRING else first.source
    return None if role is None else _Known(role=role, source=source)
