"""A benchmark's figures, and the table in which they are judged."""

import json
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

COLLECT = "MODELKIT_FIGURES"
"""The environment variable with the file in which `python -m benchmarks` collects all figures."""


class Figure(NamedTuple):
    name: str
    value: float
    target: float
    peer: str
    """What `value` is a ratio to, or its unit if it is no ratio."""
    at_least: bool = False
    """Whether the target is a floor, and not a ceiling."""

    @property
    def is_met(self) -> bool:
        return self.value >= self.target if self.at_least else self.value <= self.target


def table(figures: list[Figure]) -> str:
    width = max((len(figure.name) for figure in figures), default=0)
    lines = [f"{'':<{width}}{'figure':>9}{'target':>10}  {'':<8}peer"]
    for figure in figures:
        target = f"{'>=' if figure.at_least else '<='} {figure.target:.2f}"
        verdict = "met" if figure.is_met else "MISSED"
        lines.append(
            f"{figure.name:<{width}}{figure.value:>9.3f}{target:>10}  {verdict:<8}{figure.peer}"
        )
    return "\n".join(lines)


def finish(figures: Iterable[Figure]) -> NoReturn:
    """Print the table, or leave that to the run of all benchmarks, and exit with 1 on a miss."""
    figures = list(figures)
    if path := os.environ.get(COLLECT):
        with open(path, "w") as file:
            json.dump(figures, file)
    else:
        print(f"\n{table(figures)}")
    sys.exit(0 if all(figure.is_met for figure in figures) else 1)
