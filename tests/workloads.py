"""The training workloads that the memory targets are stated on. `small` fits a CPU."""

import timm
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel
from monai.networks.nets import DiffusionModelUNet, DynUNet, SegResNet, SwinUNETR, UNet


def noised(*shape):
    return torch.randn(shape), torch.randint(1000, shape[:1])


def monai_3d(small=False):
    model = DiffusionModelUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        num_res_blocks=2,
        channels=(8, 16, 32) if small else (64, 128, 256),
        attention_levels=(False, False, True),
        num_head_channels=(0, 0, 8 if small else 64),
        norm_num_groups=4 if small else 32,
    )
    return model, noised(2, 1, *[8 if small else 64] * 3)


def monai_2d(small=False):
    model = DiffusionModelUNet(
        spatial_dims=2,
        in_channels=1,
        out_channels=1,
        channels=(8, 16, 16, 32) if small else (128, 256, 256, 512),
        attention_levels=(False, False, False, True),
        num_head_channels=8 if small else 64,
        norm_num_groups=4 if small else 32,
    )
    return model, noised(2, 1, 16, 16) if small else noised(8, 1, 256, 256)


def diffusers_2d(small=False):
    model = UNet2DModel(
        in_channels=10,
        out_channels=5,
        block_out_channels=(8, 16, 32, 32) if small else (64, 128, 256, 256),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        norm_num_groups=4 if small else 8,
    )
    return model, noised(2, 10, 16, 16) if small else noised(32, 10, 128, 128)


def segresnet(small=False):
    model = SegResNet(init_filters=8 if small else 32, in_channels=4, out_channels=3)
    return model, (torch.randn(2, 4, *[16 if small else 128] * 3),)


def dynunet(small=False):
    """nnU-Net's network: InstanceNorm and an in-place LeakyReLU."""
    depth = 4 if small else 6
    filters = (4, 8, 8, 16) if small else None
    model = DynUNet(3, 4, 3, [3] * depth, [1] + [2] * (depth - 1), [2] * (depth - 1), filters)
    return model, (torch.randn(2, 4, *[16 if small else 128] * 3),)


def monai_unet(small=False):
    """The network of MONAI's tutorials: InstanceNorm, dropout and PReLU."""
    channels = (4, 8, 8, 16) if small else (32, 64, 128, 256, 512)
    model = UNet(3, 1, 2, channels, (2,) * (len(channels) - 1), num_res_units=2)
    return model, (torch.randn(2, 1, 16, 16, 16) if small else torch.randn(8, 1, 128, 128, 128),)


def swin_unetr(small=False):
    if small:
        return SwinUNETR(1, 2, feature_size=12, spatial_dims=2), (torch.randn(2, 1, 64, 64),)
    return SwinUNETR(1, 14, feature_size=48), (torch.randn(2, 1, 96, 96, 96),)


def sd_vae(small=False):
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 16, 32, 32) if small else (128, 256, 512, 512),
        layers_per_block=2,
        norm_num_groups=4 if small else 32,
    )
    return model, (torch.randn(2, 3, 16, 16) if small else torch.randn(8, 3, 256, 256),)


def sd_unet(small=False):
    """Stable Diffusion 1.5's UNet."""
    if small:
        sizes = {"block_out_channels": (16, 16, 32, 32), "norm_num_groups": 4}
        model = UNet2DConditionModel(cross_attention_dim=8, attention_head_dim=2, **sizes)
        return model, (*noised(2, 4, 16, 16), torch.randn(2, 5, 8))
    model = UNet2DConditionModel(cross_attention_dim=768)
    return model, (*noised(8, 4, 64, 64), torch.randn(8, 77, 768))


def efficientnet(small=False):
    """timm's BatchNorm, which holds its activation."""
    if small:
        return timm.create_model("test_efficientnet"), (torch.randn(2, 3, 64, 64),)
    return timm.create_model("tf_efficientnet_b0"), (torch.randn(4, 3, 224, 224),)


def vit(small=False):
    if small:
        return timm.create_model("test_vit", img_size=64), (torch.randn(2, 3, 64, 64),)
    return timm.create_model("deit_tiny_patch16_224"), (torch.randn(4, 3, 224, 224),)


# Peak memory as a share of stock autocast's: after optimize, and with recompute too.
TARGETS = {
    monai_3d: (0.40, 0.25),
    monai_2d: (0.55, 0.30),
    diffusers_2d: (0.62, 0.37),
    segresnet: (0.50, 0.35),
    dynunet: (1.00, 0.78),
    monai_unet: (1.00, 0.68),
    swin_unetr: (0.55, 0.48),
    sd_vae: (0.63, 0.30),
    sd_unet: (0.80, 0.66),
}
# The bytes that timm's networks keep with recompute on simulated CUDA, as a share of stock's.
TIMM_TARGETS = {
    "tf_efficientnet_b0": 0.58,
    "regnetx_002": 0.68,
    "convnext_femto": 0.93,
    "deit_tiny_patch16_224": 0.92,
}
# These two have no norm that `fused=True` covers.
ALL_TARGETS = TARGETS | {
    efficientnet: (1.00, TIMM_TARGETS["tf_efficientnet_b0"]),
    vit: (1.00, TIMM_TARGETS["deit_tiny_patch16_224"]),
}
# These go by the bytes kept on simulated CUDA. A CPU never fuses Swin's trained attention bias.
JUDGED_BY_AUDIT = {swin_unetr, efficientnet, vit}
