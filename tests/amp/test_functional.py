"""`functional=` gives a module's own calls the treatment of the layers."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from tests.amp.models import batch, gradients, kept, run
from tests.precision import distance, errors, wake


class Up(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.conv, self.mix = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.dtypes = []

    def forward(self, x):
        grown = F.interpolate(x, scale_factor=2, mode="bilinear")
        grouped = F.group_norm(self.conv(grown), 2, weight=self.weight)
        normed = F.layer_norm(self.mix(F.silu(grouped)), grown.shape[-1:])
        scaled = F.rms_norm(normed + x.mean(), grown.shape[-1:])
        self.dtypes = [tensor.dtype for tensor in (grown, grouped, normed, scaled)]
        return self.mix(scaled)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4)
        self.ups = nn.ModuleList([Up(), Up()])
        wake(self)

    def forward(self, x):
        return self.ups[1](self.ups[0](self.norm(self.stem(x))))


def in_half(model):
    run(model)
    assert all(up.dtypes[2:] == [torch.float32] * 2 for up in model.ups)
    return [up.dtypes[1] == torch.bfloat16 for up in model.ups]


@pytest.mark.parametrize(
    ("functional", "expected"),
    [
        ((), [False, False]),
        ("ups.1", [False, True]),
        ("ups", [True, True]),
        ("*.0", [True, False]),
        (Up, [True, True]),
        ([Decoder], [True, True]),
    ],
    ids=str,
)
def test_names_globs_and_classes(functional, expected):
    model = amp.optimize(Decoder(), functional=functional)
    assert in_half(model) == expected
    assert in_half(pickle.loads(pickle.dumps(model))) == expected
    assert in_half(amp.restore(model)) == [False, False]


def test_error_is_close_to_stock_autocasts(half):
    """The gradients of so small a model err by up to 3.5 times stock's in a single draw."""
    prepare, ratios = functools.partial(amp.optimize, functional=Up), []
    for seed in range(31):
        torch.manual_seed(seed)
        model = Decoder()
        ours, stock = (errors(model, [batch()], half, each) for each in (prepare, amp.restore))
        ratios.append([ours[0] / stock[0], ours[1] / stock[1]])
    outputs, slopes = torch.tensor(ratios).T
    assert outputs.max() < 1.5
    assert slopes.median() < 1.5


def test_memory():
    model, x = Decoder(), batch()
    sizes = [kept(model, x)]
    for recompute in False, True:
        prepare = functools.partial(amp.optimize, functional=Up, recompute=recompute)
        assert errors(model, [x], torch.float32, prepare) == [0, 0]
        sizes.append(kept(prepare(copy.deepcopy(model)), x))
    assert sizes[1] < 0.75 * sizes[0]
    assert sizes[2] < 0.8 * sizes[1]


def test_a_part_that_is_called_by_itself_and_one_in_float32():
    model = amp.optimize(Decoder(), functional=Decoder, float32="ups.0")
    assert in_half(model) == [False, True]
    model.ups[1].dtypes = []
    run(model.ups[1], torch.randn(2, 4, 4, 4).bfloat16())
    assert model.ups[1].dtypes == [torch.float32, torch.bfloat16, torch.float32, torch.float32]


def test_it_leaves_a_post_norm_layers_residual_path_alone():
    model, x = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), torch.randn(4, 2, 8)
    expected = run(model, x)
    assert torch.equal(run(amp.optimize(model, functional=type(model)), x), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("part", ["a module", "a function"])
def test_checkpointing_inside_the_module(use_reentrant, part):
    class Thrifty(Decoder):
        def forward(self, x):
            up = self.ups[0] if part == "a module" else lambda x: Up.forward(self.ups[0], x)
            return self.ups[1](checkpoint(up, self.stem(x), use_reentrant=use_reentrant))

    def slopes(model, dtype):
        model.zero_grad()
        run(model, dtype=dtype).float().square().mean().backward()
        return torch.cat([weight.grad.flatten() for weight in model.ups.parameters()])

    model = Thrifty()
    expected = slopes(model, torch.float32)
    amp.optimize(model, functional=Thrifty, recompute=True)
    assert distance(slopes(model, torch.float16), expected) < 5e-3


def test_compile_with_a_full_graph():
    model = amp.optimize(Decoder(), functional=Up, recompute=True)
    expected = run(model, dtype=torch.float16)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    output = run(compiled, dtype=torch.float16)
    assert model.ups[0].dtypes[1:3] == [torch.float16, torch.float32]
    assert distance(gradients(model, output), gradients(model, expected)) < 5e-3


def test_a_bad_request_changes_nothing():
    model = amp.optimize(Decoder(), functional="ups.1")
    with pytest.raises(ValueError, match=r"functional='upss' matches no .* Did you mean 'ups'"):
        amp.optimize(model, functional="upss")
    with pytest.raises(TypeError, match="functional"):
        amp.optimize(model, functional=True)
    model.stem = torch.jit.script(model.stem)
    with pytest.raises(ValueError, match="stem is scripted"):
        amp.optimize(model, functional=["stem", "ups"])
    model.stem = nn.Conv2d(2, 4, 1)
    assert in_half(model) == [False, True]
