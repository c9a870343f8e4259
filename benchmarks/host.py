"""The host's time for a training step, on networks so small that their arithmetic hardly counts.

Run as `python -m benchmarks.host`. Exits with 1 if a target is missed. Stock autocast runs by the
CPU's own rules here, which cast less than CUDA's, so the comparison is in its favour.
"""

import copy
import statistics
import time

import torch

from benchmarks.figures import Figure, finish
from benchmarks.precision import CHECKPOINTED, LEAN, METHODS, OURS, STOCK
from tests import workloads
from tests.precision import train_step

ROUNDS = 31
TARGET = 1.1
"""Of `optimize` alone. With `recompute` it is block checkpointing's time, and the goal 1.3."""
SHOWN = [STOCK, CHECKPOINTED, OURS, LEAN]


def measure(workload) -> dict[str, list[float]]:
    """Each round times one step of every method, so that a slow spell hits them alike."""
    model, args = workload(small=True)
    # One sample leaves little but the host's work.
    args = [arg[:1] for arg in args]
    models = {name: METHODS[name](copy.deepcopy(model)) for name in SHOWN}
    times: dict[str, list[float]] = {name: [] for name in SHOWN}
    for name in SHOWN * (ROUNDS + 2):
        models[name].zero_grad()
        start = time.process_time()
        train_step(models[name], args, torch.bfloat16)
        times[name].append(time.process_time() - start)
    return {name: seconds[2:] for name, seconds in times.items()}


def main() -> None:
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one CPU thread. Median ratios to stock autocast's step.")
    print(f"{'':<14}{'stock, ms':>10}" + "".join(f"{name:>26}" for name in SHOWN[1:]))
    figures = []
    for workload in workloads.ALL_TARGETS:
        times = measure(workload)
        ratios = {
            name: statistics.median(a / b for a, b in zip(times[name], times[STOCK], strict=True))
            for name in SHOWN[1:]
        }
        line = f"{workload.__name__:<14}{statistics.median(times[STOCK]) * 1000:>10.1f}"
        line += "".join(f"{ratio:>26.2f}" for ratio in ratios.values())
        print(line, flush=True)
        name = f"{workload.__name__}, host time"
        figures.append(Figure(f"{name}: {OURS}", ratios[OURS], TARGET, STOCK))
        figures.append(
            Figure(f"{name}: {LEAN}", ratios[LEAN] / ratios[CHECKPOINTED], 1, CHECKPOINTED)
        )
    finish(figures)


if __name__ == "__main__":
    main()
