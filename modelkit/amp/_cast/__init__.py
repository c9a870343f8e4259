"""Cast a model to half precision, apart from what has to stay in float32.

A tensor that stays in float32 is called kept. `cast`, below, uses these files in this order:

1. `keep` decides which tensors are kept. `values` inspects their numbers for it.
2. `convert` refuses what cannot be cast, and changes the dtypes.
3. `protect` stops a later `.half()` from rounding the kept tensors.
4. `attach` chooses which wrappers from `steps` run around each module's `forward`.

The other files let float32 and half tensors meet in the forward pass. Read `wide` first: it marks a
float32 value with a tensor subclass, and runs an op on mixed dtypes. `mixing` extends that to
unmarked tensors. `ops` classifies torch's ops, `norms` recognises norms from their ops, and
`overflow` checks that a value fits in float16.
"""

import warnings
from typing import TypeVar

import torch
from torch import nn

from modelkit._modules.patterns import Patterns
from modelkit._modules.wrappers import check_module
from modelkit.amp._autocast import HALF
from modelkit.amp._cast.attach import attach_steps
from modelkit.amp._cast.convert import check_model, check_range, convert
from modelkit.amp._cast.keep import Keep
from modelkit.amp._cast.protect import protect

M = TypeVar("M", bound=nn.Module)


def cast(model: M, dtype: torch.dtype, *, float32: Patterns = ()) -> M:
    """Make a model's floating weights `dtype`, apart from those that need float32.

    These stay float32, also through a later `.half()`: what `float32=` names, what the model
    declares, LoRA and other PEFT weights, running statistics, and buffers, which the model may
    update. To have a constant buffer such as a mask in half, convert it to `dtype` before the call.
    The `final_logits_bias` of transformers' models is cast if that changes no value.

    No autocast is needed to run the model. Tied weights stay tied, and state-dict keys do not
    change. Integer, complex and quantised tensors are left alone, and so is every other tensor of a
    quantised layer except its bias.

    A tensor also stays float32 if its name marks it as a LoRA weight or as a table of frequencies.
    LoRA's names are lora_a, lora_b, lora_down and lora_up. An untrained tensor counts as a table of
    frequencies if it, or the class of a layer that holds it, is named with freq, rotary, rope,
    fourier, timescale, sinusoid, sin, cos, angles or phases. A `SyncBatchNorm` is kept whole.
    transformers' `_keep_in_fp32_modules` holds for float16 alone.

    Rarer limits:

    - Between modules, in caches and from methods other than `forward`, a float32 value is a tensor
      subclass. A compiled part that is given one raises "Multiple dispatch failed" on torch 2.14:
      compile the whole model, or turn off `check_custom_op_aliasing` in functorch's config.
      Compiled code that assigns to a slice of one may raise a dtype error.
    - On torch 2.7, a model with float32 modules or buffers may not compile with `fullgraph=True`,
      and may export only with `strict=False`. Naming only `k` in T5's attention raises there: name
      all of it.

    Args:
        model: It is changed in place. Its parameters stay the same objects.
        dtype: `torch.float16` or `torch.bfloat16`.
        float32: Names and globs of modules, parameters and buffers, and classes of modules, to
            keep as well. What an earlier call kept stays kept, until `restore`.

    Returns:
        The model.

    Raises:
        ValueError: A parameter would overflow, a pattern matches nothing, or the model is already
            distributed or offloaded. Nothing has changed.

    Warns:
        UserWarning: A table of frequencies was already rounded, which this call cannot undo.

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
