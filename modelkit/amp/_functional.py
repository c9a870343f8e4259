"""Norms and upsampling that stay in the autocast dtype, with `torch.nn.functional`'s signatures."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from modelkit.amp._autocast import autocast_dtype
from modelkit.amp._recipes import group_norm_recipe, rerun_recipe
from modelkit.amp._recompute import remember
from modelkit.amp._trailing import KeepHalfInput, TrailingNorm, cast
from modelkit.amp._upsample import interpolate as interpolate


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.group_norm(input, num_groups, weight, bias, eps)
    # CUDA's kernel wants half weights and rounds epsilon to half. The CPU's needs neither, and
    # sums the weights' gradients in their own dtype.
    stays = _can_stay(input, dtype) and (_is_cpu(input) or _holds(dtype, eps))
    inner = dtype if stays else torch.float32
    held = torch.float32 if _is_cpu(input) else inner
    weight, bias = cast(weight, held), cast(bias, held)
    with torch.autocast(input.device.type, enabled=False):
        output = F.group_norm(input.to(inner), num_groups, weight, bias, eps).to(dtype)
    remember(output, input, lambda: group_norm_recipe(output, weight, bias))
    return output


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    # The CPU's half kernel sums the weights' gradients in half, up to 10% off in bfloat16.
    norm = TrailingNorm(tuple(normalized_shape), eps, dtype, centred=True)
    return _run_trailing(norm, input, weight, bias, has_kernel=not _is_cpu(input))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    dtype = autocast_dtype(input)
    if dtype is None:
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    # Some versions of torch would default to the half dtype's epsilon, 8,192 times as large.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    norm = TrailingNorm(tuple(normalized_shape), eps, dtype, centred=False)
    return _run_trailing(norm, input, weight, None, input.is_cuda and _HAS_FUSED_RMS_NORM)


REPLACEMENTS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    F.group_norm: group_norm,
    F.layer_norm: layer_norm,
    F.rms_norm: rms_norm,
    F.interpolate: interpolate,
}
# Without it, RMSNorm is a chain of float32 ops that each keep a tensor.
_HAS_FUSED_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


def _is_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _can_stay(input: Tensor, dtype: torch.dtype) -> bool:
    """Whether to hand `input` to a half kernel. The compiler fuses the casts of the other way."""
    return input.dtype == dtype and not torch.compiler.is_compiling()


def _holds(dtype: torch.dtype, eps: float) -> bool:
    """Whether rounding `eps` changes it by 3% at most, and so a result by 1.5% at the very most."""
    return dtype != torch.float16 or eps == 0 or eps >= 1e-6


def _run_trailing(
    norm: TrailingNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None, has_kernel: bool
) -> Tensor:
    stays = _can_stay(input, norm.dtype)
    compute = norm.in_half if stays and has_kernel else norm.in_float32
    output: Tensor
    with torch.autocast(input.device.type, enabled=False):
        if stays and not has_kernel and not input.is_nested:
            output = KeepHalfInput.apply(norm, input, weight, bias)
        else:
            output = compute(input, weight, bias)
    # An input of the other half dtype is kept as a float32 copy, which the recipe would add to.
    if stays or input.dtype == torch.float32:
        remember(output, input, lambda: rerun_recipe(compute, input, weight, bias))
    return output
