"""The steps of MONAI's Swin transformer: fused window attention, and its stages' norms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit.adapters.monai._attention import is_hooked
from modelkit.amp._internal import Call, autocast_dtype, is_forward_mode, knows_forward, reroute

# The most heads that CUDA's attention kernel can launch, since each is a row of its grid.
_MOST_HEADS = 65535


def can_fuse_windows(block: Any) -> bool:
    """Whether nothing needs the attention matrix. A hook is one way to read it."""
    is_plain = type(block.softmax) is nn.Softmax and type(block.attn_drop) is nn.Dropout
    is_read = is_hooked(block.softmax) or is_hooked(block.attn_drop)
    return is_plain and not (is_read or is_forward_mode())


def has_fused_kernel(x: Tensor, bias_table: Tensor) -> bool:
    """Return False if the position bias is trained on the CPU, whose kernel cannot train it.

    torch would then fall back to unfused attention, which keeps more memory than MONAI's own code.
    """
    return not (x.is_cpu and bias_table.requires_grad and torch.is_grad_enabled())


@knows_forward
def window_attention(block: Any, call: Call, /, x: Tensor, mask: Tensor | None) -> Any:
    """`x` has a row of tokens for each window of each image, and `mask` a matrix per window."""
    windows, heads = 1 if mask is None else mask.shape[0], block.num_heads
    if autocast_dtype(x) is None or not can_fuse_windows(block) or windows * heads > _MOST_HEADS:
        return call(x, mask)
    if not has_fused_kernel(x, block.relative_position_bias_table):
        return call(x, mask)
    rows, tokens, channels = x.shape
    images, width = rows // windows, channels // heads
    # Treat each window as extra heads, so that all images share the one bias that backward keeps.
    qkv = block.qkv(x).reshape(images, windows, tokens, 3, heads, width).permute(3, 0, 1, 4, 2, 5)
    q, k, v = qkv.reshape(3, images, windows * heads, tokens, width).unbind()
    index = block.relative_position_index[:tokens, :tokens].clone()
    bias = block.relative_position_bias_table[index].permute(2, 0, 1).to(q.dtype).contiguous()
    if mask is not None:
        bias = (bias + mask.unsqueeze(1).to(q.dtype)).flatten(0, 1)
    dropout = block.attn_drop.p if block.attn_drop.training else 0.0
    merged = F.scaled_dot_product_attention(q, k, v, bias[None], dropout, scale=block.scale)
    merged = merged.reshape(images, windows, heads, tokens, width).transpose(2, 3)
    return block.proj_drop(block.proj(merged.reshape(rows, tokens, channels)))


@knows_forward
def stage_norms(network: Any, call: Call, /, x: Tensor, normalize: bool = True) -> Any:
    """Normalise the stages' outputs afterwards, so that only those few calls are rerouted."""
    if not normalize or autocast_dtype(x) is None or "proj_out" in network.__dict__:
        return call(x, normalize)
    stages = call(x, False)
    return reroute(network, lambda: [network.proj_out(stage, True) for stage in stages])
