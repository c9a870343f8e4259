"""Tiny configurations of real networks: name -> a function that gives the model and its inputs."""

import diffusers
import torch
import transformers
from monai.networks import nets
from monai.networks.nets.diffusion_model_unet import DiffusionModelEncoder
from torch import nn

from tests import workloads
from tests.workloads import noised


class Called(nn.Module):
    """Gives a model some of its inputs by keyword, and keeps only one of its outputs."""

    def __init__(self, model, *keywords, pick=None):
        super().__init__()
        self.model, self.keywords, self.pick = model, keywords, pick

    def forward(self, *args):
        cut = len(args) - len(self.keywords)
        output = self.model(*args[:cut], **dict(zip(self.keywords, args[cut:], strict=True)))
        return output if self.pick is None else output[self.pick]


def image(*shape):
    return (torch.randn(2, *shape),)


def tokens():
    return (torch.randint(50, (2, 24)),)


GROUP = "group", {"num_groups": 2}
UNET = {"channels": (8, 16), "attention_levels": (False, True), "norm_num_groups": 4}
UNET |= {"num_res_blocks": 1, "num_head_channels": 8}
CONTEXT = {"with_conditioning": True, "cross_attention_dim": 6}
AUTOENCODER = {key: UNET[key] for key in UNET if key != "num_head_channels"}
VIT = {"hidden_size": 24, "mlp_dim": 48, "num_heads": 2}

MONAI = {
    "DiffusionModelUNet 2D": lambda: workloads.monai_2d(small=True),
    "DiffusionModelUNet 3D": lambda: workloads.monai_3d(small=True),
    "DiffusionModelUNet, conditioned": lambda: (
        nets.DiffusionModelUNet(
            2, 1, 1, resblock_updown=True, num_class_embeds=3, **UNET, **CONTEXT
        ),
        (*noised(2, 1, 16, 16), torch.randn(2, 3, 6), torch.tensor([0, 2])),
    ),
    "DiffusionModelEncoder": lambda: (
        DiffusionModelEncoder(2, 1, 64, input_shape=(16, 16), **UNET).eval(),
        noised(4, 1, 16, 16),
    ),
    "ControlNet": lambda: (
        nets.ControlNet(2, 1, conditioning_embedding_num_channels=(8,), **UNET),
        (*noised(2, 1, 16, 16), *image(1, 16, 16)),
    ),
    "AutoencoderKL": lambda: (
        Called(nets.AutoencoderKL(2, **AUTOENCODER), pick=1),
        image(1, 16, 16),
    ),
    "AutoencoderKL's decoder": lambda: (
        nets.AutoencoderKL(2, **AUTOENCODER).decoder,
        image(3, 8, 8),
    ),
    "SPADEDiffusionModelUNet": lambda: (
        nets.SPADEDiffusionModelUNet(2, 1, 1, label_nc=2, spade_intermediate_channels=4, **UNET),
        (*noised(2, 1, 16, 16), *image(2, 16, 16)),
    ),
    "SegResNet": lambda: workloads.segresnet(small=True),
    "SegResNetDS": lambda: (
        nets.SegResNetDS(2, 8, norm=GROUP, blocks_down=(1, 1), upsample_mode="nontrainable"),
        image(1, 32, 32),
    ),
    "UNet": lambda: (nets.UNet(2, 1, 2, (4, 8, 8), (2, 2), norm=GROUP), image(1, 32, 32)),
    "BasicUNet": lambda: (
        nets.BasicUNet(2, features=(4, 4, 8, 8, 8, 4), norm=GROUP, upsample="nontrainable"),
        image(1, 64, 64),
    ),
    "DynUNet": lambda: (
        nets.DynUNet(
            2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (4, 8, 8), norm_name=GROUP, res_block=True
        ),
        image(1, 32, 32),
    ),
    # With their default norms and activations.
    "DynUNet, InstanceNorm": lambda: workloads.dynunet(small=True),
    "UNet, InstanceNorm and PReLU": lambda: workloads.monai_unet(small=True),
    "UNet, with dropout": lambda: (
        nets.UNet(2, 1, 2, (4, 8, 8), (2, 2), dropout=0.2),
        image(1, 32, 32),
    ),
    "BasicUNet, InstanceNorm": lambda: (
        nets.BasicUNet(2, features=(4, 4, 8, 8, 8, 4)),
        image(1, 64, 64),
    ),
    "SegResNetDS, BatchNorm": lambda: (
        nets.SegResNetDS(2, 8, blocks_down=(1, 1)),
        image(1, 32, 32),
    ),
    "AttentionUnet": lambda: (nets.AttentionUnet(2, 1, 2, (4, 8, 8), (2, 2)), image(1, 32, 32)),
    "ResNet": lambda: (
        nets.ResNet("basic", [1] * 4, [4, 8, 8, 8], spatial_dims=2, num_classes=16),
        image(3, 32, 32),
    ),
    "MedNeXt": lambda: (nets.MedNeXt(2, 4, blocks_down=(1,), blocks_up=(1,)), image(1, 16, 16)),
    "ViT": lambda: (nets.ViT(1, 16, 4, num_layers=2, spatial_dims=2, **VIT), image(1, 16, 16)),
    "UNETR": lambda: (nets.UNETR(1, 2, 32, 4, spatial_dims=2, **VIT), image(1, 32, 32)),
    "SwinUNETR": lambda: (nets.SwinUNETR(1, 2, feature_size=12, spatial_dims=2), image(1, 64, 64)),
    "DecoderOnlyTransformer": lambda: (nets.DecoderOnlyTransformer(50, 24, 16, 2, 2), tokens()),
}

BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
CROSS = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 6}
CROSS |= {"attention_head_dim": 2}
VAE = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}

DIFFUSERS = {
    "UNet2DModel": lambda: workloads.diffusers_2d(small=True),
    "UNet2DModel, resnet sampling": lambda: (
        diffusers.UNet2DModel(
            down_block_types=("ResnetDownsampleBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "ResnetUpsampleBlock2D"),
            upsample_type="resnet",
            resnet_time_scale_shift="scale_shift",
            **BLOCKS,
        ),
        noised(2, 3, 16, 16),
    ),
    "UNet2DConditionModel": lambda: (
        diffusers.UNet2DConditionModel(
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), **BLOCKS, **CROSS
        ),
        (*noised(2, 4, 16, 16), torch.randn(2, 3, 6)),
    ),
    "ControlNetModel": lambda: (
        diffusers.ControlNetModel(conditioning_embedding_out_channels=(4,), **BLOCKS, **CROSS),
        (*noised(2, 4, 16, 16), torch.randn(2, 3, 6), *image(3, 16, 16)),
    ),
    "AutoencoderKL": lambda: (diffusers.AutoencoderKL(**BLOCKS, **VAE), image(3, 16, 16)),
    "VQModel's decoder": lambda: (
        diffusers.VQModel(
            norm_type="spatial", **BLOCKS | {"block_out_channels": (32, 32)}, **VAE
        ).decoder,
        (*image(3, 8, 8), *image(3, 8, 8)),
    ),
    "DiTTransformer2DModel": lambda: (
        diffusers.DiTTransformer2DModel(
            2, 8, num_layers=2, sample_size=8, num_embeds_ada_norm=10
        ).eval(),
        (*noised(2, 4, 8, 8), torch.tensor([1, 2])),
    ),
}

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
LAYER = {"dim_feedforward": 64, "dropout": 0.0, "batch_first": True, "activation": "gelu"}


def gpt2():
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **TEXT)
    return Called(transformers.GPT2LMHeadModel(config), pick=0).eval(), tokens()


def encoder():
    layers = (nn.TransformerEncoderLayer(32, 2, norm_first=True, **LAYER) for _ in range(3))
    return nn.Sequential(*layers, nn.RMSNorm(32)), image(24, 32)


TRANSFORMERS = {"GPT-2": gpt2, "pre-norm encoder": encoder}

ARCHITECTURES = {
    f"{library} {name}": build
    for library, table in {"MONAI": MONAI, "diffusers": DIFFUSERS, "other": TRANSFORMERS}.items()
    for name, build in table.items()
}
