"""`amp.optimize`, plus the layers in which diffusers normalises or upsamples by itself."""

import functools
from typing import Any

from diffusers.models import attention_processor, normalization, upsampling
from torch import Tensor, nn

from modelkit._modules.patterns import Patterns
from modelkit._modules.policies import cast_policy
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module
from modelkit.amp import _functional
from modelkit.amp._autocast import HALF, autocast_dtype
from modelkit.amp._float32 import half_weights
from modelkit.amp._forward import Call, Step
from modelkit.amp._layers import is_stock, reroute
from modelkit.amp._optimize import M, apply

_FUNCTIONAL = (
    upsampling.Upsample1D,
    upsampling.Upsample2D,
    normalization.AdaGroupNorm,
    attention_processor.SpatialNorm,
)


def optimize(model: M, *, float32: Patterns = (), recompute: bool = False) -> M:
    """`modelkit.amp.optimize`, which also covers diffusers' own layers.

    Modules that the model lists in `_keep_in_fp32_modules` run in float32, if their weights are.
    `modelkit.amp.restore` undoes it.

    >>> import torch
    >>> layer = optimize(upsampling.Upsample2D(1))
    >>> with torch.autocast("cpu"):
    ...     layer(torch.ones(1, 1, 2, 2).bfloat16()).dtype
    torch.bfloat16
    """
    check_module(model)
    return apply(model, float32, recompute, _steps, _kept_in_float32(model))


def rms_norm(layer: normalization.RMSNorm, call: Call, /, hidden_states: Tensor) -> Any:
    if autocast_dtype(hidden_states) is None:
        return call(hidden_states)
    output = _functional.rms_norm(hidden_states, hidden_states.shape[-1:], layer.weight, layer.eps)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _steps(module: nn.Module) -> list[Step]:
    if is_stock(module, normalization.RMSNorm):
        return [rms_norm] if len(vars(module)["dim"]) == 1 else []
    # A resnet block may hold `interpolate` itself, in place of a layer.
    interpolates = isinstance(vars(module).get("upsample"), functools.partial)
    return [reroute] if interpolates or any(is_stock(module, cls) for cls in _FUNCTIONAL) else []


def _kept_in_float32(model: nn.Module) -> dict[nn.Module, str]:
    """As in diffusers, an entry matches one whole part of a name."""
    kept = {}
    # By path: the entries that hold there, and whether a policy on the way casts to half.
    inherited: dict[str, tuple[set[str], bool]] = {}
    for path, module in walk(model, remove_duplicate=False, unwrap=True):
        parent, _, name = path.rpartition(".")
        # A wrapper has come by the same path.
        entries, is_cast = inherited.get(path) or inherited.get(parent) or (set(), False)
        is_cast = is_cast or cast_policy(module) in HALF
        if name in entries and not is_cast and not _holds_half(module):
            kept[module] = path
        own = getattr(module, "_keep_in_fp32_modules", None) or ()
        inherited[path] = entries | ({own} if isinstance(own, str) else set(own)), is_cast
    return kept


def _holds_half(module: nn.Module) -> bool:
    return any(half_weights(part) or cast_policy(part) in HALF for _, part in walk(module))
