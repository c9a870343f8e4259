"""Modules of one class that would fail in the same way are cured in one round."""

import copy

import pytest
import torch
from diffusers import AutoencoderKLLTX2Video
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from modelkit import amp
from tests.amp.models import run
from tests.nonfinite.helpers import F16
from tests.nonfinite.test_advice import advised_call, follow
from tests.precision import distance

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def cure(model, step):
    """Follow the advice until the step is healthy. Gives the calls and the step's result."""
    calls = []
    while len(calls) < 10:
        try:
            with amp.find_nonfinite(model):
                result = step()
            return calls, result
        except (FloatingPointError, RuntimeWarning) as error:
            calls.append(advised_call(str(error)))
            follow(str(error), model)
    pytest.fail(f"The advice does not end: {calls}")


def video_decoder():
    """Its activations are as large as a trained one's, so that their squares overflow."""
    vae = AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        down_block_types=("LTX2VideoDownBlock3D",),
        decoder_block_out_channels=(16,),
        layers_per_block=(1, 1),
        decoder_layers_per_block=(2, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatial",),
        upsample_type=("spatiotemporal",),
        upsample_residual=(False,),
        upsample_factor=(2,),
    )
    for name, weight in vae.decoder.named_parameters():
        if name.endswith(("conv_in.conv.weight", "conv1.conv.weight")):
            weight.data *= 1000
    return vae.decoder.eval()


def test_a_video_vae_takes_one_round():
    original, latents = video_decoder(), torch.randn(1, 4, 2, 4, 4)
    model = amp.cast(copy.deepcopy(original), F16)
    calls, video = cure(model, lambda: model(latents.half()))
    assert calls == [
        "modelkit.amp.cast(model, torch.float16, "
        "float32=(type(model.get_submodule('mid_block.resnets.0.norm1')),))"
    ]
    assert distance(video, original(latents)) < 0.01
    assert model.conv_in.conv.weight.dtype == F16


class Share(nn.Module):
    def forward(self, y):
        return y.relu() / (y.relu() + 1e-8)


@pytest.mark.parametrize("wrap", [lambda block: block, checkpoint_wrapper])
def test_a_formula_under_autocast(wrap):
    blocks = [wrap(nn.Sequential(nn.Linear(8, 8), Share())) for _ in range(4)]
    model, x = nn.Sequential(*blocks), torch.randn(4, 8)
    calls, output = cure(model, lambda: run(model, x, dtype=F16))
    assert len(calls) == 1
    assert distance(output, model(x)) < 1e-3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        return x + (self.query(x) @ x.mT).mul(1e-7).softmax(-1) @ x


def test_a_block_is_named_first_and_its_class_when_a_second_one_fails():
    model, x = nn.Sequential(*(Attention() for _ in range(4))), torch.randn(16, 8) * 1e3
    calls, output = cure(model, lambda: run(model, x, dtype=F16))
    assert [call.partition("float32=")[2] for call in calls] == [
        "('0',))",
        "('0', type(model.get_submodule('1'))))",
    ]
    assert distance(output, model(x)) < 1e-3


def test_a_layer_that_fails_by_its_own_weights_is_always_named():
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(8, 8), nn.LayerNorm(8))))
    for index in 0, 2:
        model[index].weight.data *= 1e6
    x = torch.randn(4, 8)
    calls, output = cure(model, lambda: run(model, x, dtype=F16))
    assert calls[-1] == "modelkit.amp.optimize(model, float32=('0', '2'))"
    assert distance(output, model(x)) < 0.01


def test_a_name_that_looks_like_a_glob_stays_a_name():
    model = nn.ModuleDict({"a*": nn.Linear(2, 2), "ab": nn.Linear(2, 2)})
    model["a*"].weight.data.fill_(6e4)
    model.half()
    cure(model, lambda: model["a*"](torch.ones(2).half()))
    assert [layer.weight.dtype for layer in model.values()] == [torch.float32, F16]
