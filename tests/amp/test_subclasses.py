"""A norm with a `forward` of its own, as timm's have, gains what torch's layer gains."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from timm import layers
from torch import nn

from modelkit import amp
from tests import workloads
from tests.amp.families import VISION_FAMILIES
from tests.amp.models import gradients, kept, run
from tests.marks import needs_simulation
from tests.precision import distance, wake


class OwnInstanceNorm(nn.InstanceNorm2d):
    def forward(self, x):
        return F.leaky_relu(super().forward(x))


class OwnRMSNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


# Each subclass, and the same thing made of torch's layers.
SPELLINGS = {
    "batch": lambda: (
        layers.BatchNormAct2d(8, act_layer=nn.SiLU),
        nn.BatchNorm2d(8),
        nn.SiLU(True),
    ),
    "group": lambda: (layers.GroupNormAct(8, 2), nn.GroupNorm(2, 8), nn.ReLU(True)),
    "layer": lambda: (layers.LayerNorm2d(8), ChannelsLast(nn.LayerNorm(8, 1e-6))),
    "instance": lambda: (OwnInstanceNorm(8), nn.InstanceNorm2d(8), nn.LeakyReLU()),
    "rms": lambda: (OwnRMSNorm(8), ChannelsLast(nn.RMSNorm(8))),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_either_spelling_gives_and_keeps_the_same(name, training, half, device):
    own, *plain = SPELLINGS[name]()
    first, last = nn.Conv2d(2, 8, 1), nn.Conv2d(8, 2, 1)
    models = [
        nn.Sequential(first, *norm, last).to(device).train(training) for norm in ([own], plain)
    ]
    x = torch.randn(4, 2, 16, 16, device=device)
    stock = kept(models[0], x, dtype=half)
    models = [pickle.loads(pickle.dumps(amp.optimize(model, recompute=True))) for model in models]
    outputs = [run(model, x, dtype=half) for model in models]
    assert torch.equal(*outputs)
    assert torch.equal(*map(gradients, models, outputs))
    ours, theirs = (kept(model, x, dtype=half) for model in models)
    assert ours == theirs < 0.7 * stock


def test_running_statistics_move_once():
    stock = wake(nn.Sequential(nn.Conv2d(2, 8, 1), layers.BatchNormAct2d(8), nn.Conv2d(8, 2, 1)))
    lean, x = amp.optimize(copy.deepcopy(stock), recompute=True), torch.randn(4, 2, 8, 8)
    assert torch.equal(*(gradients(model, run(model, x)) for model in (stock, lean)))
    torch.testing.assert_close(lean.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_warning_asks_for_recompute():
    with pytest.warns(UserWarning, match="its BatchNormAct2d already runs in half"):
        amp.optimize(timm.create_model("test_efficientnet"))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext"])
def test_timms_checkpointing(name):
    model, (x,) = VISION_FAMILIES[name]()
    expected = gradients(amp.optimize(wake(model), recompute=True), run(model, x))
    model.set_grad_checkpointing()
    assert torch.equal(gradients(model, run(model, x)), expected)


@pytest.mark.parametrize("name", ["batch", "layer"])
def test_compile_with_a_full_graph(name):
    model = wake(nn.Sequential(nn.Conv2d(2, 8, 1), SPELLINGS[name]()[0], nn.Conv2d(8, 2, 1)))
    amp.optimize(model, recompute=True)
    x = torch.randn(4, 2, 8, 8)
    output, expected = run(torch.compile(model, fullgraph=True, backend="eager"), x), run(model, x)
    assert distance(gradients(model, output), gradients(model, expected)) < 0.01


@needs_simulation
@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.TIMM_TARGETS)
def test_memory_targets(name):
    model, images = timm.create_model(name), torch.empty(4, 3, 224, 224)

    def saved():
        return sum(amp.audit(model, (images,), simulate="cuda").saved_bytes.values())

    stock = saved()
    amp.optimize(model, recompute=True)
    assert saved() <= workloads.TIMM_TARGETS[name] * stock
