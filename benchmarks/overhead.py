"""What it costs to import modelkit.

Run as `python -m benchmarks.overhead`. Exits with 1 if the target is missed.
"""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import Figure, finish
from modelkit import amp

TARGET_MS = 15
IMPORT = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
STATEMENTS = [
    "import modelkit",
    "import modelkit.amp",
    "from modelkit import load_state_dict",
    "from diffusers.utils import BaseOutput",
    "from transformers.utils import ModelOutput",
    "from accelerate.utils import send_to_device",
]


def main() -> None:
    # pip does this when it installs a package, and has done it for the peers.
    compileall.compile_dir(Path(amp.__file__).parent.parent, quiet=1)
    times: dict[str, list[float]] = {statement: [] for statement in STATEMENTS}
    for statement in STATEMENTS * 3:
        command = [sys.executable, "-c", IMPORT.format(statement)]
        output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        times[statement].append(float(output.split()[-1]))
    ours = statistics.median(times[STATEMENTS[0]])
    print("After import torch")
    for statement, seconds in times.items():
        median = statistics.median(seconds)
        print(f"  {statement:<46}{median * 1000:>7.0f} ms{median / ours:>8.1f}")
    finish([Figure("import modelkit, after torch", ours * 1000, TARGET_MS, "milliseconds")])


if __name__ == "__main__":
    main()
