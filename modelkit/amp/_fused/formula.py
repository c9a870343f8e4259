"""The backward pass in torch's own float32 ops, which can be differentiated and batched."""

import torch
from torch import Tensor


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
