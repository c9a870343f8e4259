"""Real networks on which a plain cast goes wrong. The benchmark uses them too."""

import diffusers
import peft
import torch
import transformers

TEXT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def llama():
    # A trained model attends sharply, which is what makes positions matter.
    config = transformers.LlamaConfig(
        **TEXT, num_attention_heads=2, max_position_embeddings=4096, initializer_range=0.15
    )
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def vae(block="decoder.up_blocks.0.resnets.0"):
    """One block of its decoder makes values near 1e6, from weights that float16 can hold."""
    sizes = {"block_out_channels": (32, 64), "down_block_types": ["DownEncoderBlock2D"] * 2}
    model = diffusers.AutoencoderKL(up_block_types=["UpDecoderBlock2D"] * 2, **sizes).eval()
    with torch.no_grad():
        model.get_submodule(block).conv2.weight.mul_(1e6)
    return model


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
    ).eval()


def add_lora(model):
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return model


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def wide_names(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name for name, tensor in tensors if tensor.dtype == torch.float32}
