"""Error and memory on real networks."""

import copy
import functools

import pytest
import torch

from modelkit import amp
from modelkit.adapters import monai
from modelkit.amp._layers import _kernels
from tests import workloads
from tests.amp.architectures import ARCHITECTURES
from tests.amp.models import assert_recompute_changes_no_bit, kept
from tests.marks import mostly_slow
from tests.precision import autocast, errors, simulated_peak, wake

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to optimise without recompute")
lean = functools.partial(amp.optimize, recompute=True)
NAMES = mostly_slow(
    ARCHITECTURES, "MONAI UNet, with dropout", "diffusers AutoencoderKL", "other GPT-2"
)


@pytest.mark.parametrize("name", NAMES)
def test_error_is_close_to_stock_autocasts(name, half):
    model, args = ARCHITECTURES[name]()
    stock = errors(wake(model), args, half)
    ours = errors(model, args, half, amp.optimize)
    assert ours[0] < 1.5 * stock[0]
    assert ours[1] < 1.5 * stock[1]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "as on cuda"])
def test_recompute_changes_no_bit(name, is_cpu, monkeypatch):
    monkeypatch.setattr(_kernels, "is_cpu", lambda tensor: is_cpu)
    model, args = ARCHITECTURES[name]()
    assert_recompute_changes_no_bit(wake(model), args, torch.bfloat16)


@pytest.mark.parametrize("name", NAMES)
def test_less_is_kept_and_nothing_changes_without_autocast(name):
    model, args = ARCHITECTURES[name]()
    sizes = [kept(prepare(wake(model)), *args) for prepare in (amp.restore, amp.optimize, lean)]
    assert sizes[0] >= sizes[1] >= sizes[2] < sizes[0]
    assert errors(amp.restore(model), args, torch.float32, lean) == [0, 0]


def test_segresnet_meets_its_memory_targets():
    stock = simulated_peak(workloads.segresnet, amp.restore)
    targets = workloads.TARGETS[workloads.segresnet]
    for recompute, target in zip((False, True), targets, strict=True):
        prepare = functools.partial(monai.optimize, recompute=recompute)
        assert simulated_peak(workloads.segresnet, prepare) < target * stock


@pytest.mark.slow
def test_training_follows_stock_autocast(half):
    def losses(model):
        optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
        scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=half == torch.float16)
        torch.manual_seed(1)
        for _ in range(40):
            noise, steps = workloads.noised(4, 1, 16, 16)
            with autocast(half):
                loss = (model(clean + noise, steps) - noise).square().mean()
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            yield loss.detach()

    model = ARCHITECTURES["MONAI DiffusionModelUNet 2D"]()[0]
    clean = torch.linspace(-1, 1, 16).expand(16, 16)
    stock = torch.stack([*losses(copy.deepcopy(model))])
    assert stock[-1] < stock[0] / 2
    torch.testing.assert_close(torch.stack([*losses(lean(model))]), stock, rtol=0.03, atol=0)
