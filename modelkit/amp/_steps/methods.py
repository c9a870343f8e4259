"""Run a step around a module's other public methods too, such as a codebook's `encode`.

A step asks for this by having a method `around_method`, which is called as the step itself is.
Each public method of the class is then shadowed by an attribute of the instance.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from modelkit._modules.classes import is_defined_in
from modelkit._stored import Partial
from modelkit.amp._steps.attached import Call, steps_of

# These are AdaptiveLogSoftmaxWithLoss's. torch's other public methods only manage a module.
_TORCH_METHODS_THAT_COMPUTE = ("log_prob", "predict")


def public_methods(cls: type[nn.Module]) -> list[str]:
    """The names of the methods that `cls` adds to those of `nn.Module`."""
    # A name's first definition along the MRO comes last, and so counts.
    found = {name: base for base in reversed(cls.__mro__) for name in vars(base)}
    return [
        name
        for name, base in found.items()
        if not (name.startswith("_") or hasattr(nn.Module, name))
        and (name in _TORCH_METHODS_THAT_COMPUTE or not is_defined_in(base, "torch"))
        and inspect.isroutine(vars(base)[name])
        and callable(getattr(cls, name, None))
    ]


def shadow_methods(module: nn.Module) -> None:
    """Wrap the module's public methods in instance attributes, if a step has `around_method`.

    An attribute that the user has set is left alone.
    """
    state = vars(module)
    unshadow_methods(state)
    if any(hasattr(step, "around_method") for step in steps_of(module)):
        for name in public_methods(type(module)):
            method = _bound(module, name)
            shadow = Partial(run_method, name, method, module)
            state.setdefault(name, functools.update_wrapper(shadow, method))


def unshadow_methods(state: dict[str, Any]) -> list[str]:
    """Take the shadows out of a module's attributes, and return their names."""
    names = [n for n, value in state.items() if type(value) is Partial and value.func is run_method]
    for name in names:
        del state[name]
    return names


def run_method(
    name: str, captured: Call | None, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the module's method `name` inside each of its steps that has `around_method`.

    `captured` is the bound method. It is used while compiling, since the compiler cannot look it up
    on the class.
    """
    is_compiling = captured is not None and torch.compiler.is_compiling()
    call: Any = captured if is_compiling else _bound(module, name)
    for step in reversed(steps_of(module)):
        if hasattr(step, "around_method"):
            call = functools.partial(step.around_method, module, call)
    return call(*args, **kwargs)


def _bound(module: nn.Module, name: str) -> Call:
    cls = type(module)
    definition = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
    bind = getattr(definition, "__get__", None)
    method: Call = definition if bind is None else bind(module, cls)
    return method
