"""The layouts of MONAI Generative, of an older MONAI and of its forks.

Only MONAI's adapter loads them. The core tries them too, to say in an error that the adapter would.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from modelkit._checkpoint.match.layouts.conversion import Conversion, ModelAndSource
from modelkit._checkpoint.memory import computed, described, is_same
from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage

_HEADS = {"out.0": "out_norm", "out.2": "out_conv", "out_norm": "out.0", "out_conv": "out.2"}
_HEAD = re.compile(r"(?:^|(?<=\.))(out\.0|out\.2|out_norm|out_conv)(?=\.)")
_KINDS = ("weight", "bias")
# These have no option that would make their blocks use cross-attention.
_VITS = ("ViT", "ViTAutoEnc", "MaskedAutoEncoderViT")


def convert(sides: ModelAndSource, result: Conversion) -> None:
    converter = _Converter(sides.model, sides.source, result)
    converter.heads()
    for name, module in sides.modules.items():
        prefix = f"{name}." if name else ""
        if is_a(module, "monai", "SpatialAttentionBlock"):
            converter.spatial_attention(prefix)
        elif is_a(module, "monai", "SABlock", "CrossAttentionBlock"):
            converter.attention(prefix)
        elif is_a(module, "monai.networks.blocks", "TransformerBlock"):
            in_vit = any(is_a(sides.modules.get(path), "monai", *_VITS) for path in lineage(name))
            converter.transformer(prefix, bool(module.with_cross_attention), in_vit=in_vit)
        elif is_a(module, "monai", "SPADE"):
            converter.spade(prefix)
        elif is_a(module, "monai.networks.blocks", "UpSample"):
            converter.upsampling(prefix)


class _Converter:
    def __init__(
        self, model: Mapping[str, Any], source: Mapping[str, Any], result: Conversion
    ) -> None:
        self.model = model
        # What the model has a place for needs no conversion.
        self.left = {
            key: value
            for key, value in source.items()
            if key not in model and isinstance(described(value), Tensor)
        }
        self.source = source
        self.result = result

    def make(self, key: str, value: Tensor, *used: str) -> None:
        self.result.used.update(used)
        # If the source already has an equal value under `key`, add none. If it has a different one,
        # both are kept, and the load reports a collision.
        if key not in self.source or not is_same(self.source[key], value):
            self.result.made[key] = value

    def move(self, old: str, new: str) -> None:
        for kind in _KINDS:
            if f"{old}.{kind}" in self.left and f"{new}.{kind}" in self.model:
                self.rename(f"{old}.{kind}", f"{new}.{kind}")

    def rename(self, old: str, new: str) -> None:
        # The same value under both names is no collision.
        if new in self.source and is_same(self.source[new], self.source[old]):
            self.result.used.add(old)
        else:
            self.result.moved[old] = new

    def heads(self) -> None:
        for key in self.left:
            for found in _HEAD.finditer(key):
                other = key[: found.start()] + _HEADS[found[0]] + key[found.end() :]
                if other in self.model:
                    self.rename(key, other)

    def projections(self, old: str, new: str) -> None:
        for part in "qkv":
            self.move(f"{old}to_{part}", f"{new}to_{part}")
        for kind in _KINDS:
            keys = [f"{old}to_{part}.{kind}" for part in "qkv"]
            parts = [computed(self.left[key]) for key in keys if key in self.left]
            is_whole = len(parts) == 3 and len({part.shape for part in parts}) == 1
            if is_whole and parts[0].dim() and f"{new}qkv.{kind}" in self.model:
                self.make(f"{new}qkv.{kind}", torch.cat(parts), *keys)

    def spatial_attention(self, prefix: str) -> None:
        """Convert a spatial attention block that MONAI Generative saved.

        That library stored `proj_attn` but never applied it. So those weights are dropped, and
        `out_proj` is set to the identity.
        """
        if f"{prefix}to_q.weight" not in self.left:
            return
        self.projections(prefix, f"{prefix}attn.")
        self.result.used.update(f"{prefix}proj_attn.{kind}" for kind in _KINDS)
        if (weight := self.model.get(f"{prefix}attn.out_proj.weight")) is not None:
            self.make(f"{prefix}attn.out_proj.weight", torch.eye(len(weight), device="cpu"))
            self.make(f"{prefix}attn.out_proj.bias", torch.zeros(len(weight), device="cpu"))

    def attention(self, prefix: str) -> None:
        self.projections(prefix, prefix)
        old, new = f"{prefix}to_out.0", f"{prefix}out_proj"
        if f"{new}.weight" in self.model:
            self.move(old, new)
            has_others = any(f"{prefix}{name}.weight" in self.source for name in ("to_q", "qkv"))
            if has_others and not {f"{old}.weight", f"{new}.weight"} & self.source.keys():
                self.result.advice.add(
                    "The source has attention blocks without out_proj. If it was saved with "
                    "include_fc=False, build the model with that too."
                )
        elif self.has_projection(old):
            self.result.refuse(
                "The source has trained attention projections (to_out), for which a model with "
                "include_fc=False has no place. Build it with include_fc=True."
            )
        elif self.has_projection(new) and not self.result.is_refused:
            self.result.advice.add(
                "The source has out_proj weights, but the model has include_fc=False. If it was "
                "saved with include_fc=True, build the model with that too. If MONAI 1.4 saved it "
                "with include_fc=False, they were never used, and strict=False drops them. The "
                "checkpoint does not say which."
            )

    def has_projection(self, name: str) -> bool:
        """Whether the source has this linear layer. If it is the identity, it is dropped."""
        weight, bias = (computed(self.left.get(f"{name}.{kind}")) for kind in _KINDS)
        if weight is None:
            return False
        if weight.dim() != 2 or weight.is_meta or (bias is not None and bias.any()):
            return True
        if not torch.equal(weight, torch.eye(len(weight)).to(weight)):
            return True
        self.result.used.update(f"{name}.{kind}" for kind in _KINDS)
        return False

    def transformer(self, prefix: str, has_cross_attention: bool, *, in_vit: bool) -> None:
        is_generative = f"{prefix}norm3.weight" in self.left
        if is_generative:
            # Its norm2 came before the cross-attention, and its norm3 before the MLP.
            for old, new in ("norm2", "norm_cross_attn"), ("norm3", "norm2"):
                for kind in _KINDS:
                    if f"{prefix}{old}.{kind}" in self.source:
                        self.result.moved[f"{prefix}{old}.{kind}"] = f"{prefix}{new}.{kind}"
            if f"{prefix}attn.out_proj.weight" in self.left:
                self.result.refuse(
                    "The source has trained attention projections (out_proj), for which a model "
                    "with include_fc=False has no place. Build it with include_fc=True."
                )
        if has_cross_attention:
            return
        layers = "to_q", "to_k", "to_v", "out_proj"
        keys = {f"{prefix}cross_attn.{layer}.{kind}" for layer in layers for kind in _KINDS}
        if stored := keys & self.left.keys():
            self.cross_attention(prefix, stored, is_trained=is_generative, is_unused=in_vit)
        # The block has this norm without using it. Older blocks had none.
        norm = f"{prefix}norm_cross_attn"
        is_saved = f"{norm}.weight" in self.source or (is_generative and stored)
        if f"{prefix}norm1.weight" in self.source and not is_saved:
            size = len(self.model[f"{norm}.weight"])
            self.make(f"{norm}.weight", torch.ones(size, device="cpu"))
            self.make(f"{norm}.bias", torch.zeros(size, device="cpu"))

    def cross_attention(
        self, prefix: str, keys: set[str], *, is_trained: bool, is_unused: bool
    ) -> None:
        """Handle cross-attention weights for a block that has no cross-attention.

        MONAI 1.4 saved them even if they were unused. Refuse them if they are known to be trained,
        drop them if they are known to be unused, and otherwise add advice to the error.
        """
        if is_trained:
            self.result.refuse(
                "The source has trained cross-attention. Build the model with "
                "with_cross_attention=True."
            )
        elif is_unused:
            self.result.used.update(keys)
        else:
            pattern = "*.cross_attn" if prefix else "cross_attn"
            self.result.advice.add(
                "The source has cross_attn weights, but the model has with_cross_attention=False. "
                "If it was saved with True, build the model with that too. If an older MONAI saved "
                f"it with False, they were never used: pass ignore={pattern!r}. The checkpoint "
                "does not say which."
            )

    def spade(self, prefix: str) -> None:
        """MONAI Generative kept the norm inside a container, as its only child."""
        norm = f"{prefix}param_free_norm"
        for kind in (*_KINDS, "running_mean", "running_var", "num_batches_tracked"):
            if f"{norm}.N.{kind}" in self.left:
                self.rename(f"{norm}.N.{kind}", f"{norm}.{kind}")

    def upsampling(self, prefix: str) -> None:
        self.move(f"{prefix}conv.conv", f"{prefix}postconv.conv")
        if f"{prefix}deconv.weight" in self.model and f"{prefix}conv.conv.weight" in self.left:
            self.result.refuse(
                "The model has use_convtranspose=True. If the source was saved without it, build "
                "the model without it too. Otherwise no MONAI model can reproduce it: MONAI "
                "Generative's transposed convolution has a kernel of 3, and MONAI's one of 2."
            )
