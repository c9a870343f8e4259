"""Run every benchmark to its end, each in a process of its own, and print one table.

Run as `python -m benchmarks`. Exits with 1 if a target is missed or a benchmark fails.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import COLLECT, Figure, table

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("[!_]*.py")} - {"figures"})


def figures_of(name: str) -> list[Figure] | None:
    """None if it failed before it had them."""
    print(f"\n=== {name} ===", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}"], env=os.environ | {COLLECT: str(path)}
        )
        return [Figure(*row) for row in json.loads(path.read_text())] if path.exists() else None


def main() -> int:
    results = {name: figures_of(name) for name in NAMES}
    figures = [figure for found in results.values() for figure in found or ()]
    failed = [name for name, found in results.items() if found is None]
    missed = sum(not figure.is_met for figure in figures)
    print(f"\n{table(figures)}\n\n{missed} of {len(figures)} targets missed.")
    for name in failed:
        print(f"benchmarks.{name} failed before it had its figures.")
    return 1 if missed or failed else 0


if __name__ == "__main__":
    sys.exit(main())
