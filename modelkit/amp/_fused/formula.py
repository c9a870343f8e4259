"""The kernels' maths in torch's own float32 ops, which can be differentiated and batched.

Once a kernel has failed, `norm` and `norm_again` replace the functions of those names in `launch`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
    leak: float,
) -> tuple[Tensor, Tensor]:
    moments = torch.var_mean(x.float().reshape(len(x), groups, -1), 2, correction=0)
    variance, mean = (each.repeat_interleave(x.shape[1] // groups, 1) for each in moments)
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight
    shift = torch.zeros_like(mean) if bias is None else bias.float().expand_as(mean)
    statistics = torch.stack([scale, shift, mean, rstd], 1)
    return norm_again(x, statistics, slope, groups, kind, leak), statistics


def norm_again(
    x: Tensor, statistics: Tensor, slope: Tensor | None, groups: int, kind: str, leak: float
) -> Tensor:
    scale, shift, mean, _ = statistics.view(*statistics.shape, *[1] * (x.dim() - 2)).unbind(1)
    return torch.empty_like(x).copy_(activate((x - mean) * scale + shift, slope, kind, leak))


def activate(z: Tensor, slope: Tensor | None, kind: str, leak: float) -> Tensor:
    if kind == "leaky" and slope is not None:
        return torch.where(z > 0, z, z * slope.view(-1, *[1] * (z.dim() - 2)))
    if kind == "leaky":
        return F.leaky_relu(z, leak)
    return F.silu(z) if kind == "silu" else z.relu() if kind == "relu" else z


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
    leak: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the norm's output, `x`, weight and bias, and each channel's of the slope."""
    by_group, by_channel = (x.shape[0], groups, -1), (x.shape[0], x.shape[1], -1)
    wide = x.float().reshape(by_group)
    centred = wide - wide.mean(2, keepdim=True)
    rstd = (centred.square().mean(2, keepdim=True) + eps).rsqrt()
    unit = centred * rstd
    gain = 1.0 if weight is None else weight.float().unsqueeze(1)
    z = unit.view(by_channel) * gain + (0.0 if bias is None else bias.float().unsqueeze(1))

    dz = dy = dy.float().reshape(by_channel)
    if kind == "silu":
        sigmoid = z.sigmoid()
        dz = dy * sigmoid * (1 + z * (1 - sigmoid))
    elif kind == "relu":
        dz = torch.where(z <= 0, 0.0, dy)
    elif kind == "leaky":
        dz = torch.where(z > 0, dy, dy * (leak if slope is None else slope.float().unsqueeze(1)))

    dunit = (dz * gain).reshape(by_group)
    along_unit = unit * (dunit * unit).mean(2, keepdim=True)
    dx = rstd * (dunit - dunit.mean(2, keepdim=True) - along_unit)
    dweight, dbias = (dz * unit.view(by_channel)).sum((0, 2)), dz.sum((0, 2))
    dslope = (dy * z.clamp(max=0)).sum((0, 2))
    return dz.reshape(x.shape), dx.reshape(x.shape), dweight, dbias, dslope
