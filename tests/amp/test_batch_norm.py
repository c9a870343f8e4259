"""BatchNorm and InstanceNorm compute what they did, and with recompute keep less."""

import copy

import pytest
import torch
from monai.networks.blocks import ADN
from torch import nn

import modelkit
from modelkit import amp
from tests.amp.models import gradients, kept, run
from tests.precision import wake

OPTIONS = {
    "default": {},
    "weights and statistics": {"affine": True, "track_running_stats": True},
    "neither": {"affine": False, "track_running_stats": False},
}


def network(norm, rank):
    conv = getattr(nn, f"Conv{rank}d")
    return wake(nn.Sequential(conv(2, 4, 1), norm, nn.PReLU(), conv(4, 2, 1)))


def volume(rank, batch=(4,)):
    return torch.randn(*batch, 2, *{1: [256], 2: [16, 16], 3: [8, 8, 4]}[rank]) * 2 + 1


def check(stock, x, dtype):
    """Return how many of the norm's outputs recompute drops, once all else is seen to be equal."""
    lean = amp.optimize(copy.deepcopy(stock), recompute=True)
    for _ in range(2):
        expected, output = (run(model, x, dtype=dtype) for model in (stock, lean))
        assert torch.equal(output, expected)
        assert torch.equal(gradients(lean, output), gradients(stock, expected))
        torch.testing.assert_close(lean.state_dict(), stock.state_dict(), rtol=0, atol=0)
    return round((kept(stock, x, dtype=dtype) - kept(lean, x, dtype=dtype)) / (4 * x.numel()))


@pytest.mark.parametrize("kind", ["BatchNorm", "InstanceNorm"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_results_and_running_statistics(kind, rank, options, training, half, where):
    stock = network(getattr(nn, f"{kind}{rank}d")(4, **OPTIONS[options]), rank)
    stock(volume(rank))
    assert check(stock.train(training).to(where), volume(rank).to(where), half) == 2


def test_other_shapes_and_layouts(half):
    assert check(network(nn.InstanceNorm2d(4, affine=True), 2), volume(2, batch=()), half) == 2
    for norm in nn.BatchNorm2d(4), nn.InstanceNorm2d(4):
        x = volume(2).contiguous(memory_format=torch.channels_last)
        assert check(network(norm, 2), x, half) == 2
    flat = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.PReLU(), nn.Linear(4, 2))
    assert check(wake(flat), torch.randn(512, 2), half) == 2


def test_half_weights_and_statistics(half):
    assert check(network(nn.BatchNorm2d(4), 2).to(half), volume(2), half) == 2


def test_statistics_that_move_before_backward_do_not_reach_a_frozen_norms_recipe():
    stock = network(nn.BatchNorm2d(4), 2).eval()
    lean, x = amp.optimize(copy.deepcopy(stock), recompute=True), volume(2)
    found = []
    for model in stock, lean:
        output = run(model, x)
        run(model.train(), x + 5)
        found += torch.autograd.grad(output.float().square().mean(), model[3].weight)
    assert torch.equal(*found)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_part_that_autocast_leaves_alone_keeps_its_exact_gradients(norm):
    class WithoutAutocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    for stock in network(norm(4), 2).double().eval(), WithoutAutocast(network(norm(4), 2)):
        lean = amp.optimize(copy.deepcopy(stock), recompute=True)
        x = volume(2).to(modelkit.module_dtype(stock))
        assert torch.equal(gradients(lean, run(lean, x)), gradients(stock, run(stock, x)))


@pytest.mark.parametrize("converted", ["before", "after"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_sync_batch_norm_runs_its_own_code(converted, training):
    convert = nn.SyncBatchNorm.convert_sync_batchnorm
    model = nn.Sequential(network(nn.BatchNorm2d(4), 2), nn.InstanceNorm2d(2)).train(training)
    stock, x = convert(copy.deepcopy(model)), volume(2)
    if converted == "before":
        lean = amp.optimize(convert(model), recompute=True)
    else:
        lean = convert(amp.optimize(model, recompute=True))
    assert type(lean[0][1]) is nn.SyncBatchNorm
    assert "forward" not in vars(lean[0][1])
    assert torch.equal(gradients(lean, run(lean, x)), gradients(stock, run(stock, x)))
    torch.testing.assert_close(lean.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("ordering", ["NDA", "NAD"])
@pytest.mark.parametrize("dropout_dim", [1, 3])
@pytest.mark.parametrize("rate", [0.0, 0.4])
def test_monais_dropout_draws_each_number_once(ordering, dropout_dim, rate, half):
    block = ADN(ordering, 4, "prelu", "instance", 3, dropout=rate, dropout_dim=dropout_dim)
    stock = wake(nn.Sequential(nn.Conv3d(2, 4, 1), block, nn.Conv3d(4, 2, 1)))
    lean, x = amp.optimize(copy.deepcopy(stock), recompute=True), volume(3)
    found = []
    for model in stock, lean:
        torch.manual_seed(1)
        found.append((gradients(model, run(model, x, dtype=half)), torch.get_rng_state()))
    assert torch.equal(found[1][0], found[0][0])
    assert torch.equal(found[1][1], found[0][1])
    assert round((kept(stock, x) - kept(lean, x)) / (4 * x.numel())) == 2


@pytest.mark.parametrize("rate", [0.1, 0.15, 0.4])
def test_a_gpus_dropout_keeps_a_mask(rate, half, device, monkeypatch):
    def fused_dropout(input, p, training):
        return torch.native_dropout(input, p, training)[0]

    monkeypatch.setattr(torch._VF, "dropout", fused_dropout, raising=False)
    stock = network(nn.Sequential(nn.InstanceNorm2d(4), nn.Dropout(rate)), 2).to(device)
    lean, x = amp.optimize(copy.deepcopy(stock), recompute=True), volume(2).to(device)
    found = []
    for model in stock, lean:
        torch.manual_seed(1)
        found.append(gradients(model, run(model, x, dtype=half)))
    assert torch.equal(*found)
    assert kept(lean, x, of=torch.bool) == 2 * x.numel()
    assert round((kept(stock, x) - kept(lean, x)) / (4 * x.numel())) == 2


def test_the_warning_names_the_call_that_helps():
    model, x = network(nn.InstanceNorm2d(4), 2), volume(2)
    size = kept(model, x)
    with pytest.warns(UserWarning, match="its InstanceNorm2d already runs in half") as caught:
        amp.optimize(model)
    assert kept(model, x) == size
    call = str(caught[0].message).partition("Call ")[2].removesuffix(" to keep less.")
    eval(call, {"modelkit": modelkit, "model": model})
    assert kept(model, x) < 0.6 * size
