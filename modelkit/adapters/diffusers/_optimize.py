"""`amp.optimize`, plus the layers in which diffusers normalises or upsamples by itself."""

from diffusers.models import (
    ModelMixin,
    attention,
    attention_processor,
    normalization,
    resnet,
    upsampling,
)
from diffusers.models.transformers import transformer_flux as flux
from torch import nn

from modelkit._modules.declared import Declaration, declared_float32, is_declared
from modelkit._modules.patterns import Patterns
from modelkit._modules.policies import cast_policy
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module
from modelkit._stored import old_names
from modelkit.adapters.diffusers._rms_norm import half_rms_norm, rms_norm
from modelkit.amp._internal import (
    HALF,
    HALF_OUTPUT,
    M,
    Pairs,
    Rule,
    add_rules,
    apply,
    half_dtype_of,
    reroute,
    with_half_upsampling,
)

_SUPPLIER = add_rules(
    "diffusers",
    Rule(
        (upsampling.Upsample1D, upsampling.Upsample2D),
        with_half_upsampling,
        setting="use_conv",
    ),
    Rule((attention_processor.SpatialNorm,), with_half_upsampling),
    Rule((normalization.AdaGroupNorm,), reroute, has_recipe=True),
    Rule(
        (normalization.RMSNorm,),
        rms_norm,
        has_recipe=True,
        variants={HALF_OUTPUT: half_rms_norm},
        when=lambda norm: len(norm.dim) == 1,
    ),
    Rule((attention.BasicTransformerBlock,), half_outputs=("norm1", "norm2", "norm3")),
    Rule(
        (attention.TemporalBasicTransformerBlock,),
        half_outputs=("norm_in", "norm1", "norm2", "norm3"),
    ),
    Rule(
        (attention.JointTransformerBlock, flux.FluxTransformerBlock),
        half_outputs=("norm1", "norm1_context", "norm2", "norm2_context"),
    ),
    Rule((flux.FluxSingleTransformerBlock,), half_outputs=("norm",)),
    # These normalise queries and keys, which attention rounds.
    Rule(
        (attention_processor.Attention, flux.FluxAttention),
        half_outputs=("norm_q", "norm_k", "norm_added_q", "norm_added_k"),
    ),
    # No step. The row makes advice name this adapter for every diffusers model, because the core's
    # `optimize` does not run the modules of `_keep_in_fp32_modules` in float32.
    Rule((ModelMixin,), any_forward=True),
)


def optimize(
    model: M,
    *,
    float32: Patterns = (),
    recompute: bool = False,
    functional: Patterns = (),
    fused: bool = False,
) -> M:
    """`modelkit.amp.optimize`, which also covers diffusers' own layers.

    Modules that the model lists in `_keep_in_fp32_modules` run in float32, if their weights are.

    Args:
        model: It is changed in place. `modelkit.amp.restore` undoes that.
        float32: Names, globs and classes of modules to run with autocast off, on float32 inputs.
        recompute: Rebuild the outputs of norms and their activations in backward.
        functional: Names, globs and classes of modules whose own functional norms are to be
            treated as the layers are.
        fused: On CUDA, run norms with their activations as Triton kernels.

    Returns:
        The model.

    Raises:
        TypeError: As for `modelkit.amp.optimize`.
        ValueError: As for `modelkit.amp.optimize`.

    Warns:
        UserWarning: There is nothing to optimise.

    Examples:
        >>> import torch
        >>> layer = optimize(upsampling.Upsample2D(1, use_conv=True))
        >>> with torch.autocast("cpu"):
        ...     layer(torch.ones(1, 1, 2, 2).bfloat16()).dtype
        torch.bfloat16
    """
    check_module(model)
    return apply(
        model,
        _SUPPLIER,
        float32=float32,
        recompute=recompute,
        functional=functional,
        fused=fused,
        known_blocks={resnet.ResnetBlock2D: _resnet_pairs},
        extra_float32=_kept_in_float32(model),
    )


def _resnet_pairs(block: resnet.ResnetBlock2D) -> Pairs:
    """With "scale_shift", the timestep comes between the second norm and its activation."""
    pairs = ("norm1", "nonlinearity"), ("norm2", "nonlinearity")
    return pairs[:1] if block.time_embedding_norm == "scale_shift" else pairs


def _kept_in_float32(model: nn.Module) -> dict[nn.Module, str]:
    """The outermost modules that the model declares float32, unless they were cast to half."""
    kept = {}
    # By path: the entries that hold there, and whether a policy on the way casts to half.
    inherited: dict[str, tuple[list[Declaration], bool]] = {}
    for path, module in walk(model, remove_duplicate=False, unwrap=True):
        parent = path.rpartition(".")[0]
        # A wrapper and the module inside it have the same path, so look this path up first.
        declared, is_cast = inherited.get(path) or inherited.get(parent) or ([], False)
        is_cast = is_cast or cast_policy(module) in HALF
        is_listed = is_declared(f"{path}.", declared) and not is_declared(f"{parent}.", declared)
        if is_listed and not is_cast and not _holds_half(module):
            kept[module] = path
        inherited[path] = declared + declared_float32(path, module), is_cast
    return kept


def _holds_half(module: nn.Module) -> bool:
    return any(half_dtype_of(part) or cast_policy(part) in HALF for _, part in walk(module))


__getattr__ = old_names(__name__)
