"""What each optimised layer takes, keeps and returns."""

import copy

import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from torch import nn

from modelkit import amp
from tests.amp.models import kept, run
from tests.precision import distance, wake

NORMS = {
    "group": lambda **options: nn.GroupNorm(2, 8, **options),
    "group, no weights": lambda **options: nn.GroupNorm(2, 8, affine=False, **options),
    "layer": lambda **options: nn.LayerNorm(32, **options),
    "layer, two dimensions": lambda **options: nn.LayerNorm((32, 32), bias=False, **options),
    "layer, no weights": lambda **options: nn.LayerNorm(32, elementwise_affine=False, **options),
    "rms": lambda **options: nn.RMSNorm(32, **options),
    "rms, no weights": lambda **options: nn.RMSNorm(32, elementwise_affine=False, **options),
}
UPSAMPLING = {
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(size=(40, 48), mode="bilinear", align_corners=True),
    "recomputed": lambda: nn.Upsample(scale_factor=1.3, recompute_scale_factor=True),
    "subclass": lambda: nn.UpsamplingNearest2d(scale_factor=2),
}
LAYERS = {**NORMS, **UPSAMPLING}


def image(dtype, device="cpu", scale=1.0):
    return (torch.randn(4, 8, 32, 32, device=device) * scale).to(dtype).requires_grad_()


def pair(layer):
    """The layer, and a copy that was optimised in a pre-norm block's norm's place, to give half."""
    block = nn.TransformerEncoderLayer(2, 1, 2, norm_first=True)
    block.norm1 = copy.deepcopy(wake(layer))
    return layer, amp.optimize(block).norm1


TRAILING = [name for name in NORMS if "group" not in name]


@pytest.mark.parametrize("name", TRAILING)
def test_elsewhere_a_trailing_norm_keeps_only_its_half_input(name, half, device):
    stock = wake(NORMS[name]().to(device))
    optimised, x = amp.optimize(copy.deepcopy(stock)), image(half, device)
    expected, output = (run(layer, x, dtype=half) for layer in (stock, optimised))
    grad = torch.randn_like(output)
    assert output.dtype == expected.dtype
    assert kept(optimised, x, dtype=half, of=torch.float32) < output.nbytes + x.numel() / 2
    assert distance(output, expected) < torch.finfo(output.dtype).eps
    ours = torch.autograd.grad(output, [x, *optimised.parameters()], grad)
    theirs = torch.autograd.grad(expected, [x, *stock.parameters()], grad)
    for found, wanted in zip(ours, theirs, strict=True):
        assert distance(found, wanted) < 8 * torch.finfo(wanted.dtype).eps


@pytest.mark.parametrize("name", LAYERS)
def test_stays_in_half(name, half, device):
    stock, optimised = pair(LAYERS[name]().to(device))
    x = image(half, device)
    if device == "cpu" or "rms" not in name:
        assert run(stock, x, dtype=half).dtype == torch.float32
        assert kept(stock, x, dtype=half, of=torch.float32) >= 4 * x.numel()
    assert run(optimised, x, dtype=half).dtype == half
    assert kept(optimised, x, dtype=half, of=torch.float32) < x.numel() / 2


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_only_rounded(name, half, device, request):
    stock, optimised = pair(LAYERS[name]().to(device))
    x = (image(half, device) + 3).detach().requires_grad_()
    wide = x.detach().float().requires_grad_()
    expected, output = stock(wide), run(optimised, x, dtype=half)
    grad = torch.randn_like(output)
    expected.backward(grad.float())
    output.backward(grad)
    step = torch.finfo(half).eps
    assert distance(output, expected) < 2 * step
    assert distance(x.grad, wide.grad) < 2 * step
    # The CPU's half kernels, which only stand in for CUDA's, sum weight gradients in half.
    if request.node.callspec.params["device"] != "as on cuda":
        for ours, theirs in zip(optimised.parameters(), stock.parameters(), strict=True):
            assert ours.grad.dtype == torch.float32
            assert distance(ours.grad, theirs.grad) < 4 * step


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_nothing_changes_without_autocast(name, dtype):
    stock, optimised = pair(LAYERS[name]().to(dtype))
    x = image(dtype)
    assert torch.equal(optimised(x), stock(x))
    with torch.autocast("cpu", torch.float16), torch.autocast("cpu", enabled=False):
        assert torch.equal(optimised(x), stock(x))


def test_autocast_of_another_device_is_ignored():
    stock, optimised = pair(nn.LayerNorm(32))
    x = image(torch.float32)
    torch.set_autocast_enabled("cuda", True)
    try:
        assert torch.equal(optimised(x), stock(x))
    finally:
        torch.set_autocast_enabled("cuda", False)
    with torch.autocast("cpu"):
        assert optimised.to("meta")(x.to("meta")).dtype == torch.float32


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wider_input_is_normalised_before_it_is_narrowed(name, dtype, device):
    stock, optimised = pair(NORMS[name]().to(device))
    x = image(dtype, device, scale=1e6)
    assert not x.half().isfinite().all()
    output = run(optimised, x, dtype=torch.float16)
    assert output.dtype == torch.float16
    assert distance(output, stock(x.float())) < 1e-3


