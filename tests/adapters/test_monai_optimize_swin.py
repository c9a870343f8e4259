"""Swin's window attention, fused, with its position bias and shift mask, and its stages' norms."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets.swin_unetr import SwinTransformer, WindowAttention, compute_mask

from modelkit import amp
from modelkit.adapters.monai import _swin, optimize
from tests import workloads
from tests.amp.models import gradients, kept, run
from tests.marks import needs_simulation
from tests.precision import distance, errors, wake

pytestmark = pytest.mark.usefixtures("as_on_cuda")


@pytest.fixture
def fused_calls(monkeypatch):
    """Take a GPU's path, on which torch's CPU substitute for the kernel computes the same."""
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(_swin, "has_fused_kernel", lambda x, bias_table: True)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    return calls


def windows(rank, shifted, side=4, **options):
    """A block for windows of side 4, and its arguments for 3 images of 2 windows a side."""
    block = wake(WindowAttention(16, 2, [4] * rank, qkv_bias=True, **options))
    torch.nn.init.normal_(block.relative_position_bias_table)
    mask = compute_mask([2 * side] * rank, [side] * rank, [1] * rank, "cpu") if shifted else None
    return block, (torch.randn(3 * 2**rank, side**rank, 16), mask)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("side", [4, 3], ids=["whole windows", "a small image"])
def test_values_and_gradients(rank, shifted, side, fused_calls):
    stock, args = windows(rank, shifted, side)
    block = optimize(copy.deepcopy(stock))
    output, expected = run(block, *args, dtype=torch.float16), stock(*args)
    assert distance(output, expected) < 2e-3
    direction = torch.randn_like(expected)
    output.float().backward(direction), expected.backward(direction)
    for ours, theirs in zip(block.parameters(), stock.parameters(), strict=True):
        assert distance(ours.grad, theirs.grad) < 5e-3
    assert torch.equal(block(*args), expected)
    assert len(fused_calls) == 1


def test_dropout_acts_only_in_training(fused_calls):
    block, (x, mask) = windows(2, True, attn_drop=0.5)
    x = x[:4].repeat(200, 1, 1)
    stock, ours = (run(prepare(block), x, mask).float() for prepare in (amp.restore, optimize))
    spreads = [output.view(200, -1).std(0).mean().item() for output in (ours, stock)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.05)
    assert distance(run(block.eval(), x, mask), block(x, mask)) < 0.02
    assert len(fused_calls) == 2


@pytest.mark.parametrize("part", ["softmax", "attn_drop"])
def test_a_hook_still_sees_the_attention_weights(part, fused_calls):
    (block, args), shapes = windows(2, True), []
    getattr(optimize(block), part).register_forward_hook(lambda *seen: shapes.append(seen[2].shape))
    run(block, *args)
    assert (shapes, fused_calls) == ([(12, 2, 16, 16)], [])


def test_a_cpu_fuses_only_when_the_bias_is_not_trained():
    stock, args = windows(3, True)
    block = optimize(copy.deepcopy(stock))
    assert kept(block, *args) == kept(stock, *args)
    for model in stock, block:
        model.relative_position_bias_table.requires_grad_(False)
    assert kept(block, *args) < 0.5 * kept(stock, *args)
    assert distance(gradients(block, run(block, *args)), gradients(stock, stock(*args))) < 0.02


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("normalize", [True, False])
def test_the_stages_outputs(rank, normalize):
    stock = wake(SwinTransformer(1, 6, [2] * rank, [2] * rank, [1] * 4, [1] * 4, spatial_dims=rank))
    x = torch.randn(1, 1, *[32] * rank)
    outputs = run(optimize(copy.deepcopy(stock)), x, normalize, dtype=torch.float16)
    for output, expected in zip(outputs, stock(x, normalize), strict=True):
        assert output.dtype == (torch.float32 if normalize else torch.float16)
        assert distance(output, expected) < 0.01
    assert run(stock, x)[0].dtype == torch.float32


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.slow
def test_swin_unetrs_error_is_close_to_stock_autocasts(recompute, half, fused_calls):
    model, args = workloads.swin_unetr(small=True)
    stock = errors(wake(model), args, half)
    ours = errors(model, args, half, functools.partial(optimize, recompute=recompute))
    assert len(fused_calls) == 8
    assert ours[0] < 1.5 * stock[0]
    assert ours[1] < 1.5 * stock[1]


@needs_simulation
@pytest.mark.slow
def test_swin_unetr_meets_its_memory_targets():
    def size(model):
        return sum(amp.audit(model, args, simulate="cuda").saved_bytes.values())

    model, args = workloads.swin_unetr()
    stock = size(model)
    for recompute, target in enumerate(workloads.TARGETS[workloads.swin_unetr]):
        assert size(optimize(model, recompute=bool(recompute))) < target * stock
