"""How long an audit of `monai_3d` takes, against release 0.1.0, which tried no advice.

Run as `python -m benchmarks.audit` in a git checkout. Exits with 1 if the target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Figure, finish

RELEASE = "2f15f17"
TARGET = 4
ROUNDS = 3
# Both versions run this. The first audit also pays for torch's imports and empty caches.
PROBE = """
import json, time, torch
from modelkit import amp
from tests import workloads
from tests.precision import cuda_rules

def seconds(model, args, **options):
    start = time.process_time()
    assert amp.audit(model, args, **options).advice
    return time.process_time() - start

with torch.device("meta"):
    full = workloads.monai_3d()
small = workloads.monai_3d(small=True)
times = {"simulated, first call": seconds(*full, simulate="cuda")}
times["simulated, later calls"] = min(seconds(*full, simulate="cuda") for _ in range(4))
with cuda_rules():
    times["small, on the CPU"] = min(seconds(*small, dtype=torch.bfloat16) for _ in range(4))
print(json.dumps(times))
"""


def probe(tree: Path) -> dict[str, float]:
    environment = {**os.environ, "PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PROBE]
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    root = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        rounds = [(probe(Path(release)), probe(root)) for _ in range(ROUNDS)]
    figures = []
    for case in rounds[0][0]:
        old, new = (statistics.median(pair[side][case] for pair in rounds) for side in (0, 1))
        print(f"Audit of monai_3d, {case}: {new:.2f} s")
        figures.append(Figure(f"audit: {case}", new / old, TARGET, "one pass, in 0.1.0"))
    finish(figures)


if __name__ == "__main__":
    main()
