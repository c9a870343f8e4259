"""Choose the modules that `float32=` names, and run them in float32."""

import contextlib
import functools
from collections.abc import Generator
from types import GeneratorType
from typing import Any

import torch
from torch import nn

from modelkit._modules.fsdp import is_sharded
from modelkit._modules.policies import cast_policy
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import child_slots
from modelkit.amp._autocast import HALF, autocast_devices, without_autocast
from modelkit.amp._steps.forward import Call, is_callable
from modelkit.amp._steps.widening import run_in_float32


class Float32:
    """The step that runs a module in float32. `name` is that of the module which was asked for."""

    pattern: str | None = None
    """What matched it, as it was written. None if an adapter chose it."""

    def __init__(self, name: str, pattern: str | None = None) -> None:
        self.name, self.pattern = name, pattern

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Attention reads its children's weights without calling them.
        for owner in (module, *child_slots(module).values()):
            if owner is not None:
                self.check(half_dtype_of(owner))
        return run_in_float32(call, args, kwargs) if autocast_devices() else call(*args, **kwargs)

    def around_method(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Run a public method other than `forward` in float32, if autocast is on.

        Otherwise skip even the check for half weights, so that `save_pretrained` works with them.
        """
        if not autocast_devices():
            return call(*args, **kwargs)
        result = self(module, call, *args, **kwargs)
        return _without_autocast(result) if isinstance(result, GeneratorType) else result

    def check(self, half: torch.dtype | None) -> None:
        if half is not None:
            pattern = self.pattern or repr(self.name)
            raise ValueError(
                f"{self.name} is to run in float32, but has {half} weights. Make the model half "
                f"with `modelkit.amp.cast(model, {half}, float32={pattern})`, which "
                "keeps them in float32, and leave it out of any mixed-precision policy. Or "
                "optimise the model again without asking for float32."
            )


def _without_autocast(generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Resume `generator` with autocast off each time, since it runs after its method returned."""
    sent = None
    with contextlib.closing(generator):
        while True:
            try:
                value = without_autocast(functools.partial(generator.send, sent))
            except StopIteration as stop:
                return stop.value
            sent = yield value


def half_dtype_of(module: nn.Module) -> torch.dtype | None:
    """Return the half dtype of one of the module's own parameters, or None if none is half.

    Its buffers are checked instead if it has no parameters.
    """
    for members in (own_parameters, own_buffers):
        dtypes = [tensor.dtype for _, tensor in members(module) if tensor is not None]
        if dtypes:
            half = [dtype for dtype in dtypes if dtype in HALF]
            return half[0] if half else None
    return None


def float32_steps(model: nn.Module, chosen: dict[nn.Module, Float32]) -> dict[nn.Module, Float32]:
    """A step for each chosen module and for what it holds, since a `ModuleList` is never called."""
    chosen = dict(chosen)
    # A list is never called, so its members count as chosen, even where they are shared.
    for _, module in walk(model, remove_duplicate=False) if chosen else ():
        if module in chosen and not is_callable(module):
            for member in module.children():
                if not isinstance(member, torch.jit.ScriptModule):
                    chosen.setdefault(member, chosen[module])
    # MultiheadAttention reads the weights of its out_proj, and never calls it.
    for path, module in walk(model, unwrap=True) if chosen else ():
        if isinstance(module, nn.MultiheadAttention) and module.out_proj in chosen:
            is_asked = chosen[module.out_proj].pattern is not None
            name = path or type(module).__name__
            chosen.setdefault(module, Float32(name, repr(path) if is_asked else None))
    steps: dict[nn.Module, Float32] = {}
    elsewhere = set()
    # By path: the step that covers it, and the dtype that a policy on the way casts weights to.
    inherited: dict[str, tuple[Float32 | None, torch.dtype | None]] = {}
    for path, module in walk(model, remove_duplicate=False) if chosen else ():
        step, policy = inherited[path.rpartition(".")[0]] if path else (None, None)
        step = step or chosen.get(module)
        if isinstance(module, torch.jit.ScriptModule) and module in chosen:
            raise ValueError(
                f"{chosen[module].name} is scripted, so it cannot be made to run in float32. Name "
                "the Python module that calls it."
            )
        policy = cast_policy(module) or (None if is_sharded(module) else policy)
        inherited[path] = step, policy
        if step is None:
            elsewhere.add(module)
            continue
        is_cast = policy in HALF and any(p is not None for _, p in own_parameters(module))
        step.check(half_dtype_of(module) or (policy if is_cast else None))
        steps.setdefault(module, step)
    # One activation may serve a whole model. It runs in float32 only when a chosen module calls it.
    return {module: step for module, step in steps.items() if module not in elsewhere}
