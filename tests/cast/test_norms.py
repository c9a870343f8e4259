"""A float32 module's result is narrowed at the next layer only if its ops are a norm's."""

import copy

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from diffusers.models.normalization import RMSNorm
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from modelkit.amp import cast
from tests.cast.models import error
from tests.marks import mostly_slow, needs_newer_compile

F16 = torch.float16


class Formula(nn.Module):
    def __init__(self, formula, gain=1.0):
        super().__init__()
        self.formula, self.gain = formula, nn.Parameter((torch.rand(8) + 1) * gain)

    def forward(self, x):
        return self.formula(x, self.gain)


def mean(x):
    return x.mean(-1, keepdim=True)


def channels_first(x, gain):
    centre = x.mean(1, keepdim=True)
    variance = (x - centre).pow(2).mean(1, keepdim=True)
    return gain[:, None, None] * ((x - centre) / torch.sqrt(variance + 1e-6)) + 1


def stretched_through_a_view(x, gain):
    y = F.layer_norm(x, (8,))
    y.view(-1).mul_(1e6)
    return y


def overwritten(x, gain):
    y = F.layer_norm(x, (8,))
    y[0] = x[0]
    return y


def with_gain(norm, gain):
    nn.init.constant_(norm.weight, gain)
    return norm


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(8),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "GroupNorm": lambda: nn.GroupNorm(2, 8),
    "BatchNorm": lambda: nn.BatchNorm2d(8),
    "InstanceNorm": lambda: nn.InstanceNorm2d(8, affine=True),
    "wrapped": lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()),
    "Llama": lambda: LlamaRMSNorm(8),
    "Gemma": lambda: GemmaRMSNorm(8),
    "T5": lambda: T5LayerNorm(8),
    "ConvNext": lambda: ConvNextLayerNorm(8, data_format="channels_first"),
    "diffusers": lambda: RMSNorm(8, 1e-6),
    "timm 2d": lambda: timm.layers.LayerNorm2d(8),
    "timm with its activation": lambda: timm.layers.BatchNormAct2d(8),
    "channels first": lambda: Formula(channels_first),
    "std": lambda: Formula(lambda x, g: (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-6) * g),
    "length": lambda: Formula(lambda x, g: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-6) * g),
    "power": lambda: Formula(lambda x, g: x * mean(x * x) ** -0.5 * g),
    "normalize": lambda: Formula(lambda x, g: F.normalize(x, dim=-1) * g * 8**0.5),
}
LOOK_ALIKES = {
    "a huge gain": lambda: with_gain(nn.LayerNorm(8), 1e5),
    "a huge gain by hand": lambda: with_gain(LlamaRMSNorm(8), 1e5),
    "a huge number": lambda: Formula(lambda x, g: F.layer_norm(x, (8,)) * 1e6),
    "alpha": lambda: Formula(lambda x, g: F.layer_norm(x, (8,)).add(g, alpha=1e6)),
    "exp": lambda: Formula(lambda x, g: (F.layer_norm(x, (8,)) * 7).exp()),
    "a residual path": lambda: Formula(lambda x, g: x + F.layer_norm(x, (8,))),
    "times its spread": lambda: Formula(lambda x, g: x * x.std(-1, keepdim=True)),
    "another's spread": lambda: Formula(lambda x, g: x * mean(x.sin().square()).rsqrt()),
    "not centred": lambda: Formula(lambda x, g: (y := x.sin() + 1e6) / y.std()),
    "a view": lambda: Formula(stretched_through_a_view),
    "overwritten": lambda: Formula(overwritten),
}


def around(module):
    """A layer whose results are near 1e6, `module`, and a layer that is half."""
    model = nn.Sequential(nn.Linear(8, 8), module, nn.Linear(8, 8))
    model[0].weight.data *= 1e6
    x = torch.randn(2, 8, 8, 8).half()
    expected = model(x.float())
    return cast(model, F16, float32=("0", "1")), x, expected


@pytest.mark.parametrize("name", [*NORMS, *LOOK_ALIKES])
def test_only_a_norm_ends_the_float32_path(name):
    model, x, expected = around((NORMS | LOOK_ALIKES)[name]())
    output = model(x)
    assert output.dtype == (F16 if name in NORMS else torch.float32)
    assert error(output, expected) < 0.002


@needs_newer_compile
@pytest.mark.parametrize("name", mostly_slow(["LayerNorm", "Llama", "a huge number"], "Llama"))
def test_the_compiler_and_export_judge_alike(name):
    model, x, _ = around((NORMS | LOOK_ALIKES)[name]())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for runner in compiled, torch.export.export(model, (x,)).module():
        torch.testing.assert_close(runner(x), model(x))


def test_a_norm_that_is_cast_before_it_has_values():
    with torch.device("meta"):
        model = cast(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), F16, float32="0")
        assert model(torch.ones(8, dtype=F16)).dtype == F16


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, LlamaRMSNorm])
def test_large_gains_that_are_loaded_after_the_cast_and_the_advice(norm, device):
    def build(gain):
        return nn.Sequential(with_gain(norm(8), gain), nn.Linear(8, 8))

    with torch.device(device):
        model, x = cast(build(1), F16, float32="0"), torch.randn(4, 8, device="cpu")
    model.to_empty(device="cpu").load_state_dict((trained := build(100)).state_dict())
    assert error(model(x.half()), trained(x)) < 0.002
    model.load_state_dict((trained := build(1e5)).state_dict())
    with pytest.raises(RuntimeError, match="call cast again with the same arguments"):
        model(x.half())
    assert error(cast(model, F16, float32="0")(x.half()), trained(x)) < 0.002


@pytest.mark.parametrize("name", ["old statistics", "another dimension"])
def test_what_looks_like_a_norm_and_gives_large_values_is_refused_and_the_advice(name):
    class ByRows(nn.Module):
        def forward(self, x):
            return x / x.norm(dim=-1)

    if name == "old statistics":
        norm, x = nn.BatchNorm1d(2), torch.tensor([[1e3, 2e3], [3e3, 4e3]])
        norm.running_var.fill_(1e-4)
    else:
        norm, x = ByRows(), torch.tensor([[0, 1 / 1024], [1e3, 2e3]])
    model = nn.Sequential(nn.Sequential(norm, nn.Linear(2, 2)), nn.LayerNorm(2)).eval()
    with pytest.raises(RuntimeError, match="add a module that holds the norm and the layer after"):
        cast(copy.deepcopy(model), F16, float32="0.0")(x.half())
    expected = model(x)
    assert error(cast(model, F16, float32=("0.0", "0"))(x.half()), expected) < 0.002
