"""Upsampling returns half only for a known reader, and then float32's values, rounded once."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from modelkit import amp
from modelkit.amp._layers._upsample import half_upsample
from modelkit.amp._steps.forward import attach
from tests.amp.models import kept, run
from tests.precision import distance

SUMMING = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
SUMMING += [("area", rank) for rank in (1, 2, 3)]
COPYING = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]


def in_half(layer):
    """`layer` with the step that it gets in a block whose code is known."""
    attach(layer, (half_upsample,))
    return layer


def positive(*shape, dtype, device="cpu"):
    """Terms of one sign, whose sum in half precision soon stops growing."""
    return ((torch.rand(shape, device=device) + 1) / 16).to(dtype)


@pytest.mark.parametrize(("mode", "rank"), SUMMING + COPYING)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_values_and_gradients_at_every_scale(mode, rank, half, where):
    for scale in 1 / 32, 1 / 8, 0.3, 1, 1.5, 2, 4, 8, 16, 32:
        stock = nn.Upsample(scale_factor=scale, mode=mode)
        layer = in_half(nn.Upsample(scale_factor=scale, mode=mode))
        x = positive(1, 2, *[64 if scale < 1 else 2] * rank, dtype=half, device=where)
        wide = x.float().requires_grad_()
        output, expected = run(layer, x.requires_grad_(), dtype=half), stock(wide)
        # Large enough that a share of 1 in 32,768 is still a normal float16 number.
        grad = positive(*output.shape, dtype=half, device=where) * (1024 if scale < 1 else 1)
        output.backward(grad)
        expected.backward(grad.float())
        assert output.dtype == half
        assert distance(output, expected) < torch.finfo(half).eps / 2, scale
        assert distance(x.grad, wide.grad) < torch.finfo(half).eps / 2, scale


class Backward(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "backward" in func.__name__:
            self.dtypes.append(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("mode", "rank"), SUMMING)
def test_the_backward_op_gets_float32_and_nothing_is_kept(mode, rank, half):
    """The CPU's half kernels for the linear modes are exact, so values cannot show CUDA's fault."""
    layer = in_half(nn.Upsample(scale_factor=4, mode=mode))
    x = positive(1, 2, *[4] * rank, dtype=half).requires_grad_()
    output = run(layer, x, dtype=half)
    with Backward() as seen:
        output.backward(torch.ones_like(output))
    assert seen.dtypes == [torch.float32]
    assert kept(layer, x, dtype=half) == output.nbytes


@pytest.mark.parametrize("rank", [2, 3])
def test_the_average_of_ones_is_one(rank):
    layer = amp.optimize(nn.Upsample(scale_factor=1 / 32, mode="area"))
    assert run(layer, torch.ones(1, 1, *[64] * rank).bfloat16()).eq(1).all()


@pytest.mark.parametrize(("mode", "rank"), SUMMING)
def test_second_derivatives(mode, rank):
    def curvature(layer, dtype):
        leaf = x.clone().requires_grad_()
        output = run(layer, leaf.to(dtype), dtype=dtype).float()
        (slope,) = torch.autograd.grad(output.square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaf)[0]

    x, layer = torch.randn(1, 2, *[4] * rank), nn.Upsample(scale_factor=1.5, mode=mode)
    expected = curvature(layer, torch.float32)
    assert distance(curvature(in_half(layer), torch.float16), expected) < 2e-3


@pytest.mark.parametrize(("mode", "rank"), SUMMING + COPYING)
def test_by_itself_it_returns_what_stock_autocast_returns(mode, rank, half):
    layer, x = nn.Upsample(scale_factor=2, mode=mode), positive(1, 2, *[4] * rank, dtype=half)
    expected = run(layer, x, dtype=half)
    torch.testing.assert_close(run(amp.optimize(layer), x, dtype=half), expected)


class Sampler(nn.Conv2d):
    def forward(self, x):
        return x


def conv():
    return nn.Conv2d(2, 2, 1)


TAILS = {
    "convolution": (True, lambda: [conv()]),
    "transposed": (True, lambda: [nn.ConvTranspose2d(2, 2, 1)]),
    "linear": (True, lambda: [nn.Linear(8, 2)]),
    "GroupNorm": (True, lambda: [nn.GroupNorm(1, 2)]),
    "LayerNorm": (True, lambda: [nn.LayerNorm(8)]),
    "nested": (True, lambda: [nn.Sequential(nn.Sequential(conv()))]),
    "BatchNorm, on to a convolution": (True, lambda: [nn.BatchNorm2d(2), nn.ReLU(), conv()]),
    "InstanceNorm, on to a convolution": (True, lambda: [nn.InstanceNorm2d(2), conv()]),
    "RMSNorm, on to a convolution": (True, lambda: [nn.RMSNorm(8), conv()]),
    "nothing": (False, list),
    "a last BatchNorm": (False, lambda: [nn.BatchNorm2d(2), nn.ReLU()]),
    "another layer first": (False, lambda: [nn.Softmax(1), conv()]),
    "a subclass": (False, lambda: [Sampler(2, 2, 1)]),
}


def upsampled_dtype(model, call):
    seen = []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.float16):
        call(torch.randn(2, 2, 4, 4).half())
    return seen[0]


@pytest.mark.parametrize("name", TAILS)
def test_in_a_sequential_the_next_layers_decide(name):
    is_half, tail = TAILS[name]
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), *tail())
    x = torch.randn(2, 2, 4, 4).half()
    expected = run(model, x, dtype=torch.float16)
    assert upsampled_dtype(amp.optimize(model), model) == (x.dtype if is_half else torch.float32)
    output = run(model, x, dtype=torch.float16)
    assert output.dtype == (x.dtype if name == "GroupNorm" else expected.dtype)
    assert distance(output, expected) < 2e-3


def test_only_a_sequential_that_runs_as_it_is_knows_the_reader():
    model = amp.optimize(nn.Sequential(nn.Upsample(scale_factor=2), conv()))
    assert upsampled_dtype(model, model) == torch.float16
    assert upsampled_dtype(model, model[:1]) == upsampled_dtype(model, model[0]) == torch.float32
    assert upsampled_dtype(amp.optimize(model, float32="1"), model) == torch.float32
    amp.optimize(model)[1] = nn.Identity()
    assert upsampled_dtype(model, model) == torch.float32
