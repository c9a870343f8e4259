"""An entry is the function that takes the place of a module's `forward`, and runs its steps.

It is called with the module as its first argument, and looks the steps up on that module.
"""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn

from modelkit._modules.classes import is_defined_in
from modelkit._torch.graphs import called_not_traced
from modelkit.amp._steps.attached import ATTACHED, Call, Inner, Step
from modelkit.amp._steps.patches import for_any_forward, is_unpatched


def run_steps(
    module: nn.Module, steps: tuple[Step, ...], last: Call, /, *args: Any, **kwargs: Any
) -> Any:
    # A partial costs the host less than a closure does.
    call = functools.partial(last, module)
    for step in reversed(steps):
        call = functools.partial(step, module, call)
    return call(*args, **kwargs)


def _entry(cls: type[nn.Module], function: Call, inner: Inner) -> Any:
    """Build the function that replaces `forward` and runs a module's steps.

    `function` is the `forward` that `cls` has at this moment.
    """
    is_original = is_unpatched(cls)

    @called_not_traced
    def is_current() -> bool:
        return cls.forward is function

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        attached = module.__dict__.get(ATTACHED)
        # If we attached steps, an unknown library wrapped our entry, and we attached again, a call
        # passes through two entries. Only the one that was attached last runs the steps.
        steps = attached[1] if attached is not None and attached[0] is inner else ()
        if inner is not None:
            return run_steps(module, steps, inner, *args, **kwargs)
        # The compiler cannot read type(module).forward if the class is marked allow_in_graph, as
        # diffusers' are. So it gets the function that was captured when the entry was made.
        last = function if torch.compiler.is_compiling() and is_current() else type(module).forward
        if not (is_original and last is function):
            steps = for_any_forward(steps)
        return run_steps(module, steps, last, *args, **kwargs)

    # The compiler limits recompilations per code object, so classes must not share one.
    name = getattr(function, "__qualname__", "forward")
    forward.__code__ = forward.__code__.replace(co_name=name)
    vars(forward).update(inner=inner, __signature__=inspect.signature(function))
    return forward


_class_entry = functools.lru_cache(maxsize=1024)(_entry)


def entry_for(module: nn.Module, inner: Inner) -> Any:
    # A parametrisation makes a class that holds on to its one module, so that is not cached.
    cls: Any = next(c for c in type(module).__mro__ if not is_defined_in(c, "torch.nn.utils"))
    return (_class_entry if inner is None else _entry)(cls, type(module).forward, inner)


def is_entry(function: Any) -> bool:
    is_ours = isinstance(function, FunctionType) and function.__globals__ is globals()
    return is_ours and hasattr(function, "inner")
