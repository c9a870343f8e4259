"""Let `torch.compile` pass through code that it cannot trace."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def called_not_traced(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing `torch._dynamo`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
