"""Time building and moving an output against the peers, interleaved in one run."""

import dataclasses
import statistics
import timeit
from typing import Any

import torch
from accelerate.utils import send_to_device
from diffusers.utils import BaseOutput
from transformers.utils import ModelOutput as TransformersOutput

from benchmarks.figures import Figure, finish
from modelkit import ModelOutput

ROUNDS, CALLS = 201, 1000
FIELDS = ("sample", "loss", "hidden")
BASES = {
    "modelkit": ModelOutput,
    "transformers": TransformersOutput,
    "diffusers": BaseOutput,
    "dataclass": object,
}
# (numerator, denominator): the target for the ratio of their times
TARGETS = {
    ("transformers", "modelkit"): 10,
    ("diffusers", "modelkit"): 5,
    ("modelkit", "dataclass"): 2,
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


def time_ratio(ours, theirs) -> float:
    return statistics.median(
        timeit.timeit(ours, number=100) / timeit.timeit(theirs, number=100) for _ in range(51)
    )


def rebuilding_and_moving():
    """Both against accelerate's handling of transformers' output with the same fields."""

    def checked(base: type) -> type:
        class Checked(declare(base)):
            def __post_init__(self):
                if base is TransformersOutput:
                    super().__post_init__()
                assert self.sample.ndim == 1

        return dataclasses.dataclass(Checked)

    fields = {name: torch.zeros(1) for name in FIELDS}
    ours, theirs = checked(ModelOutput), checked(TransformersOutput)
    ratio = time_ratio(lambda: ours(fields), lambda: theirs(fields))
    yield Figure("time to rebuild with a __post_init__", ratio, 1, "transformers")
    a, b = ours(fields), theirs(fields)
    ratio = time_ratio(lambda: a.to("cpu"), lambda: send_to_device(b, "cpu"))
    yield Figure("time of out.to(device)", ratio, 1, "accelerate, on transformers' output")


def figures():
    yield from rebuilding_and_moving()
    classes = {name: declare(base) for name, base in BASES.items()}
    for given in range(1, len(FIELDS) + 1):
        rounds = measure(classes, given)
        for (above, below), target in TARGETS.items():
            ratio = statistics.median(times[above] / times[below] for times in rounds)
            is_speed = below == "modelkit"
            name = (
                f"construction {'speed' if is_speed else 'time'}, {given} of {len(FIELDS)} fields"
            )
            yield Figure(name, ratio, target, above if is_speed else below, at_least=is_speed)


def main():
    finish(figures())


if __name__ == "__main__":
    main()
