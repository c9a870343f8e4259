"""Real networks in tiny sizes, and otherwise with their default arguments."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from monai.networks import nets
from torch import nn

from tests import workloads
from tests.amp.architectures import ARCHITECTURES, TEXT, image, tokens

_LLM = {**TEXT, "intermediate_size": 64}
_AS_THEY_ARE = [
    "MONAI AutoencoderKL",
    "MONAI ControlNet",
    "MONAI DecoderOnlyTransformer",
    "MONAI MedNeXt",
    "MONAI SegResNet",
    "MONAI SwinUNETR",
    "MONAI UNETR",
    "MONAI ViT",
    "diffusers AutoencoderKL",
    "diffusers DiTTransformer2DModel",
    "diffusers UNet2DConditionModel",
]


def _segformer():
    sizes = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, **sizes)
    return transformers.SegformerForSemanticSegmentation(config), image(3, 64, 64)


def _convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ConvNextModel(config), image(3, 32, 32)


def _resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetModel(config), image(3, 32, 32)


def _vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **_LLM)
    return transformers.ViTModel(config), image(3, 32, 32)


HELPED = {name: ARCHITECTURES[name] for name in _AS_THEY_ARE} | {
    "MONAI DiffusionModelUNet": lambda: (
        nets.DiffusionModelUNet(2, 1, 1, 1, (32, 32), (False, True)),
        workloads.noised(2, 1, 8, 8),
    ),
    "MONAI DynUNet": lambda: workloads.dynunet(small=True),
    "MONAI UNet": lambda: (nets.UNet(2, 1, 2, (4, 8, 8), (2, 2)), image(1, 32, 32)),
    "MONAI BasicUNet": lambda: (nets.BasicUNet(2, features=(4, 4, 8, 8, 8, 4)), image(1, 32, 32)),
    "MONAI AttentionUnet": lambda: (
        nets.AttentionUnet(2, 1, 2, (4, 8, 8), (2, 2)),
        image(1, 32, 32),
    ),
    "MONAI SegResNetDS": lambda: (nets.SegResNetDS(2, 8, blocks_down=(1, 1)), image(1, 32, 32)),
    "MONAI DenseNet": lambda: (nets.DenseNet(2, 1, 2, 8, 4, (2, 2)), image(1, 32, 32)),
    "transformers ConvNeXt": _convnext,
    "transformers ResNet": _resnet,
    "transformers SegFormer": _segformer,
    "transformers ViT": _vit,
}
"""Those for which some call keeps less."""


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLM)), tokens()


def switch():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2}
    config = transformers.SwitchTransformersConfig(
        vocab_size=50, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1, **sizes
    )
    (ids,) = tokens()
    return transformers.SwitchTransformersModel(config), (ids, None, ids)


class Normed(nn.Module):
    """Normalises by a function, and keeps what that returns."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(F.silu(F.group_norm(x, 1)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 4, 1)
        self.blocks = nn.Sequential(Normed(), Normed())

    def forward(self, x):
        return self.blocks(self.stem(x))


class Apply(nn.Module):
    """Its `forward` is `function(self, *args)`, and `members` are its attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def records():
    """A function that returns one list. An audit copies a closure's list, but enters no cache."""
    return functools.cache(list)


def activations(report):
    return sum(report.saved_bytes.values())


def mlp():
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.SiLU(), nn.Linear(16, 4)
    return nn.Sequential(*layers), (torch.randn(10, 8),)
