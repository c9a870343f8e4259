"""The steps that give `SABlock` and `CrossAttentionBlock` fused or float32 attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkit._modules.placement import module_dtype
from modelkit._torch.modules import hooks
from modelkit.amp._internal import (
    HALF,
    Call,
    autocast_dtype,
    is_forward_mode,
    knows_forward,
    without_autocast,
)


@knows_forward
class _Attention:
    def __init__(self, upcast: bool) -> None:
        self.upcast = upcast

    def is_float32(self, block: Any) -> bool:
        return self.upcast or block.attention_dtype == torch.float32

    def takes_over(self, block: Any, x: Tensor) -> bool:
        has_autocast = autocast_dtype(x) is not None
        if self.is_float32(block):
            return has_autocast or x.dtype in HALF
        is_plain = block.attention_dtype is None and not block.use_flash_attention
        return has_autocast and is_plain and can_fuse(block)

    def attend(self, block: Any, x: Tensor, qkv: list[Tensor], mask: Tensor | None) -> Tensor:
        if self.is_float32(block):
            wide = [part.float() for part in qkv]
            heads = without_autocast(lambda: _attend(block, x, wide, mask)).to(qkv[2].dtype)
        else:
            heads = _attend(block, x, qkv, mask)
        merged: Tensor = block.out_rearrange(heads)
        return merged


class SelfAttention(_Attention):
    def __call__(self, block: Any, call: Call, /, x: Tensor, attn_mask: Any = None) -> Any:
        # MONAI's own code raises the error for a mask that it cannot use.
        is_refused = attn_mask is not None and (block.causal or attn_mask.dim() != 2)
        if (is_refused and not block.use_flash_attention) or not self.takes_over(block, x):
            return call(x, attn_mask)
        if block.use_combined_linear:
            qkv = list(block.input_rearrange(block.qkv(x)).unbind())
        else:
            qkv = [block.input_rearrange(to(x)) for to in (block.to_q, block.to_k, block.to_v)]
        merged = self.attend(block, x, qkv, attn_mask)
        return block.drop_output(block.out_proj(merged) if block.include_fc else merged)


class CrossAttention(_Attention):
    def __call__(self, block: Any, call: Call, /, x: Tensor, context: Any = None) -> Any:
        if not self.takes_over(block, x):
            return call(x, context)
        source = x if context is None else context
        projected = block.to_q(x), block.to_k(source), block.to_v(source)
        qkv = [block.input_rearrange(part) for part in projected]
        return block.drop_output(block.out_proj(self.attend(block, x, qkv, None)))


def is_hooked(module: nn.Module) -> bool:
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return any(hooks(module, kind) for kind in kinds)


def can_fuse(block: Any) -> bool:
    """Whether nothing needs the attention matrix. A hook on its dropout is one way to read it."""
    drop = block.drop_weights
    is_needed = block.save_attn or block.rel_positional_embedding is not None or is_hooked(drop)
    return type(drop) is nn.Dropout and not (is_needed or is_forward_mode())


def _attend(block: Any, x: Tensor, qkv: list[Tensor], mask: Tensor | None) -> Tensor:
    q, k, v = qkv
    if block.use_flash_attention:
        # On this path MONAI hands the mask to torch as it is, and drops out in eval mode too.
        if mask is not None and mask.is_floating_point():
            mask = mask.to(q.dtype)
        return F.scaled_dot_product_attention(
            q, k, v, mask, block.dropout_rate, block.causal, scale=block.scale
        )
    allowed = None
    if block.causal:
        allowed = block.causal_mask[:, :, : q.shape[2], : k.shape[2]] != 0
    elif mask is not None:
        allowed = mask[:, None, None] != 0
    if can_fuse(block):
        dropout = block.drop_weights.p if block.drop_weights.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, allowed, dropout, scale=block.scale)

    scores = q @ k.transpose(2, 3) * block.scale
    if (positions := block.rel_positional_embedding) is not None:
        scores = positions(x, scores, q.to(module_dtype(positions, default=q.dtype)))
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    weights = scores.softmax(-1)
    if block.save_attn:
        block.att_mat = weights.detach()
    heads: Tensor = block.drop_weights(weights) @ v
    return heads
