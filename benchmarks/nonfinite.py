"""The time of a step under find_nonfinite, over that of the same step unwatched.

Run as `python -m benchmarks.nonfinite`. Exits with 1 if any kind of step misses the target.
"""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from monai.losses import DiceCELoss
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

from benchmarks.figures import Figure, finish
from modelkit import amp
from tests import workloads

TARGET = 2.5
ROUNDS = 9
KINDS = {
    "training": (True, False),
    "training, bf16": (True, True),
    "validation": (False, False),
    "validation, bf16": (False, True),
}
"""A column -> whether it trains, and whether it has autocast."""
Workload = tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]
"""A model, and the function that gives its loss."""


def diffusion(side: int) -> Workload:
    model, _ = workloads.monai_2d(small=True)
    image, steps = workloads.noised(2, 1, side, side)
    return model, lambda model: F.mse_loss(model(image, steps), image)


def segmentation() -> Workload:
    """InstanceNorm, in-place activations and a Dice loss."""
    model, _ = workloads.dynunet(small=True)
    image, labels = torch.randn(2, 4, 32, 32, 32), torch.randint(3, (2, 1, 32, 32, 32))
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    return model, lambda model: loss(model(image), labels)


def language() -> Workload:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=4, **sizes)
    ids, mask = torch.randint(1000, (4, 64)), (torch.arange(64) < 48).long().expand(4, 64)
    model = transformers.LlamaForCausalLM(config)
    return model, lambda model: model(ids, attention_mask=mask, labels=ids).loss


class Attention(nn.Module):
    """Written out by hand, so that each layer has minus infinity to follow."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(128), nn.Linear(128, 384)
        self.register_buffer("future", torch.ones(128, 128, dtype=torch.bool).triu(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + ((q @ k.mT).masked_fill(self.future, -math.inf) / 11).softmax(-1) @ v


def masked() -> Workload:
    x = torch.randn(4, 128, 128)
    return nn.Sequential(*(Attention() for _ in range(4))), lambda model: model(x).square().mean()


WORKLOADS = {
    "UNet, 16 x 16": lambda: diffusion(16),
    "UNet, 64 x 64": lambda: diffusion(64),
    "DynUNet and Dice": segmentation,
    "Llama, padded": language,
    "Attention with -inf": masked,
}


def step_of(workload: Workload, is_training: bool, has_autocast: bool) -> Callable[[], None]:
    model, loss_of = workload
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train() -> None:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=has_autocast):
            loss = loss_of(model)
        loss.backward()
        optimiser.step()

    def validate() -> None:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=has_autocast):
            loss_of(model).item()

    return train if is_training else validate


def ratio(plain: Callable[[], None], other: Callable[[], None], context: Callable) -> float:
    """The median over rounds that time both in turn. The first round only warms up."""
    ratios = []
    for _ in range(ROUNDS + 1):
        start = time.process_time()
        plain()
        middle = time.process_time()
        with context():
            other()
        ratios.append((time.process_time() - middle) / (middle - start))
    return statistics.median(ratios[1:])


def measure(workload: Workload) -> tuple[list[float], list[float]]:
    """Our ratio for each kind of step, and those of the peers for float32 training."""
    model, loss_of = workload
    steps = [step_of(workload, *kind) for kind in KINDS.values()]
    ours = [ratio(step, step, lambda: amp.find_nonfinite(model)) for step in steps]
    hooked = copy.deepcopy(model)
    DebugUnderflowOverflow(hooked)
    return ours, [
        ratio(steps[0], step_of((hooked, loss_of), True, False), contextlib.nullcontext),
        ratio(steps[0], steps[0], lambda: torch.autograd.set_detect_anomaly(True)),
    ]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    columns = *KINDS, "transformers", "detect_anomaly"
    print("The time of a step, over an unwatched one")
    print(" " * 22 + "".join(f"{column:>18}" for column in columns))
    figures = []
    for name, build in WORKLOADS.items():
        ours, peers = measure(build())
        print(f"{name:<22}" + "".join(f"{value:>18.2f}" for value in ours + peers), flush=True)
        figures += [
            Figure(f"find_nonfinite: {name}, {kind}", value, TARGET, "the step unwatched")
            for kind, value in zip(KINDS, ours, strict=True)
        ]
    finish(figures)


if __name__ == "__main__":
    main()
