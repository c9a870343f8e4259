"""Time construction by keyword against the peers, interleaved in one run.

Exits with 1 if a target is missed.
"""

import dataclasses
import platform
import statistics
import sys
import timeit
from importlib.metadata import version
from typing import Any

import torch
from diffusers.utils import BaseOutput
from transformers.utils import ModelOutput as TransformersOutput

from modelkit import ModelOutput

ROUNDS, CALLS = 201, 1000
FIELDS = ("sample", "loss", "hidden")
BASES = {
    "modelkit": ModelOutput,
    "transformers": TransformersOutput,
    "diffusers": BaseOutput,
    "dataclass": object,
}
# (numerator, denominator): the bounds on the ratio of their times
TARGETS = {
    ("transformers", "modelkit"): (10, float("inf")),
    ("diffusers", "modelkit"): (5, float("inf")),
    ("modelkit", "dataclass"): (0, 2),
}


def declare(base: type) -> type:
    optional = [(name, Any, None) for name in FIELDS[1:]]
    return dataclasses.make_dataclass("Out", [(FIELDS[0], Any), *optional], bases=(base,))


def measure(classes: dict[str, type], given: int) -> list[dict[str, float]]:
    """Each round times every class once, so that a slow spell of the machine hits them alike."""
    call = f"Out({', '.join(f'{name}=x' for name in FIELDS[:given])})"
    timers = {
        name: timeit.Timer(call, globals={"Out": cls, "x": torch.zeros(1)})
        for name, cls in classes.items()
    }
    return [{name: timer.timeit(CALLS) for name, timer in timers.items()} for _ in range(ROUNDS)]


def main() -> int:
    packages = ", ".join(f"{name} {version(name)}" for name in ("transformers", "diffusers"))
    print(f"Python {platform.python_version()} on {platform.machine()}, {packages}")
    print(f"Median ratio of construction times over {ROUNDS} rounds\n")
    print("fields given" + "".join(f"{' / '.join(pair):>26}" for pair in TARGETS))
    classes = {name: declare(base) for name, base in BASES.items()}
    missed = False
    for given in range(1, len(FIELDS) + 1):
        rounds = measure(classes, given)
        row = f"{given} of {len(FIELDS)}".ljust(12)
        for (above, below), (low, high) in TARGETS.items():
            ratio = statistics.median(times[above] / times[below] for times in rounds)
            met = low <= ratio <= high
            missed |= not met
            row += f"{'' if met else 'MISSED '}{ratio:.2f}".rjust(26)
        print(row)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
