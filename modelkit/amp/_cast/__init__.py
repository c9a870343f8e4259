"""Cast a model to half precision, apart from what has to stay in float32."""

import warnings
from typing import TypeVar

import torch
from torch import nn

from modelkit._modules.patterns import Patterns
from modelkit._modules.wrappers import check_module
from modelkit.amp._autocast import HALF
from modelkit.amp._cast.convert import check_model, check_range, convert
from modelkit.amp._cast.keep import Keep
from modelkit.amp._cast.protect import protect
from modelkit.amp._cast.steps import attach_steps

M = TypeVar("M", bound=nn.Module)


def cast(model: M, dtype: torch.dtype, *, float32: Patterns = ()) -> M:
    """Make a model's floating weights `dtype`, apart from those that need float32.

    Trainable LoRA weights, running statistics, tables such as rotary frequencies, and what the
    model declares stay float32, also through a later `.half()`. No autocast is needed to run it.
    Ties and state-dict keys hold, and integer, complex and quantised tensors are left alone.

    A name can only keep more. An untrained tensor is kept if it, or the class of a layer that holds
    it, is named with freq, rotary, rope, fourier, timescale, sinusoid, sin, cos, angles or phases.
    Beside a quantised `weight`, all but the `bias` is left as it is. PEFT's `modules_to_save` and a
    `SyncBatchNorm`'s weights are kept too. transformers' `_keep_in_fp32_modules` holds for float16
    alone.

    Rarer limits:

    - A module that holds a kept tensor among half ones runs some Python for each op, and so does a
      model that is given float32 data. Name a whole module rather than a parameter of the root.
    - A kept norm's result is narrowed if its gains are below 255 at the time of this call. If you
      load larger ones afterwards, cast again.
    - A value too large for float16 raises when it reaches a recurrent layer. After a sum in place,
      other views of the target overflow. In a compiled or exported graph so does `x` after the
      statement `x.add_(y)`, but `x += y` is safe.
    - Between modules, in caches and from methods other than `forward`, a float32 value is a tensor
      subclass. A compiled part that is given one raises "Multiple dispatch failed" on torch 2.14:
      compile the whole model, or turn off `check_custom_op_aliasing` in functorch's config.
      Compiled code that assigns to a slice of one may raise a dtype error.
    - On torch 2.7, a model with float32 modules cannot compile with `fullgraph=True`, and exports
      only with `strict=False`.

    Args:
        model: It is changed in place. Its parameters stay the same objects.
        dtype: `torch.float16` or `torch.bfloat16`.
        float32: Names and globs of modules, parameters and buffers, and classes of modules, to
            keep as well. What an earlier call kept stays kept, until `restore`.

    Returns:
        The model.

    Raises:
        ValueError: A weight would overflow, a pattern matches nothing, or the model is already
            distributed or offloaded. Nothing has changed.

    Warns:
        UserWarning: A table was rounded before this call, so its values are lost.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LayerNorm(2))
        >>> model = cast(model, torch.float16, float32="1").half()
        >>> model[0].weight.dtype, model[1].weight.dtype, model(torch.ones(2).half()).dtype
        (torch.float16, torch.float32, torch.float16)
    """
    check_module(model)
    if dtype not in HALF:
        raise ValueError(
            f"dtype must be torch.float16 or torch.bfloat16, but got {dtype!r}. For float32, call "
            "modelkit.amp.restore(model).float()."
        )
    check_model(model)
    keep = Keep(model, dtype, float32)
    check_range(keep, dtype)
    if keep.rounded:
        warnings.warn(
            f"{', '.join(keep.rounded[:3])} was rounded to half precision before cast saw it, and "
            "its values are lost. Build or load the model in float32, and cast it only once.",
            stacklevel=2,
        )
    convert(keep, dtype)
    protect(keep)
    attach_steps(model, keep)
    return model