@pytest.mark.parametrize("name", NORMS)
def test_statistics_do_not_overflow(name, device):
    stock, optimised = pair(NORMS[name]().to(device))
    x = image(torch.float16, device, scale=5000)
    assert distance(run(optimised, x, dtype=torch.float16), stock(x.float())) < 5e-3


def test_upsampling_does_not_narrow_float32():
    x = image(torch.float32, scale=1e6)
    output = run(amp.optimize(nn.Upsample(scale_factor=2)), x, dtype=torch.float16)
    assert torch.equal(output, F.interpolate(x, scale_factor=2))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("eps", ["default", 1e-6, 1e-8, 1e-2])
def test_epsilon_is_unchanged(name, eps, half, device):
    options = {} if eps == "default" else {"eps": eps}
    stock, optimised = pair(NORMS[name](**options).to(device))
    x = image(half, device, scale=3e-4)
    assert distance(run(optimised, x, dtype=half), stock(x.float())) < 0.01
    assert optimised.eps == stock.eps


def test_an_epsilon_that_float16_cannot_hold_goes_to_the_float32_kernel(device, request):
    layer, x = amp.optimize(nn.GroupNorm(2, 8, eps=1e-8).to(device)), image(torch.float16, device)
    is_wide = kept(layer, x, dtype=torch.float16, of=torch.float32) >= 4 * x.numel()
    assert is_wide == (request.node.callspec.params["device"] != "cpu")


@pytest.mark.parametrize("name", LAYERS)
def test_float64_is_left_alone(name):
    stock, optimised = pair(LAYERS[name]().double())
    x = image(torch.float64)
    assert torch.equal(run(optimised, x), stock(x))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
def test_half_weights(name, weights, half, device):
    stock, optimised = pair(NORMS[name]().to(device, weights))
    x = image(half, device)
    output = run(optimised, x, dtype=half)
    output.float().square().sum().backward()
    assert output.dtype == half
    assert distance(output, stock.float()(x.float())) < 0.01


@pytest.mark.parametrize("name", NORMS)
def test_second_derivatives(name):
    def curvature(layer, dtype):
        leaf = x.detach().clone().requires_grad_()
        output = run(layer, leaf.to(dtype), dtype=dtype).float()
        (slope,) = torch.autograd.grad((output * direction).sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaf)[0]

    stock, optimised = pair(NORMS[name]())
    x, direction = image(torch.float16).float(), image(torch.float32).detach()
    assert distance(curvature(optimised, torch.float16), curvature(stock, torch.float32)) < 0.02


@pytest.mark.parametrize("name", NORMS)
def test_per_sample_gradients(name):
    def per_sample(layer, dtype):
        def loss(sample):
            return run(layer, sample[None].to(dtype), dtype=dtype).float().sin().sum()

        return torch.vmap(torch.func.grad(loss))(x)

    stock, optimised = pair(NORMS[name]())
    x = image(torch.float16).float()
    assert distance(per_sample(optimised, torch.float16), per_sample(stock, torch.float32)) < 0.01


@pytest.mark.parametrize("name", LAYERS)
def test_layouts(name, device):
    stock, optimised = pair(LAYERS[name]().to(device))
    x = image(torch.bfloat16, device)
    for view in x.contiguous(memory_format=torch.channels_last), x.transpose(2, 3), x[:0]:
        output, expected = run(optimised, view), run(stock, view)
        assert output.stride() == expected.stride() or not view.numel()
        torch.testing.assert_close(output.float(), expected.float(), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("name", [*LAYERS, "area"])
def test_a_meta_tensors_result_can_be_changed_in_place(name):
    layer = LAYERS.get(name, lambda: nn.Upsample(scale_factor=0.5, mode="area"))()
    model, x = amp.optimize(nn.Sequential(layer, nn.ReLU(inplace=True))), image(torch.bfloat16)
    output, expected = run(model, x + MetaTensor(torch.zeros_like(x))), run(model, x)
    assert type(output) is MetaTensor
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (output, expected)))


def test_arguments_keep_their_names():
    x = image(torch.bfloat16)
    with torch.autocast("cpu"):
        assert amp.optimize(nn.GroupNorm(2, 8))(input=x).dtype == torch.bfloat16
        assert pair(nn.RMSNorm(32))[1](x=x).dtype == torch.bfloat16
        assert amp.optimize(nn.RMSNorm(32))(x=x).dtype == torch.float32


def test_a_forward_of_its_own_is_kept():
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x.float())

    patched = nn.LayerNorm(32)
    patched.forward = lambda x: x.float() + 1
    layers = nn.ModuleList([Doubled(32), patched, nn.GroupNorm(2, 8)])
    x = image(torch.bfloat16)
    before = [run(layer, x) for layer in layers]
    amp.optimize(layers)
    assert torch.equal(run(layers[0], x), before[0])
    assert torch.equal(run(layers[1], x), before[1])
    assert run(layers[2], x).dtype == torch.bfloat16


def test_the_transformer_fast_path_is_still_taken():
    stock = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    optimised = amp.optimize(copy.deepcopy(stock), recompute=True)
    calls = []
    x = torch.randn(2, 5, 16)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        expected, fused = stock(x), torch._transformer_encoder_layer_fwd
        patch.setattr(
            torch, "_transformer_encoder_layer_fwd", lambda *a: calls.append(1) or fused(*a)
        )
        assert torch.equal(optimised(x), expected)
    assert calls == [1]
