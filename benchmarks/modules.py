"""Score and time the module helpers against their peers, interleaved in one run.

Run as `python -m benchmarks.modules`. Exits with 1 if a target is missed.
"""

import contextlib
import logging
import platform
import statistics
import sys
import timeit
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import find_tied_parameters
from diffusers import UNet2DConditionModel
from diffusers.models.modeling_utils import get_parameter_device, get_parameter_dtype
from torch import nn
from transformers.modeling_utils import ModuleUtilsMixin

from modelkit import module_device, module_dtype, named_parameters, tied_parameters
from tests.modules.setups import SETUPS

ROUNDS = 15
Call = Callable[[], object]

HELPERS: dict[str, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    "first parameter": (
        lambda model: next(model.parameters()).dtype,
        lambda model: next(model.parameters()).device,
    ),
    "transformers": (ModuleUtilsMixin.dtype.fget, ModuleUtilsMixin.device.fget),
    "diffusers": (get_parameter_dtype, get_parameter_device),
    "modelkit": (module_dtype, module_device),
}


def score() -> bool:
    """Count the set-ups of the test suite in which each helper gives both compute answers."""
    right = dict.fromkeys(HELPERS, 0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for setup in SETUPS.values():
        model = setup.build()
        for name, (dtype, device) in HELPERS.items():
            # A helper that raises has no right answer.
            with contextlib.suppress(Exception):
                right[name] += (dtype(model), device(model)) == (setup.dtype, setup.device)
    dist.destroy_process_group()
    print(f"Right dtype and device, of {len(SETUPS)} set-ups")
    for name, count in right.items():
        print(f"  {name:<66}{count:>8}")
    return right["modelkit"] == len(SETUPS)


def ratio(above: Call, below: Call) -> float:
    """Each round times both calls for about 20 ms, so that a slow spell hits them alike."""
    timers = [timeit.Timer(call) for call in (above, below)]
    counts = [max(1, int(0.02 / min(timer.repeat(2, 1)))) for timer in timers]

    def one_round() -> float:
        first, second = (timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True))
        return first / second

    return statistics.median(one_round() for _ in range(ROUNDS))


def tied_pairs(count: int) -> nn.Module:
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2 * count))
    for index in range(count):
        model[count + index].weight = model[index].weight
    return model


def time() -> bool:
    unet = UNet2DConditionModel()
    with torch.device("meta"):
        many = nn.ModuleList(UNet2DConditionModel() for _ in range(4))
    one = many[:1]
    pairs, few_pairs = tied_pairs(4000), tied_pairs(1000)
    # Label -> two calls, and the bounds on the ratio of their times.
    rows: dict[str, tuple[Call, Call, float, float]] = {
        "UNet dtype: diffusers / modelkit": (
            lambda: unet.dtype,
            lambda: module_dtype(unet),
            50,
            float("inf"),
        ),
        "UNet device: diffusers / modelkit": (
            lambda: unet.device,
            lambda: module_device(unet),
            50,
            float("inf"),
        ),
        "module_dtype: 4 UNets / 1": (
            lambda: module_dtype(many),
            lambda: module_dtype(one),
            0,
            1.25,
        ),
        "module_device: 4 UNets / 1": (
            lambda: module_device(many),
            lambda: module_device(one),
            0,
            1.25,
        ),
        "UNet named_parameters: torch / modelkit": (
            lambda: list(unet.named_parameters()),
            lambda: list(named_parameters(unet)),
            1,
            float("inf"),
        ),
        "4,000 tied pairs: accelerate / modelkit": (
            lambda: find_tied_parameters(pairs),
            lambda: tied_parameters(pairs),
            5,
            float("inf"),
        ),
        "tied_parameters: 4,000 pairs / 1,000": (
            lambda: tied_parameters(pairs),
            lambda: tied_parameters(few_pairs),
            0,
            6,
        ),
    }
    print(f"\nMedian ratio of times over {ROUNDS} rounds")
    all_met = True
    for label, (above, below, low, high) in rows.items():
        measured = ratio(above, below)
        met = low <= measured <= high
        all_met &= met
        target = f"at least {low}" if low else f"at most {high}"
        print(f"  {label:<46}{target:<20}{measured:>8.2f}{'' if met else '  MISSED'}")
    return all_met


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    peers = ("torch", "transformers", "diffusers", "accelerate")
    packages = ", ".join(f"{name} {version(name)}" for name in peers)
    print(f"Python {platform.python_version()} on {platform.machine()}, {packages}\n")
    return int(not all([score(), time()]))


if __name__ == "__main__":
    sys.exit(main())
