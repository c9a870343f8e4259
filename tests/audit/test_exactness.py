"""The law: whoever follows the printed advice has at most 1.5 times stock autocast's error."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modelkit
from modelkit import amp
from tests.amp.families import TRANSFORMERS, VISION_FAMILIES
from tests.amp.models import run
from tests.audit.models import Apply, activations, slow
from tests.marks import needs_simulation
from tests.precision import distance, wake

BF16 = torch.bfloat16
SIMULATED = pytest.param("cuda", marks=needs_simulation)
FAMILIES = VISION_FAMILIES | TRANSFORMERS
FAST = ("poolformer",)
OTHERS = (
    *("torchvision's ViT", "test_efficientnet_gn"),
    *("test_efficientnet", "test_efficientnet_ln", "test_convnext", "test_byobnet", "test_vit"),
    *("test_mambaout", "mobilenetv3_small_050", "regnetx_002", "convnextv2_atto", "poolformer_s12"),
    *("edgenext_xx_small", "mobilevitv2_050", "vit_base_patch32_clip_224", "gmlp_ti16_224"),
    *("torchvision's resnet18", "torchvision's mobilenet_v3_small"),
    *("bert", "albert", "vit", "clip_vision_model", "swin", "swinv2", "convnext", "phi"),
)


def printed_advice(report):
    return re.findall(r"^To keep less: (.*)", str(report), re.M)


def followed(code, model):
    exec(code, {"modelkit": modelkit, "torch": torch, "model": (model := copy.deepcopy(model))})
    return model


def error(model, args, original):
    def output(model, dtype):
        torch.manual_seed(0)
        return run(model, *args, dtype=dtype)

    return distance(output(model, BF16), output(original, torch.float32))


@pytest.mark.parametrize("simulate", [None, SIMULATED])
@pytest.mark.parametrize("name", [*FAST, *map(slow, OTHERS)])
def test_the_law(name, simulate):
    model, args = FAMILIES[name]()
    report = amp.audit(wake(model), args, dtype=BF16, simulate=simulate)
    assert report.advice
    stock = error(model, args, model)
    for code in printed_advice(report):
        assert error(followed(code, model), args, model) <= 1.5 * stock, code


class Residual(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layer, self.drop = nn.Linear(32, 32), nn.Dropout(dropout)

    def forward(self, x):
        return x + 0.05 * self.drop(self.layer(x).tanh())


def deep(norm, dropout=0.0):
    """Its residual path starts at a norm, so a half norm has it rounded in every block."""
    blocks = [Residual(dropout) for _ in range(20)]
    head = Apply(lambda self, x: x.sin().sin().sin().sin().sin().sin())
    return nn.Sequential(nn.Linear(32, 32), norm, *blocks, head), (torch.randn(16, 32),)


def functional_norm():
    return Apply(lambda self, x: F.group_norm(x, 1))


@pytest.mark.parametrize(
    ("build", "options", "simulate"),
    [
        (lambda: deep(nn.GroupNorm(1, 32)), {}, None),
        (lambda: deep(nn.GroupNorm(1, 32), 0.1), {}, None),
        pytest.param(lambda: deep(nn.GroupNorm(1, 32)), {}, "cuda", marks=needs_simulation),
        (lambda: deep(functional_norm()), {"functional": "1"}, None),
        pytest.param(
            lambda: deep(functional_norm()), {"functional": "1"}, "cuda", marks=needs_simulation
        ),
    ],
    ids=["a layer", "with dropout", "simulated", "a function", "a function, simulated"],
)
def test_a_call_that_saves_much_but_rounds_the_residual_path(build, options, simulate):
    model, args = build()
    report = amp.audit(model, args, dtype=BF16, simulate=simulate)
    assert report.advice is None
    assert "It is not advised, because it" in report.notes[0]
    harmed = amp.optimize(copy.deepcopy(model), **options)
    kept = activations(amp.audit(harmed, args, dtype=BF16, simulate=simulate))
    assert kept < 0.95 * activations(report)
    assert error(harmed, args, model) > 1.5 * error(model, args, model)


@needs_simulation
def test_a_call_that_a_simulation_withholds_is_advised_once_its_error_is_measured():
    # Four more roundings are little beside those of eight layers.
    net, args = deep(nn.GroupNorm(1, 32))
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)), *net[1:6])
    report = amp.audit(model, args, dtype=BF16, simulate="cuda")
    assert report.advice is None
    assert "on a real device, in eval mode" in report.notes[0]
    advice = amp.audit(model.eval(), args, dtype=BF16).advice
    assert report.notes[0].startswith(advice)
    assert error(followed(advice, model), args, model) <= 1.5 * error(model, args, model)


@pytest.mark.parametrize("why", ["a loss", "no float32", "its own autocast", "noise"])
def test_where_the_error_cannot_be_measured_the_sums_decide(why):
    def forward(self, x):
        assert why != "no float32" or torch.is_autocast_enabled("cpu")
        with torch.autocast(
            "cpu", BF16, why == "its own autocast" or torch.is_autocast_enabled("cpu")
        ):
            y = self.net(x)
        if why == "noise":
            # As on a GPU, each dtype draws other numbers.
            return y + torch.randn(2, *y.shape)[int(torch.is_autocast_enabled("cpu"))]
        return y.mean() if why == "a loss" else y

    net, args = deep(functional_norm())
    assert amp.audit(Apply(forward, net=net), args, dtype=BF16).advice is None
    # The next layer rounds this norm's output anyway.
    net[0] = nn.Sequential(
        *(part for _ in range(10) for part in (functional_norm(), nn.Linear(32, 32)))
    )
    net[1] = nn.Identity()
    assert "functional=" in amp.audit(Apply(forward, net=net), args, dtype=BF16).advice


def test_a_small_output_is_not_hidden_by_a_large_one_or_by_a_mask():
    def forward(self, x):
        mask = torch.full((64, 64), torch.finfo().min).triu()
        return self.net(x), self.other(x.repeat(64, 1)), mask

    net, args = deep(nn.GroupNorm(1, 32))
    other = nn.Linear(32, 32).requires_grad_(False)
    assert amp.audit(Apply(forward, net=net, other=other), args, dtype=BF16).advice is None
