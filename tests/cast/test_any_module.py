"""Any one module of a real model can be named in `float32=`, in both half dtypes."""

import copy
import random

import diffusers
import pytest
import torch
import transformers
from torch import randn

from modelkit.amp import cast
from tests.cast import models
from tests.cast.models import error
from tests.marks import mostly_slow, on_old_torch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
TIME = torch.tensor([17, 803])


def text(**inputs):
    return {"encoder_hidden_states": randn(2, 5, 16), "timestep": TIME, **inputs}


def sd3():
    model = diffusers.SD3Transformer2DModel(8, 2, 4, 2, 8, 2, 16, 16, 8, 4, 8)
    return model, text(hidden_states=randn(2, 4, 8, 8), pooled_projections=randn(2, 8))


def flux():
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.FluxTransformer2DModel(1, 4, 4, 1, 1, 8, 2, **sizes)
    inputs = text(hidden_states=randn(2, 6, 4), pooled_projections=randn(2, 8))
    ids = {"img_ids": torch.arange(18.0).view(6, 3), "txt_ids": torch.zeros(5, 3)}
    return model, {**inputs, **ids, "timestep": torch.tensor([0.25, 0.5])}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(2, 16, 4, 1, 8, 2, 16, axes_dims_rope=(2, 2, 4))
    inputs = text(hidden_states=randn(2, 4, 16), img_shapes=[(1, 2, 2)] * 2)
    return model, {**inputs, "timestep": torch.tensor([0.25, 0.5])}


def dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=8)
    return model, {"hidden_states": randn(2, 4, 8, 8), "timestep": TIME, "class_labels": TIME}


def pixart():
    sizes = {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 16}
    model = diffusers.PixArtTransformer2DModel(**HEADS, **sizes)
    return model, text(hidden_states=randn(2, 4, 8, 8))


def sana():
    model = diffusers.SanaTransformer2DModel(4, 4, 2, 8, 1, 2, 8, 16, 16, sample_size=4)
    return model, text(hidden_states=randn(2, 4, 4, 4))


def cogvideox():
    sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 1, "max_text_seq_length": 5}
    model = diffusers.CogVideoXTransformer3DModel(
        2, 8, 4, 4, time_embed_dim=8, text_embed_dim=16, num_layers=1, **sizes
    )
    return model, text(hidden_states=randn(2, 1, 4, 4, 4))


def wan():
    model = diffusers.WanTransformer3DModel((1, 2, 2), 1, 12, 2, 2, 16, 8, 8, 1)
    return model, text(hidden_states=randn(2, 2, 1, 4, 4))


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(4, 4, 1, 1, 2, 8, 16, 1, caption_channels=16)
    sizes = {"num_frames": 1, "height": 2, "width": 2, "encoder_attention_mask": torch.ones(2, 5)}
    return model, text(hidden_states=randn(2, 4, 4), **sizes)


def auraflow():
    model = diffusers.AuraFlowTransformer2DModel(4, 2, 4, 1, 1, 8, 2, 16, 16, 4, 16)
    return model, text(hidden_states=randn(2, 4, 4, 4), timestep=torch.tensor([0.25, 0.5]))


def unet():
    blocks = ["CrossAttnDownBlock2D"], None, ["UpBlock2D"]
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 16}
    model = diffusers.UNet2DConditionModel(4, 4, 4, False, True, 0, *blocks, **sizes)
    return model, text(sample=randn(2, 4, 4, 4))


def tokens(*names):
    return dict.fromkeys(("input_ids", *names), torch.randint(64, (2, 6)))


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1)
    return transformers.T5ForConditionalGeneration(config), tokens("decoder_input_ids")


def mamba():
    config = transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config), tokens()


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config), tokens()


MODELS = {
    build.__name__: build
    for build in (sd3, flux, qwen_image, dit, pixart, sana, cogvideox, wan, ltx, auraflow, unet)
} | {
    "llama": lambda: (models.llama(), tokens()),
    "t5": t5,
    "mamba": mamba,
    "gpt2": gpt2,
}


def narrowed(inputs, dtype):
    floats = {k: v for k, v in inputs.items() if torch.is_tensor(v) and v.is_floating_point()}
    return inputs | {key: value.to(dtype) for key, value in floats.items()}


@torch.no_grad()
def check(name, dtype, choose):
    model, inputs = MODELS[name]()
    expected, inputs = model.eval()(**inputs)[0], narrowed(inputs, dtype)
    allowed = 3 * error(copy.deepcopy(model).to(dtype)(**inputs)[0], expected)
    for module in [(), *choose([name for name, _ in model.named_modules()])]:
        output = cast(copy.deepcopy(model), dtype, float32=module)(**inputs)[0]
        assert type(output) is torch.Tensor, module
        assert error(output, expected) < allowed, module


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_module(name, half, request):
    if name == "t5":  # Old torch refuses float32's minimum in a `where` of half tensors.
        request.applymarker(on_old_torch(RuntimeError))
    check(name, half, list)


@pytest.mark.parametrize("name", ["sd3", "flux", "mamba"])
def test_some_modules(name, half):
    check(name, half, lambda names: random.Random(0).sample(names, 4))


@pytest.mark.parametrize("name", mostly_slow(["sd3", "flux", "wan", "llama"], "sd3"))
def test_gradients_are_the_same_with_checkpointing(name, half):
    model, inputs = MODELS[name]()
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    cast(model, half, float32=layers[::7])
    twin = copy.deepcopy(model)
    (
        twin.gradient_checkpointing_enable
        if name == "llama"
        else twin.enable_gradient_checkpointing
    )()
    for each in model, twin:
        each.train()(**narrowed(inputs, half))[0].float().square().mean().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)
