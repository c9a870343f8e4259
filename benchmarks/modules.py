"""Score and time the module helpers against their peers, interleaved in one run.

Run as `python -m benchmarks.modules`. Exits with 1 if a target is missed.
"""

import contextlib
import logging
import platform
import statistics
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

from benchmarks.figures import Figure, finish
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


def score() -> Figure:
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
    share = right["modelkit"] / len(SETUPS)
    return Figure("Right dtype and device", share, 1, "all set-ups", at_least=True)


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


def time() -> list[Figure]:
    unet = UNet2DConditionModel()
    with torch.device("meta"):
        many = nn.ModuleList(UNet2DConditionModel() for _ in range(4))
    one = many[:1]
    pairs, few_pairs = tied_pairs(4000), tied_pairs(1000)

    def faster(name: str, ours: Call, peer: str, theirs: Call, target: float) -> Figure:
        return Figure(f"{name}: speed", ratio(theirs, ours), target, peer, at_least=True)

    def growth(
        name: str, call: Callable[[Any], object], large: Any, small: Any, target: float
    ) -> Figure:
        value = ratio(lambda: call(large), lambda: call(small))
        return Figure(f"{name}: time", value, target, "a quarter of the size")

    return [
        faster(
            "module_dtype, UNet", lambda: module_dtype(unet), "diffusers", lambda: unet.dtype, 50
        ),
        faster(
            "module_device, UNet", lambda: module_device(unet), "diffusers", lambda: unet.device, 50
        ),
        growth("module_dtype, 4 UNets", module_dtype, many, one, 1.25),
        growth("module_device, 4 UNets", module_device, many, one, 1.25),
        faster(
            "named_parameters, UNet",
            lambda: list(named_parameters(unet)),
            "torch",
            lambda: list(unet.named_parameters()),
            1,
        ),
        faster(
            "tied_parameters, 4,000 pairs",
            lambda: tied_parameters(pairs),
            "accelerate",
            lambda: find_tied_parameters(pairs),
            5,
        ),
        growth("tied_parameters, 4,000 pairs", tied_parameters, pairs, few_pairs, 6),
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    peers = ("torch", "transformers", "diffusers", "accelerate")
    packages = ", ".join(f"{name} {version(name)}" for name in peers)
    print(f"Python {platform.python_version()} on {platform.machine()}, {packages}\n")
    finish([score(), *time()])


if __name__ == "__main__":
    main()
