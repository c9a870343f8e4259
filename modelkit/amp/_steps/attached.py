"""A module's steps, which it holds as data. A step is a function that runs around a `forward`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from modelkit._stored import by_id, find

Call = Callable[..., Any]
Step = Callable[..., Any]
"""`step(module, call, /, *args, **kwargs)`, where `call` runs later steps and then the module."""
Inner = Call | None
"""What runs after the steps, as `inner(module, ...)`. None stands for the class's `forward`."""

ATTACHED = "_modelkit_steps"
"""The module's attribute that holds its `Attached`."""


class Attached(NamedTuple):
    inner: Inner
    steps: tuple[Step, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return by_id(Attached), (self.inner, tuple(map(by_id, self.steps)))


def steps_of(module: nn.Module) -> tuple[Step, ...]:
    attached: Attached | None = module.__dict__.get(ATTACHED)
    return () if attached is None else attached[1]


def upgraded(module: nn.Module, inner: Inner, steps: tuple[Step, ...]) -> Attached:
    """Convert steps that were pickled by release 0.3.0 or earlier. `module` may still be empty.

    In those releases upsampling always returned half. Inside a `Sequential` it now does so only if
    the `Sequential` has the "sequential" step, so add that step to one that has "recompute".
    """
    is_sequence = inner is None and type(module).forward is nn.Sequential.forward
    if is_sequence and find("recompute") in steps:
        steps = (*steps, find("sequential"))
    return Attached(inner, steps)
