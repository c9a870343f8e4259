"""Recognise the activations that the kernels know, as calls and as modules."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit.amp._fused.operands import is_weight_for


class Activation(NamedTuple):
    kind: str
    """One of "none", "silu", "relu" and "leaky"."""
    leak: float = 0.0
    slope: Tensor | None = None
    """PReLU's weight, which takes the place of `leak`."""
    in_place: bool = False


NONE = Activation("none")
MODULES = (nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.PReLU)
_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# A function -> the number of dimensions that it expects of a batch.
_DROPOUT_RANKS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}


def activation_of(func: Any, args: Any, kwargs: dict[str, Any], x: Tensor) -> Activation | None:
    """What `func(y, *args, **kwargs)` does to a tensor like `x`, if a kernel can do the same.

    The functions of `torch.nn.functional` pass all their options on by keyword.
    """
    if func in (torch.prelu, Tensor.prelu):
        slopes = [*args, *kwargs.values()]
        is_known = len(slopes) == 1 and is_weight_for(x, slopes[0], may_be_shared=True)
        return Activation("leaky", slope=slopes[0]) if is_known else None
    if args:
        return None
    in_place = bool(kwargs.get("inplace"))
    if func is F.silu:
        return Activation("silu", in_place=in_place)
    if func in (F.relu, torch.relu, Tensor.relu):
        return Activation("relu", in_place=in_place)
    if func in (torch.relu_, Tensor.relu_):
        return Activation("relu", in_place=True)
    if func is F.leaky_relu and isinstance(leak := kwargs.get("negative_slope"), (int, float)):
        return Activation("leaky", float(leak), in_place=in_place)
    return None


def is_no_op_call(func: Any, kwargs: dict[str, Any], rank: int) -> bool:
    """Whether this is a dropout that returns its input. MONAI puts one before the activation."""
    is_dropout = func is F.dropout or _DROPOUT_RANKS.get(func) == rank
    return is_dropout and (kwargs.get("p") == 0 or kwargs.get("training") is False)


def is_no_op_module(module: Any) -> bool:
    if type(module) in _DROPOUT_MODULES:
        return bool(module.p == 0 or not module.training)
    return type(module) is nn.Identity
