"""Tell whether a class's `forward` has been patched, and which steps must then stand aside."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from modelkit.amp._steps.attached import Step

F = TypeVar("F", bound=Callable[..., Any])


def is_unpatched(cls: type, method: str = "forward") -> bool:
    """Whether the method is the function that was written in the body of `cls`, or of a base.

    `functools.wraps` gives a patch the original's names, but not its globals.
    """
    function = getattr(cls, method)
    if not isinstance(function, FunctionType):
        return False
    origin = function.__globals__.get("__name__"), function.__qualname__
    return any(origin == (base.__module__, f"{base.__qualname__}.{method}") for base in cls.__mro__)


def knows_forward(step: F) -> F:
    """Mark a step, or a class of them, that is right only for the library's own `forward`."""
    step.knows_forward = True  # type: ignore[attr-defined]
    return step


def for_any_forward(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """The steps that may run around a patched `forward`."""
    return tuple([step for step in steps if not getattr(step, "knows_forward", False)])
