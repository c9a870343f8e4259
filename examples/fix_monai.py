"""Symptom: a MONAI Generative checkpoint loads without an error, and gives other results.

Needs monai-generative, to make such a checkpoint.
"""

import torch
from generative.networks.nets import AutoencoderKL as OldAutoencoderKL
from monai.networks.nets import AutoencoderKL

from modelkit.adapters import monai as adapter

torch.manual_seed(0)
shape = {"spatial_dims": 2, "num_res_blocks": 1, "attention_levels": (False, True)}
old = OldAutoencoderKL(num_channels=(32, 32), **shape)
new = AutoencoderKL(channels=(32, 32), **shape)
image = torch.randn(1, 1, 16, 16)


@torch.no_grad()
def difference() -> str:
    expected = old.reconstruct(image)
    return f"{(new.reconstruct(image) - expected).norm() / expected.norm():.1%}"


new.load_old_state_dict(old.state_dict())
print(f"MONAI's loader: {difference()} off")
adapter.load_state_dict(new, old.state_dict())
print(f"modelkit's: {difference()} off")
