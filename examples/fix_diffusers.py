"""Symptom: a ControlNet raises a TypeError under accelerate's mixed precision."""

import torch
from accelerate import Accelerator
from diffusers import ControlNetModel

from modelkit.adapters import diffusers as adapter

model = ControlNetModel(
    block_out_channels=(32, 32),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    cross_attention_dim=8,
    conditioning_embedding_out_channels=(4,),
)
model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
batch = {
    "sample": torch.randn(2, 4, 8, 8),
    "timestep": torch.tensor([10, 750]),
    "encoder_hidden_states": torch.randn(2, 3, 8),
    "controlnet_cond": torch.randn(2, 3, 8, 8),
}

try:
    model(**batch)
except TypeError as error:
    print(f"Without the patch: {error}")

adapter.patch()
adapter.optimize(model, recompute=True)
output = model(**batch)
output.mid_block_res_sample.sum().backward()
print(f"With it: {type(output).__name__} with {', '.join(output)}")
