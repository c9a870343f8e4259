"""Both diagnostics with torch alone. `make test-oldest` also runs this on a build without CUDA."""

import pytest
import torch
from torch import nn

import modelkit
from modelkit import amp


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GroupNorm(1, 16), nn.SiLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("can_count_users", [True, False])
def test_an_audit_and_its_advice(can_count_users, monkeypatch):
    if not can_count_users:
        monkeypatch.delattr(torch._C, "_storage_Use_Count", raising=False)
    model, x = network(), torch.randn(10, 8)
    report = amp.audit(model, x, dtype=torch.bfloat16)
    # The norm's input, output and statistics, and the input of each linear layer.
    assert report.saved_bytes == {
        torch.float32: 4 * 10 * (16 + 16 + 2),
        torch.bfloat16: 2 * 10 * 24,
    }
    exec(report.advice, {"modelkit": modelkit, "model": model})
    kept = sum(amp.audit(model, x, dtype=torch.bfloat16).saved_bytes.values())
    assert kept == report.advised_bytes < 0.4 * sum(report.saved_bytes.values())


def test_frozen_weights():
    model = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid()).requires_grad_(False)
    report = amp.audit(model, torch.randn(8, 64, requires_grad=True), dtype=torch.bfloat16)
    assert report.advice == "modelkit.amp.cast(model, torch.bfloat16)"


def test_a_nan_in_a_keyword_argument():
    model = network()
    with (
        pytest.raises(FloatingPointError, match="the input input already held NaN"),
        amp.find_nonfinite(model),
    ):
        model(input=torch.full((2, 8), torch.nan))


def test_an_infinite_loss_stops_before_backward():
    model = network()
    with pytest.raises(FloatingPointError, match="It reached the loss"), amp.find_nonfinite(model):
        (model(torch.ones(2, 8)).abs() / 0).sum().backward()
    assert model[0].weight.grad is None
