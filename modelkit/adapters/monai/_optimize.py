"""`amp.optimize`, plus MONAI's own blocks."""

from collections import defaultdict

from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiGroupNorm3D, MaisiUpsample
from monai.networks.blocks import CrossAttentionBlock, SABlock, TransformerBlock
from monai.networks.nets import SegResNet, SegResNetVAE
from monai.networks.nets.diffusion_model_unet import DiffusionUNetTransformerBlock
from monai.networks.nets.swin_unetr import SwinTransformer, SwinTransformerBlock, WindowAttention
from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_modules
from modelkit._modules.patterns import Patterns
from modelkit._modules.wrappers import check_module, unwrap
from modelkit._stored import old_names
from modelkit._torch.modules import child_slots
from modelkit.adapters.monai._attention import CrossAttention, SelfAttention
from modelkit.adapters.monai._blocks import KNOWN_BLOCKS
from modelkit.adapters.monai._embeddings import Projection, narrow_image, widen_image
from modelkit.adapters.monai._maisi import maisi_group_norm, maisi_groups
from modelkit.adapters.monai._swin import stage_norms, window_attention
from modelkit.amp._internal import (
    M,
    Rule,
    Step,
    add_rules,
    apply,
    check_flag,
    is_unpatched,
    rule_for,
    with_half_upsampling,
)

_SUPPLIER = add_rules(
    "monai",
    Rule(
        (SABlock,),
        SelfAttention(False),
        variants={"upcast_attention": SelfAttention(True)},
    ),
    Rule(
        (CrossAttentionBlock,),
        CrossAttention(False),
        variants={"upcast_attention": CrossAttention(True)},
    ),
    Rule((WindowAttention,), window_attention),
    Rule(
        (SwinTransformer,),
        stage_norms,
        has_recipe=True,
        when=lambda network: (
            type(network).proj_out is SwinTransformer.proj_out
            and is_unpatched(SwinTransformer, "proj_out")
        ),
    ),
    Rule(
        (MaisiGroupNorm3D,),
        maisi_group_norm,
        has_recipe=True,
        count_groups=maisi_groups,
    ),
    Rule((MaisiUpsample,), with_half_upsampling),
    # What it upsamples goes on through residual blocks to the final convolution.
    Rule(
        (SegResNet, SegResNetVAE),
        half_outputs=("up_samples",),
        setting="use_conv_final",
    ),
    Rule((TransformerBlock,), half_outputs=("norm1", "norm2", "norm_cross_attn")),
    Rule((DiffusionUNetTransformerBlock,), half_outputs=("norm1", "norm2", "norm3")),
    Rule((SwinTransformerBlock,), half_outputs=("norm1", "norm2")),
)

Steps = defaultdict[nn.Module, list[Step]]


def optimize(
    model: M,
    *,
    float32: Patterns = (),
    recompute: bool = False,
    functional: Patterns = (),
    fused: bool = False,
    upcast_embeddings: bool = False,
    upcast_attention: bool = False,
) -> M:
    """`modelkit.amp.optimize`, which also fuses MONAI's attention and covers its own blocks.

    Args:
        model: It is changed in place. `modelkit.amp.restore` undoes that.
        float32: Names, globs and classes of modules to run with autocast off, on float32 inputs.
        recompute: Rebuild the outputs of norms and their activations in backward.
        functional: Names, globs and classes of modules whose own functional norms are to be
            treated as the layers are.
        fused: On CUDA, run norms with their activations as Triton kernels.
        upcast_embeddings: Compute the timestep embedding in float32.
        upcast_attention: Compute the attention of each `SABlock` and `CrossAttentionBlock` in
            float32.

    Returns:
        The model.

    Raises:
        TypeError: As for `modelkit.amp.optimize`.
        ValueError: As for `modelkit.amp.optimize`, or an `upcast_` option finds nothing to act on,
            an embedding has half weights, or `upcast_attention` meets a block with its own
            `forward` that is not in `float32`.

    Warns:
        UserWarning: There is nothing to optimise.

    Note:
        Fused attention has no second derivative. For a gradient penalty, run the forward pass
        inside `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`.

        A block with `use_flash_attention=True` keeps MONAI's behaviour on that path, with dropout
        in eval mode too. A CPU fuses Swin's attention only while its position bias is not trained.
        `upcast_embeddings` needs a float32 `time_embed`, and a half `time_emb_proj` runs in half.

    Examples:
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
    return apply(
        model,
        _SUPPLIER,
        float32=float32,
        recompute=recompute,
        functional=functional,
        fused=fused,
        known_blocks=KNOWN_BLOCKS,
        conditions=["upcast_attention"] if upcast_attention else [],
        extra_steps=steps,
        extra_float32=in_float32,
        extra_flags=_reach_of_flags(model, upcast_embeddings, upcast_attention),
        needs_float32=_unknown_attention(model) if upcast_attention else {},
    )


def _reach_of_flags(
    model: nn.Module, upcast_embeddings: bool, upcast_attention: bool
) -> dict[str, set[nn.Module]]:
    """Map each `upcast_` option to the modules that it affects, or to none if it is off.

    When `audit` advises a call for a part of the model, it repeats an option only if that part
    holds one of these modules.
    """
    modules = [module for _, module in named_modules(model)]
    attentions = {m for m in modules if isinstance(m, (SABlock, CrossAttentionBlock))}
    embedding = {m for m in modules if child_slots(m).keys() & {"time_embed", "time_emb_proj"}}
    return {
        "upcast_attention": attentions if upcast_attention else set(),
        "upcast_embeddings": embedding if upcast_embeddings else set(),
    }


def _unknown_attention(model: nn.Module) -> dict[nn.Module, str]:
    """The blocks that `upcast_attention` cannot change, each with the error that says so."""
    blocks = {
        name: module
        for name, module in named_modules(model, unwrap=True)
        if isinstance(module, (SABlock, CrossAttentionBlock))
    }
    if not blocks:
        raise ValueError(
            f"{type(model).__name__} has no SABlock or CrossAttentionBlock, so upcast_attention "
            "has nothing to act on. Leave it out, or name your attention in float32=."
        )
    return {
        block: f"upcast_attention cannot change {name or type(block).__name__}, which does not run "
        f"MONAI's forward. To run all of it in float32, add {name!r} to float32=."
        for name, block in blocks.items()
        if rule_for(block, _SUPPLIER) is None
    }


def _plan_embeddings(model: nn.Module, steps: Steps) -> dict[nn.Module, str]:
    """Add the steps around the embedding, and return the modules that compute it."""
    embedders = {}
    for name, module in named_modules(model, unwrap=True):
        children = {
            key: unwrap(child) for key, child in child_slots(module).items() if child is not None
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


__getattr__ = old_names(__name__)
