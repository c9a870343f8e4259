"""Load checkpoints whose layout is that of MONAI Generative, of an older MONAI, or of a fork."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from monai.networks.blocks import CrossAttentionBlock, SABlock, SpatialAttentionBlock, UpSample
from torch import Tensor, nn

from modelkit._checkpoint.load import load
from modelkit._checkpoint.plan import Conversion
from modelkit._checkpoint.report import LoadReport
from modelkit._checkpoint.save import State
from modelkit._modules.iterators import named_modules
from modelkit._output.equality import same_value

_HEADS = {"out.0": "out_norm", "out.2": "out_conv", "out_norm": "out.0", "out_conv": "out.2"}
_HEAD = re.compile(r"(?:^|(?<=\.))(out\.0|out\.2|out_norm|out_conv)(?=\.)")
_KINDS = ("weight", "bias")


def load_state_dict(
    module: nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
) -> LoadReport:
    """`modelkit.load_state_dict`, which also reads MONAI Generative's layout and either head's.

    >>> model = nn.ModuleDict({"out_norm": nn.GroupNorm(1, 1)})
    >>> _ = load_state_dict(model, {"out.0.weight": torch.ones(1), "out.0.bias": torch.ones(1)})
    >>> model.out_norm.bias.item()
    1.0
    """
    return load(module, source, rename, strict, _convert)


def _convert(model: State, source: Mapping[str, Any]) -> Conversion:
    converter = _Converter(model.values, source)
    converter.heads()
    for name, module in named_modules(model.root, remove_duplicate=False, unwrap=True):
        prefix = f"{name}." if name else ""
        if isinstance(module, SpatialAttentionBlock):
            converter.spatial_attention(prefix)
        elif isinstance(module, (SABlock, CrossAttentionBlock)):
            converter.attention(prefix)
        elif isinstance(module, UpSample):
            converter.upsampling(prefix)
    return converter.result


class _Converter:
    def __init__(self, model: Mapping[str, Any], source: Mapping[str, Any]) -> None:
        self.model = model
        # What the model has a place for needs no conversion.
        self.left = {k: v for k, v in source.items() if k not in model and isinstance(v, Tensor)}
        self.source = source
        self.result = Conversion()

    def make(self, key: str, value: Tensor, *used: str) -> None:
        self.result.used.update(used)
        # A second, different value stays in, and is reported as a collision.
        if key not in self.source or not same_value(self.source[key], value):
            self.result.made[key] = value

    def move(self, old: str, new: str) -> None:
        for kind in _KINDS:
            if f"{old}.{kind}" in self.left and f"{new}.{kind}" in self.model:
                self.make(f"{new}.{kind}", self.left[f"{old}.{kind}"], f"{old}.{kind}")

    def heads(self) -> None:
        for key, value in self.left.items():
            for found in _HEAD.finditer(key):
                other = key[: found.start()] + _HEADS[found[0]] + key[found.end() :]
                if other in self.model:
                    self.make(other, value, key)

    def projections(self, old: str, new: str) -> None:
        for part in "qkv":
            self.move(f"{old}to_{part}", f"{new}to_{part}")
        for kind in _KINDS:
            keys = [f"{old}to_{part}.{kind}" for part in "qkv"]
            parts = [self.left[key] for key in keys if key in self.left]
            is_whole = len(parts) == 3 and len({part.shape for part in parts}) == 1
            if is_whole and parts[0].dim() and f"{new}qkv.{kind}" in self.model:
                self.make(f"{new}qkv.{kind}", torch.cat(parts), *keys)

    def spatial_attention(self, prefix: str) -> None:
        """MONAI Generative stored `proj_attn` but never applied it, so the projection is none."""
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
            self.result.is_refused = True
            self.result.advice.add(
                "The source has trained attention projections (to_out), for which a model with "
                "include_fc=False has no place. Build it with include_fc=True."
            )
        elif self.has_projection(new):
            self.result.advice.add(
                "The source has out_proj weights, but the model has include_fc=False. If it was "
                "saved with include_fc=True, build the model with that too. If MONAI 1.4 saved it "
                "with include_fc=False, they were never used, and strict=False drops them. The "
                "checkpoint does not say which."
            )

    def has_projection(self, name: str) -> bool:
        """Whether the source has such a layer that does something. One that does not is dropped."""
        weight, bias = (self.left.get(f"{name}.{kind}") for kind in _KINDS)
        if weight is None:
            return False
        if weight.dim() != 2 or weight.is_meta or (bias is not None and bias.any()):
            return True
        if not torch.equal(weight, torch.eye(len(weight)).to(weight)):
            return True
        self.result.used.update(f"{name}.{kind}" for kind in _KINDS)
        return False

    def upsampling(self, prefix: str) -> None:
        self.move(f"{prefix}conv.conv", f"{prefix}postconv.conv")
        if f"{prefix}deconv.weight" in self.model and f"{prefix}conv.conv.weight" in self.left:
            self.result.is_refused = True
            self.result.advice.add(
                "The model has use_convtranspose=True. If the source was saved without it, build "
                "the model without it too. Otherwise no MONAI model can reproduce it: MONAI "
                "Generative's transposed convolution has a kernel of 3, and MONAI's one of 2."
            )
