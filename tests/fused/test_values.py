"""The kernels' values and gradients, against float64."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from modelkit import amp
from modelkit.amp._fused import plan
from modelkit.amp._fused.kernels import _row, _tile
from tests.fused.models import (
    Written,
    batch,
    channels_last,
    check_against_float64,
    gradients,
    loss_of,
    run,
)
from tests.precision import distance, wake

LAYOUTS = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}
ACTIVATIONS = {
    "none": lambda channels: nn.Identity(),
    "silu": lambda channels: nn.SiLU(),
    "silu_": lambda channels: nn.SiLU(inplace=True),
    "relu": lambda channels: nn.ReLU(),
    "relu_": lambda channels: nn.ReLU(inplace=True),
    "leaky": lambda channels: nn.LeakyReLU(-2),
    "leaky_": lambda channels: nn.LeakyReLU(0.1, inplace=True),
    "prelu": lambda channels: nn.PReLU(),
    "prelu by channel": lambda channels: wake(nn.PReLU(channels)),
}


def pair(norm, name, channels):
    return nn.Sequential(wake(norm), ACTIVATIONS[name](channels))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_one_pass_with_its_norm(name, half, kernels, device, launches):
    x = torch.randn(2, 6, 9, 7).to(device, half)
    check_against_float64(pair(nn.GroupNorm(2, 6), name, 6), x)
    stages = ["whole"] if kernels == "one kernel" else ["sums", "finish", "apply"]
    assert launches == {f"{way}_{stage}": 1 for way in ("forward", "backward") for stage in stages}


@LAYOUTS
@pytest.mark.parametrize("shape", [(2, 2, 33), (1, 3, 5, 7), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("affine", [False, True])
def test_instance_norm_in_each_rank_keeps_the_layout(
    shape, layout, affine, kernels, device, launches
):
    x = layout(torch.randn(shape).to(device, torch.float16))
    norm = INSTANCE_NORMS[len(shape)](shape[1], affine=affine)
    y, dx, *_ = check_against_float64(pair(norm, "leaky_", shape[1]), x)
    assert launches
    assert y.stride() == dx.stride() == x.stride()


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 2, 5, 16, 24])),
    st.lists(st.integers(3, 9), min_size=1, max_size=3),
    st.lists(st.sampled_from([torch.Tensor.contiguous, channels_last]), min_size=2, max_size=2),
    st.sampled_from(sorted(ACTIVATIONS)),
    st.sampled_from([torch.float16, torch.bfloat16]),
)
@pytest.mark.slow
def test_any_shape_and_layout_of_input_and_gradient(
    kernels, device, sizes, space, layouts, name, dtype
):
    torch.manual_seed(0)
    samples, groups, width = sizes
    channels = groups * width
    x, dy = (layout(torch.randn(samples, channels, *space).to(device, dtype)) for layout in layouts)
    check_against_float64(pair(nn.GroupNorm(groups, channels), name, channels), x, dy)


@LAYOUTS
@pytest.mark.parametrize("programs", [5, plan.PROGRAMS])
def test_a_large_tensor_is_split_among_programs(layout, programs, device, launches, monkeypatch):
    monkeypatch.setattr(plan, "PROGRAMS", programs)
    monkeypatch.setattr("modelkit.amp._fused.launch.plan_for", plan.plan_for.__wrapped__)
    x = layout(torch.randn(1, 2, 131, 130).to(device, torch.float16))
    chosen = plan.plan_for.__wrapped__(x.shape, 1, not x.is_contiguous())
    assert chosen.splits > 1
    check_against_float64(pair(nn.GroupNorm(1, 2), "prelu", 2), x)
    assert "backward_sums" in launches


def test_many_splits_are_added_in_several_rounds(device):
    x = channels_last(torch.randn(1, 64, 65 * 32).to(device, torch.float16))
    *_, splits, at_once, _ = plan.plan_for(x.shape, 1, True).finish.sizes
    assert splits > at_once
    check_against_float64(pair(nn.GroupNorm(1, 64), "none", 64), x)


@LAYOUTS
def test_a_mean_far_from_zero(layout, kernels, device):
    x = layout((torch.randn(1, 2, 50, 60) * 16 + 30000).to(device, torch.float16))
    assert (
        distance((x.float().square().mean() - x.float().mean().square()), x.double().var()) > 0.01
    )
    y = run(amp.optimize(nn.GroupNorm(1, 2, affine=False), fused=True), x)
    assert distance(y, F.group_norm(x.double(), 1)) < 5e-4
    check_against_float64(pair(nn.GroupNorm(1, 2), "silu", 2), layout(x / 100))


def test_a_first_value_far_from_all_others(device):
    x = torch.full((1, 1, 400, 400), 3.0, device=device, dtype=torch.float16)
    x[0, 0, 0, 0] = 1234
    y = run(amp.optimize(nn.InstanceNorm2d(1), fused=True), x)
    assert distance(y, F.instance_norm(x.double())) < 5e-4


def test_a_constant_channel_gives_the_bias(kernels, device):
    norm = amp.optimize(wake(nn.InstanceNorm1d(2, affine=True)).to(device), fused=True)
    y = run(norm, torch.full((1, 2, 64), 6e4, device=device, dtype=torch.float16))
    assert torch.equal(y[0, :, 0], norm.bias.half())


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_nonfinite_value_spoils_its_group_and_no_other(value, kernels, device):
    x = torch.randn(1, 4, 10).to(device, torch.float16)
    x[0, 1, 3] = value
    y = run(amp.optimize(pair(nn.GroupNorm(2, 4), "relu", 4).to(device), fused=True), x)
    assert y[:, :2].isnan().all()
    assert y[:, 2:].isfinite().all()


@LAYOUTS
def test_slices_and_a_broadcast_gradient(layout, device, launches):
    x = layout(torch.randn(2, 7, 6, 6).to(device, torch.float16))[:, 1:5, ::2]
    dy = torch.randn(6).to(x).expand(x.shape)
    y, *_ = check_against_float64(pair(nn.GroupNorm(2, 4), "silu", 4), x, dy)
    assert launches
    assert y.stride() == layout(x).stride()


def test_a_gradient_of_zeros_that_has_no_memory(device):
    x = torch.randn(1, 2, 8).to(device, torch.float16).requires_grad_()
    run(amp.optimize(nn.InstanceNorm1d(2), fused=True), x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_the_output_of_a_transposed_input_needs_reshape(device):
    x = torch.randn(2, 9, 4).to(device, torch.float16).transpose(1, 2)
    y = run(amp.optimize(nn.InstanceNorm1d(4), fused=True), x)
    with pytest.raises(RuntimeError, match="reshape"):
        y.view(2, -1)
    assert distance(y.reshape(2, -1), F.instance_norm(x.double()).view(2, -1)) < 5e-4


@pytest.mark.parametrize("missing", ["weight", "bias"])
def test_a_norm_with_one_of_its_two_parameters(missing, device, launches):
    model = pair(nn.GroupNorm(1, 2), "silu", 2)
    setattr(model[0], missing, None)
    x = torch.randn(2, 2, 9).to(device, torch.float16)
    y = run(amp.optimize(model.to(device), fused=True), x)
    (found,) = torch.autograd.grad(y.float().sum(), list(model.parameters()))
    (held,) = model.parameters()
    z = F.group_norm(x.double(), 1)
    expected = F.silu(z + held[:, None] if missing == "weight" else z * held[:, None])
    assert launches
    assert distance(y, expected) < 5e-4
    assert distance(found, torch.autograd.grad(expected.sum(), held)[0]) < 1e-4


def test_half_weights(half, device, launches):
    x = torch.randn(2, 4, 9).to(device, half)
    check_against_float64(pair(nn.GroupNorm(2, 4), "prelu by channel", 4).to(half), x)
    assert launches


FUNCTIONS = {
    "F.silu": F.silu,
    "F.relu": F.relu,
    "torch.relu": torch.relu,
    "relu_": lambda y: y.relu_(),
    "F.leaky_relu": lambda y: F.leaky_relu(y, 0.25, True),
    "after an idle dropout": lambda y: F.silu(F.dropout(y, 0.0)),
}


@pytest.mark.parametrize("name", [*list(ACTIVATIONS)[1:], *FUNCTIONS])
def test_an_activation_in_any_code_shares_the_norms_backward(name, device, launches):
    after = FUNCTIONS[name] if name in FUNCTIONS else ACTIVATIONS[name](4)
    model = Written(wake(nn.GroupNorm(2, 4)), after).to(device)
    x = torch.randn(1, 4, 40).to(device, torch.float16).requires_grad_()
    y, dy = run(amp.optimize(model, fused=True), x), torch.randn_like(x)
    found = y, *torch.autograd.grad(y, [x, *model.parameters()], dy)
    assert y.grad_fn.name() == "FusedNormBackward"
    assert launches == {"forward_whole": 1, "backward_whole": 1}
    y = model.double()(x.double())
    expected = y, *torch.autograd.grad(y, [x, *model.parameters()], dy.double())
    assert max(map(distance, found, expected)) < 1e-3


def test_results_are_the_same_every_time(kernels, device):
    x = channels_last(torch.randn(2, 16, 20, 20).to(device, torch.bfloat16))
    model, dy = pair(nn.GroupNorm(2, 16), "prelu", 16), torch.randn_like(x)
    first, second = (check_against_float64(model, x, dy) for _ in range(2))
    assert all(map(torch.equal, first, second))


@triton.jit
def store_far_offsets(OUT, n, s, c, S, C, LAST: tl.constexpr):
    one = tl.arange(0, 1)
    at, _ = _tile(n, s + one, c + one, one == 0, S, C, LAST)
    tl.store(OUT + one[:, None], at)
    tl.store(OUT + 1, _row(0, n, 4, c, C, 5))


@pytest.mark.parametrize("is_last", [False, True])
def test_offsets_beyond_32_bits(is_last, device):
    n, s, c, positions, channels = 60000, 2**30 - 3, 65000, 2**30, 65535
    found = torch.zeros(2, dtype=torch.int64, device=device)
    store_far_offsets[(1,)](found, n, s, c, positions, channels, is_last)
    within = s * channels + c if is_last else c * positions + s
    assert found.tolist() == [n * positions * channels + within, (n * 5 + 4) * channels + c]


@pytest.mark.cuda
@LAYOUTS
def test_more_than_2_to_the_31_elements(layout):
    """It needs 20 GiB. Repeating a tensor changes neither its statistics nor its gradients."""
    model = amp.optimize(pair(nn.GroupNorm(2, 16), "silu", 16).cuda(), fused=True)
    x, dy = torch.randn(2, 1, 16, 1, 4096, device="cuda", dtype=torch.float16)
    expected = check_against_float64(amp.restore(model), x, dy)
    x, dy = (layout(part.expand(-1, -1, 2**15 + 64, -1)) for part in (x, dy))
    y = run(model, x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, dy)
    assert x.numel() > 2**31
    assert distance(y[:, :, -1:], expected[0]) < 1e-3
    assert distance(dx[:, :, -1:], expected[1]) < 1e-3


@pytest.mark.parametrize(
    "after", [nn.SiLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.3), nn.PReLU()], ids=str
)
@pytest.mark.parametrize("block", [nn.Sequential, Written])
def test_recompute_changes_no_bit(block, after, half, device):
    middle = block(nn.GroupNorm(2, 4), after)
    model = wake(nn.Sequential(nn.Conv2d(2, 4, 1), middle, nn.Conv2d(4, 2, 1))).to(device)
    found = []
    for recompute in False, True:
        amp.optimize(model, fused=True, recompute=recompute)
        found.append(gradients(model, loss_of(run(model, batch(device, 1), half))))
    assert torch.equal(*found)
