"""A row applies only to the library's own `forward`, whenever the class is patched."""

import copy
import functools

import pytest
import torch
from diffusers.models import normalization
from monai.networks.blocks import SABlock
from torch import nn

from modelkit import amp
from modelkit.adapters import diffusers, monai
from modelkit.amp._rules import TABLE
from modelkit.amp._steps.patches import is_unpatched
from tests.amp.models import run

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to optimise")
LAYERS = {
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), amp),
    "LayerNorm": (lambda: nn.LayerNorm(4), amp),
    "RMSNorm": (lambda: nn.RMSNorm(4), amp),
    "BatchNorm": (lambda: nn.BatchNorm1d(4), amp),
    "Upsample": (lambda: nn.Upsample(scale_factor=2), amp),
    "Sequential": (lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Linear(8, 8)), amp),
    "diffusers' RMSNorm": (lambda: normalization.RMSNorm(4, 1e-6), diffusers),
    "SABlock": (lambda: SABlock(4, 1), monai),
}


def add_one(monkeypatch, cls):
    @functools.wraps(cls.forward)
    def forward(self, x):
        return x + 1

    monkeypatch.setattr(cls, "forward", forward)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("when", ["before", "after", "before a copy is made"])
def test_a_patch_runs(name, when, monkeypatch):
    build, supplier = LAYERS[name]
    layer, x = build(), torch.randn(2, 4, 4).bfloat16().requires_grad_()
    if when == "before":
        add_one(monkeypatch, type(layer))
    supplier.optimize(layer, recompute=True, fused=True)
    if when != "before":
        add_one(monkeypatch, type(layer))
    layer = copy.deepcopy(layer) if "copy" in when else layer
    assert torch.equal(layer(x), x + 1)
    assert torch.equal(run(layer, x), x + 1)


def test_a_patched_norm_is_treated_as_a_subclass_is(monkeypatch):
    original = nn.GroupNorm.forward
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, x: -original(self, x))
    x = torch.randn(2, 4, 4).bfloat16()
    expected = run(nn.GroupNorm(2, 4), x).bfloat16()
    torch.testing.assert_close(run(amp.optimize(nn.GroupNorm(2, 4)), x), expected)


@pytest.mark.slow
def test_the_compiler_sees_a_later_patch(monkeypatch):
    layer, x = amp.optimize(nn.GroupNorm(2, 4)), torch.randn(2, 4, 4)
    add_one(monkeypatch, nn.GroupNorm)
    assert torch.equal(run(torch.compile(layer, fullgraph=True, backend="eager"), x), x + 1)


def test_no_library_ships_a_row_that_looks_patched():
    assert all(map(callable, (diffusers.optimize, monai.optimize))), "this enters their rows"
    rows = [rule for rules in TABLE.values() for rule in rules if not rule.any_forward]
    assert [cls for rule in rows for cls in rule.classes if not is_unpatched(cls)] == []
