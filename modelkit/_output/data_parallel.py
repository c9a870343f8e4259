"""Notice the strings that `nn.DataParallel` has destroyed while it gathered an output.

It takes a string for a sequence, and so replaces it with `str(map(...))`.
"""

from collections.abc import Mapping
from types import GeneratorType
from typing import Any

import torch


def check_no_string_was_lost(output: object, source: object, fields: Mapping[str, Any]) -> None:
    """Check the `fields` that were read from `source`. DataParallel passes a generator."""
    if torch.compiler.is_compiling() or not isinstance(source, GeneratorType):
        return
    for name, value in fields.items():
        if _holds_a_lost_string(value):
            raise TypeError(
                f"nn.DataParallel cannot gather strings, and has replaced those in "
                f"{type(output).__name__}.{name} with '<map object at ...>'. Leave the field out, "
                'or use the Parallel class under "Strings in an output" in modelkit\'s '
                "docs/outputs.md."
            )


def _holds_a_lost_string(value: Any) -> bool:
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, str) and value.startswith("<map object at 0x"):
            return True
        if isinstance(value, (list, tuple, dict)) and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if isinstance(value, dict) else value)
    return False
