"""The law, on random steps: each is run unwatched and watched, from the same state.

If the loss or a buffer ends up non-finite, watching has raised. If they and the output are finite,
it has not, and has changed nothing. A fault that was planted is traced to its module.
"""

import collections
import contextlib
import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from monai import losses
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from tests.nonfinite.helpers import F16, MODES, UPPER, Apply
from tests.precision import autocast

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:None of the inputs")
LABELS = torch.zeros(4, 4, dtype=torch.long)


class Average(nn.Module):
    """Keeps a running mean square, which its output does not depend on."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("power", torch.zeros(4))

    def forward(self, x):
        power = x.detach().square().mean((0, 1)).to(self.power.dtype)
        if self.in_place:
            self.power.lerp_(power, 0.1)
        else:
            self.power = 0.9 * self.power + 0.1 * power
        return x


def masked(x):
    return x.masked_fill(UPPER, -math.inf)


# Each layer maps a 4 x 4 x 4 tensor to another, and keeps moderate values finite.
HEALTHY = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(4, 4, 3, padding=1),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    lambda: nn.LayerNorm(4),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.Dropout(0.2),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.SiLU(inplace=True)),
    lambda: Average(in_place=True),
    lambda: Average(in_place=False),
    lambda: Apply(lambda x: masked(x @ x.mT).softmax(-1).to(x.dtype) @ x),
    lambda: Apply(lambda x: F.scaled_dot_product_attention(x, x, x, ~UPPER)),
    lambda: Apply(lambda x: torch.einsum("abc,acd->abd", x, x.tanh())),
    lambda: Apply(lambda x: x + (x / UPPER).nan_to_num(0, 0, 0)),
    lambda: Apply(lambda x: torch.where(x > 0, x.sqrt(), x).to(x.dtype)),
]
# These make a non-finite value for some inputs, dtypes or places.
RISKY = [
    lambda: Apply(lambda x: x * 300),
    lambda: Apply(lambda x: x.clone().mul_(-2e4)),
    lambda: Apply(lambda x: (x * 9).exp().to(x.dtype)),
    lambda: Apply(lambda x: x.relu() / (x.relu() + 1e-8)),
    lambda: Apply(lambda x: x.relu().log().to(x.dtype)),
    lambda: Apply(masked),
    lambda: Apply(lambda x: x + torch.slogdet(x.float() * UPPER)[1].to(x.dtype)),
    lambda: Apply(lambda x: x * torch.as_tensor([1, 1, math.nan, 1]).to(x.dtype)),
    lambda: nn.Tanh(),
]


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def policy(logits):
    return Categorical(logits=masked(logits), validate_args=False)


LOSSES = [
    lambda y: y.square().mean(),
    lambda y: y.abs().sum((1, 2)),
    lambda y: -y.log_softmax(-1).mean(),
    lambda y: F.cross_entropy(y.mT, LABELS),
    lambda y: F.cross_entropy(y.mT, LABELS + 3, reduction="none"),
    lambda y: F.ctc_loss(
        y.float().log_softmax(-1), LABELS[:, :3] + 1, [4] * 4, [1, 2, 3, 3], zero_infinity=True
    ),
    lambda y: kl_divergence(policy(y), policy(y / 2)).mean(),
    lambda y: losses.GeneralizedDiceLoss(to_onehot_y=True, softmax=True)(y, LABELS[:, None]),
    Squares.apply,
    lambda y: checkpoint(lambda y: y.square().sum(), y, use_reentrant=True),
]
# The dtype of the weights and the input, that of autocast, and what is done to the model.
SETUPS = [
    (torch.float32, torch.float32, lambda model: model),
    (torch.float32, F16, lambda model: model),
    (torch.float32, torch.bfloat16, lambda model: model),
    (torch.float32, F16, lambda model: amp.optimize(model, recompute=True)),
    (F16, torch.float32, nn.Module.half),
    (F16, torch.float32, lambda model: amp.cast(model, F16, float32="0")),
]


class Step:
    def __init__(self, seed, risky):
        self.seed, rng = seed, random.Random(seed)
        torch.manual_seed(seed)
        layers = [rng.choice(HEALTHY)() for _ in range(rng.randint(1, 4))]
        for _ in range(risky):
            layers.insert(rng.randint(0, len(layers)), rng.choice(RISKY)())
        self.dtype, self.autocast, self.prepare = rng.choice(SETUPS)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), *layers)
        self.x, self.loss, self.mode = torch.randn(4, 4, 4), rng.choice(LOSSES), rng.choice(MODES)
        self.keeps_loss = rng.random() < 0.5

    def run(self, is_watched):
        """The output, the loss and the model. A loss that is not kept is dropped in the block."""
        model = self.prepare(copy.deepcopy(self.model))
        torch.manual_seed(self.seed)
        with amp.find_nonfinite(model) if is_watched else contextlib.nullcontext(), self.mode():
            with autocast(self.autocast):
                output = model(self.x.to(self.dtype))
                loss = self.loss(output)
            if loss.requires_grad:
                loss.backward(torch.ones_like(loss) if loss.dim() else None)
            if is_watched and not self.keeps_loss:
                loss = loss.tolist()
        gradients = [weight.grad for weight in model.parameters()]
        rest = output, gradients, torch.get_rng_state()
        return torch.as_tensor(loss, dtype=torch.float64), list(model.buffers()), rest


def outcome_of(step):
    loss, buffers, (output, *_) = expected = step.run(is_watched=False)
    try:
        watched, error = step.run(is_watched=True), None
    except FloatingPointError as caught:
        watched, error = None, caught
    if not loss.isfinite().all():
        assert error, f"Seed {step.seed} has a non-finite loss."
        return "loss"
    if not all(buffer.isfinite().all() for buffer in buffers):
        assert error, f"Seed {step.seed} has a non-finite buffer."
        return "buffer"
    if error:
        assert not output.isfinite().all(), f"Seed {step.seed} is healthy: {error}"
        return "output"
    assert not (output.isnan() | output.isposinf()).any(), f"Seed {step.seed} has a bad output."
    torch.testing.assert_close(watched, expected, atol=0, rtol=0, equal_nan=True)
    return "healthy"


@pytest.mark.parametrize("steps", [150, pytest.param(900, marks=pytest.mark.slow)])
def test_the_law(steps):
    outcomes = [outcome_of(Step(seed, risky=seed % 3)) for seed in range(steps)]
    counts = collections.Counter(outcomes)
    assert min(counts["healthy"], counts["loss"]) >= steps / 6
    assert counts["buffer"] >= steps / 300
    assert set(outcomes[::3]) == {"healthy"}


def test_a_planted_fault_is_traced_past_those_that_come_to_nothing():
    traced = 0
    for seed in range(80):
        step = Step(seed, risky=0)
        place = random.Random(seed).randint(2, len(step.model))
        step.model.insert(place, Apply(lambda x: (x.abs() + 2).acos()))
        if not step.run(is_watched=False)[2][0].isfinite().all():
            with pytest.raises(FloatingPointError, match=rf"^{place} \(Apply\): acos in"):
                step.run(is_watched=True)
            traced += 1
    assert traced >= 60
