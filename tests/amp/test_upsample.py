"""Every mode, rank and scale gives float32's values and gradients, rounded once."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from modelkit import amp
from tests.amp.models import kept, run
from tests.precision import distance

SUMMING = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
SUMMING += [("area", rank) for rank in (1, 2, 3)]
COPYING = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]


def positive(*shape, dtype, device="cpu"):
    """Terms of one sign, whose sum in half precision soon stops growing."""
    return ((torch.rand(shape, device=device) + 1) / 16).to(dtype)


@pytest.mark.parametrize(("mode", "rank"), SUMMING + COPYING)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_values_and_gradients_at_every_scale(mode, rank, half, where):
    for scale in 1 / 32, 1 / 8, 0.3, 1, 1.5, 2, 4, 8, 16, 32:
        stock = nn.Upsample(scale_factor=scale, mode=mode)
        layer = amp.optimize(nn.Upsample(scale_factor=scale, mode=mode))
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
    layer = amp.optimize(nn.Upsample(scale_factor=4, mode=mode))
    x = positive(1, 2, *[4] * rank, dtype=half).requires_grad_()
    output = run(layer, x, dtype=half)
    with Backward() as seen:
        output.backward(torch.ones_like(output))
    assert seen.dtypes == [torch.float32]
    assert kept(layer, x, dtype=half) == output.nbytes


def test_the_average_of_ones_is_one():
    layer = amp.optimize(nn.Upsample(scale_factor=1 / 8, mode="area"))
    assert run(layer, torch.ones(1, 1, 64, 64, 64).bfloat16()).eq(1).all()


@pytest.mark.parametrize(("mode", "rank"), SUMMING)
def test_second_derivatives(mode, rank):
    def curvature(layer, dtype):
        leaf = x.clone().requires_grad_()
        output = run(layer, leaf.to(dtype), dtype=dtype).float()
        (slope,) = torch.autograd.grad(output.square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaf)[0]

    x, layer = torch.randn(1, 2, *[4] * rank), nn.Upsample(scale_factor=1.5, mode=mode)
    expected = curvature(layer, torch.float32)
    assert distance(curvature(amp.optimize(layer), torch.float16), expected) < 2e-3
