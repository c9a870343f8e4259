"""`amp.optimize`, plus MONAI's own blocks."""

import warnings
from collections import defaultdict
from typing import Any

from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiGroupNorm3D, MaisiUpsample
from monai.networks.blocks import CrossAttentionBlock, SABlock
from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_modules
from modelkit._modules.patterns import Patterns
from modelkit._modules.wrappers import check_module, unwrap
from modelkit.adapters.monai._attention import CrossAttention, SelfAttention
from modelkit.adapters.monai._embeddings import Projection, narrow_image, widen_image
from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._forward import Call, Step
from modelkit.amp._layers import group_norm, is_stock, reroute
from modelkit.amp._optimize import M, apply, check_flag

Steps = defaultdict[nn.Module, list[Step]]


def optimize(
    model: M,
    *,
    float32: Patterns = (),
    recompute: bool = False,
    upcast_embeddings: bool = False,
    upcast_attention: bool = False,
) -> M:
    """`modelkit.amp.optimize`, which also fuses MONAI's attention and covers MAISI's layers.

    `upcast_embeddings` computes the timestep embedding in float32, and `upcast_attention` every
    block's attention. `modelkit.amp.restore` undoes it.

    >>> import torch
    >>> block = optimize(SABlock(64, 1), upcast_attention=True)
    >>> with torch.autocast("cpu", torch.float16):
    ...     bool(block(torch.randn(1, 16, 64) * 300).isfinite().all())
    True
    """
    check_module(model)
    check_flag("upcast_embeddings", upcast_embeddings)
    check_flag("upcast_attention", upcast_attention)
    steps: Steps = defaultdict(list)
    in_float32 = _plan_embeddings(model, steps) if upcast_embeddings else {}
    for _, module in named_modules(model, unwrap=True):
        if (step := _step(module, upcast_attention)) is not None:
            steps[module].append(step)
    if upcast_attention:
        _warn_of_unreached(model)
    return apply(model, float32, recompute, steps.__getitem__, in_float32)


def maisi_group_norm(layer: Any, call: Call, /, input: Tensor) -> Any:
    if autocast_dtype(input) is None or input.dim() != 5 or layer.print_info:
        return call(input)
    return group_norm(layer, call, input)


def _step(module: nn.Module, upcast: bool) -> Step | None:
    if is_stock(module, MaisiUpsample):
        return reroute
    if is_stock(module, SABlock):
        return SelfAttention(upcast)
    if is_stock(module, CrossAttentionBlock):
        return CrossAttention(upcast)
    return maisi_group_norm if is_stock(module, MaisiGroupNorm3D) else None


def _warn_of_unreached(model: nn.Module) -> None:
    blocks = {
        name or type(module).__name__: module
        for name, module in named_modules(model, unwrap=True)
        if isinstance(module, (SABlock, CrossAttentionBlock))
    }
    if not blocks:
        warnings.warn(
            f"{type(model).__name__} has no SABlock or CrossAttentionBlock, so upcast_attention "
            "does nothing. Name any other attention in float32=.",
            stacklevel=3,
        )
    for name in (name for name, block in blocks.items() if _step(block, True) is None):
        warnings.warn(
            f"upcast_attention cannot reach {name}, which has a forward of its own. Name it in "
            "float32=.",
            stacklevel=3,
        )


def _plan_embeddings(model: nn.Module, steps: Steps) -> dict[nn.Module, str]:
    """Add the steps around the embedding, and return the modules that compute it."""
    embedders = {}
    for name, module in named_modules(model, unwrap=True):
        children = {
            key: unwrap(child) for key, child in module._modules.items() if child is not None
        }
        if "time_embed" in children:
            embedders[children["time_embed"]] = f"{name}.time_embed".lstrip(".")
            if "conv_in" in children and is_a(module, "monai"):
                steps[module].append(widen_image)
                steps[children["conv_in"]].append(narrow_image)
        if "time_emb_proj" in children and "conv1" in children:
            steps[children["time_emb_proj"]].append(Projection(children["conv1"]))
    if not steps and not embedders:
        raise ValueError(
            f"{type(model).__name__} has no time_embed or time_emb_proj, so upcast_embeddings has "
            "nothing to act on. Leave it out, or name your embedding in float32=."
        )
    return embedders
