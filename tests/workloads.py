"""The four training workloads that the memory targets are stated on. `small` fits a CPU."""

import torch
from diffusers import UNet2DModel
from monai.networks.nets import DiffusionModelUNet, SegResNet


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


# Peak memory as a share of stock autocast's: after optimize, and with recompute too.
TARGETS = {
    monai_3d: (0.40, 0.25),
    monai_2d: (0.55, 0.30),
    diffusers_2d: (0.62, 0.37),
    segresnet: (0.50, 0.35),
}
