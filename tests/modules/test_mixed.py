"""For models that mix dtypes as people do, an input of `module_dtype(model)` runs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

from modelkit import module_dtype
from tests.modules.setups import WIDTH, Adapted, LoRA, four_bit, linear, with_lora

BF16 = torch.bfloat16


class Dequantising(nn.Module):
    """Holds its weights in few bits under a name of its own, with a float32 scale."""

    def __init__(self, dtype, hold):
        super().__init__()
        self.scale = hold(torch.rand(WIDTH, 1) / WIDTH)
        self.codes = hold(torch.randint(4, (WIDTH, WIDTH)).to(dtype))

    def forward(self, x):
        return F.linear(x, (self.codes.float() * self.scale).to(x.dtype))


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


# Each of these holds float32 tensors, and gives a bfloat16 result for a bfloat16 input.
PARTS = [
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, affine=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: GemmaRMSNorm(WIDTH),
    lambda: Dequantising(torch.float8_e4m3fn, frozen),
    lambda: Dequantising(torch.int8, frozen),
    lambda: Dequantising(torch.int32, nn.Buffer),
    lambda: four_bit(torch.float32, bias=False),
    LoRA,
    lambda: Adapted([nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)]),
    lambda: with_lora(nn.Sequential(nn.LayerNorm(WIDTH), linear(BF16))),
]


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_an_input_of_the_models_dtype_runs(seed):
    rng = random.Random(seed)
    for _ in range(4):
        model = nn.Sequential(PARTS[seed]())
        for build in rng.sample(PARTS, rng.randint(0, 2)):
            model = nn.Sequential(*rng.sample([model, build()], 2))
        model = nn.Sequential(model, linear(BF16))
        assert model(torch.randn(2, WIDTH, dtype=module_dtype(model))).dtype == BF16


def test_float32_norms_decide_if_nothing_else_does():
    assert module_dtype(nn.LayerNorm(2)) == torch.float32
    assert module_dtype(nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2))) == torch.float32
    assert module_dtype(nn.Sequential(nn.LayerNorm(2).double(), linear())) == torch.float64


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_a_scale_never_answers(scheme):
    layer = FP8Linear(8, 8, (8, 8), scheme)
    assert module_dtype(layer, default=None) is None
    assert module_dtype(layer, kind="storage") == torch.float8_e4m3fn
    layer.bias = nn.Parameter(torch.ones(8, dtype=BF16))
    assert module_dtype(layer) == BF16


@pytest.mark.parametrize("shape", [(2, 2), (5,)], ids=["a mask", "indices"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_other_integers_do_not_make_a_layer_quantised(shape, dtype):
    layer = nn.Linear(2, 2, bias=False).half()
    layer.register_buffer("integers", torch.ones(shape, dtype=dtype))
    assert module_dtype(layer) == module_dtype(layer, kind="storage") == torch.float16
