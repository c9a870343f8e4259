"""What it costs to import modelkit, and to watch a training step for non-finite values.

Run as `python -m benchmarks.overhead`. Exits with 1 if a target is missed.
"""

import compileall
import contextlib
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers.debug_utils import DebugUnderflowOverflow

from modelkit import amp
from tests import workloads
from tests.precision import train_step

ROUNDS = 9
IMPORT_TARGET = 0.030
IMPORT = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
STATEMENTS = [
    "import modelkit",
    "import modelkit.amp",
    "from diffusers.utils import BaseOutput",
    "from transformers.utils import ModelOutput",
    "from accelerate.utils import send_to_device",
]


def imports() -> bool:
    # pip does this when it installs a package, and has done it for the peers.
    compileall.compile_dir(Path(amp.__file__).parent.parent, quiet=1)
    times: dict[str, list[float]] = {statement: [] for statement in STATEMENTS}
    for statement in STATEMENTS * 3:
        command = [sys.executable, "-c", IMPORT.format(statement)]
        output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        times[statement].append(float(output.split()[-1]))
    ours = statistics.median(times[STATEMENTS[0]])
    print(f"After import torch (target for modelkit: {IMPORT_TARGET * 1000:.0f} ms)")
    for statement, seconds in times.items():
        median = statistics.median(seconds)
        print(f"  {statement:<46}{median * 1000:>7.0f} ms{median / ours:>8.1f}")
    return ours <= IMPORT_TARGET


def watching(side: int) -> None:
    model, _ = workloads.monai_2d(small=True)
    args = workloads.noised(2, 1, side, side)
    hooked = copy.deepcopy(model)
    DebugUnderflowOverflow(hooked)
    ways: dict[str, tuple[torch.nn.Module, Callable]] = {
        "unwatched": (model, contextlib.nullcontext),
        "find_nonfinite": (model, lambda: amp.find_nonfinite(model)),
        "transformers' DebugUnderflowOverflow": (hooked, contextlib.nullcontext),
        "torch's detect_anomaly": (model, lambda: torch.autograd.set_detect_anomaly(True)),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name in list(ways) * ROUNDS:
        module, context = ways[name]
        start = time.perf_counter()
        with context():
            train_step(module, args, torch.float32)
        times[name].append(time.perf_counter() - start)
    print(f"A step of a small UNet on {side} x {side} images, over an unwatched one")
    for name in list(ways)[1:]:
        ratios = [a / b for a, b in zip(times[name], times["unwatched"], strict=True)]
        print(f"  {name:<56}{statistics.median(ratios):>8.2f}")


if __name__ == "__main__":
    watching(16)
    watching(128)
    sys.exit(0 if imports() else 1)
