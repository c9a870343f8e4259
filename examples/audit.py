"""Symptom: autocast saves no memory. See why, and what would help. Needs no GPU."""

import torch
from monai.networks.nets import DiffusionModelUNet

from modelkit import amp

model = DiffusionModelUNet(
    spatial_dims=3,
    in_channels=1,
    out_channels=1,
    num_res_blocks=2,
    channels=(64, 128, 256),
    attention_levels=(False, False, True),
    num_head_channels=(0, 0, 64),
)
inputs = torch.randn(2, 1, 64, 64, 64), torch.randint(1000, (2,))

print(amp.audit(model, inputs, simulate="cuda"))
