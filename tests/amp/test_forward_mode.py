"""Flow and consistency models train through a Jacobian-vector product."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from modelkit import amp
from modelkit.adapters import diffusers, monai
from tests.amp.architectures import DIFFUSERS, MONAI
from tests.amp.models import Net, batch, gradients
from tests.amp.test_functional import Decoder, Up
from tests.marks import fails_in_old_torch, mostly_slow
from tests.precision import autocast, distance, wake


def layers():
    resizing = [nn.Upsample(scale_factor=1.5, mode=mode) for mode in ("area", "bicubic")]
    # torch's own forward mode fails on a half input of a BatchNorm or InstanceNorm with weights.
    between = *resizing, nn.Sequential(nn.InstanceNorm2d(2), nn.PReLU())
    stages = (nn.Sequential(nn.Conv2d(2, 2, 3), layer) for layer in between)
    return nn.Sequential(*stages, nn.Conv2d(2, 2, 1)), (batch(),)


CASES = {
    "norms": (lambda: (Net(), (batch(),)), amp.optimize, {}),
    "float32": (lambda: (Net(), (batch(),)), amp.optimize, {"float32": "blocks.1"}),
    "other layers": (layers, amp.optimize, {}),
    "functional": (lambda: (Decoder(), (batch(),)), amp.optimize, {"functional": Up}),
    "MONAI": (MONAI["DiffusionModelUNet, conditioned"], monai.optimize, {}),
    "MONAI, upcast": (MONAI["ViT"], monai.optimize, {"upcast_attention": True}),
    "Swin": (MONAI["SwinUNETR"], monai.optimize, {}),
}


def by_jvp(function, x, direction):
    return torch.func.jvp(function, (x,), (direction,))


def by_dual_numbers(function, x, direction):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))))


def results(model, args, dtype, differentiate):
    """The tangent, and the gradients of a loss that holds it constant."""

    def function(x):
        output = model(x, *args[1:])
        return output if torch.is_tensor(output) else output[0]

    direction = torch.randn(args[0].shape, generator=torch.Generator().manual_seed(1))
    with autocast(dtype):
        output, tangent = differentiate(function, args[0], direction)
    return tangent, gradients(model, output - tangent.detach())


def check(model, args, optimised, differentiate):
    exact = results(model, args, torch.float32, differentiate)
    stock = results(model, args, torch.bfloat16, differentiate)
    ours = results(optimised, args, torch.bfloat16, differentiate)
    for found, theirs, expected in zip(ours, stock, exact, strict=True):
        assert distance(found, expected) < 1.5 * distance(theirs, expected)


@pytest.mark.parametrize("name", mostly_slow(CASES, *list(CASES)[:3]))
@pytest.mark.parametrize("differentiate", mostly_slow([by_jvp, by_dual_numbers], by_jvp))
def test_error_is_close_to_stock_autocasts(name, differentiate):
    build, optimize, options = CASES[name]
    model, args = build()
    optimised = optimize(copy.deepcopy(wake(model)), recompute=True, **options)
    check(model, args, optimised, differentiate)


@fails_in_old_torch
def test_diffusers_with_the_attention_that_it_needs_anyway():
    model, args = DIFFUSERS["UNet2DModel"]()
    optimised = diffusers.optimize(copy.deepcopy(wake(model)), recompute=True)
    with sdpa_kernel(SDPBackend.MATH):
        check(model, args, optimised, by_jvp)
