"""Replace a module's own calls of norms and upsampling in `torch.nn.functional` with ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from modelkit._modules.classes import is_defined_in
from modelkit._modules.walk import walk
from modelkit._torch.autograd import current_function_mode
from modelkit.amp._autocast import autocast_devices
from modelkit.amp._layers._batch_norm import functional_batch_norm
from modelkit.amp._layers._group_norm import functional_group_norm
from modelkit.amp._layers._instance_norm import functional_instance_norm
from modelkit.amp._layers._layer_norm import functional_layer_norm, functional_rms_norm
from modelkit.amp._layers._upsample import interpolate
from modelkit.amp._recompute import may_hook
from modelkit.amp._steps.forward import Call, has_own_forward, is_callable
from modelkit.amp._steps.select import Match

REPLACEMENTS: tuple[tuple[Call, Call], ...] = (
    (F.batch_norm, functional_batch_norm),
    (F.group_norm, functional_group_norm),
    (F.instance_norm, functional_instance_norm),
    (F.interpolate, interpolate),
    (F.layer_norm, functional_layer_norm),
    (F.rms_norm, functional_rms_norm),
)
"""Each of torch's functions, and ours with the same signature."""


class Functional:
    """The step of a module that `functional=` covers."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return reroute(module, call, *args, **kwargs)


def functional_steps(chosen: dict[nn.Module, Match]) -> dict[nn.Module, Functional]:
    """A step for each chosen module and for those below it, which may be called by themselves."""
    steps: dict[nn.Module, Functional] = {}
    for root, match in chosen.items():
        if isinstance(root, torch.jit.ScriptModule):
            raise ValueError(
                f"{match.name} is scripted, so its calls cannot be replaced. Leave it out of "
                "functional=, or use the Python module."
            )
        for _, module in walk(root):
            if is_callable(module) and (module is root or _runs_users_code(module)):
                steps.setdefault(module, Functional())
    return steps


def _runs_users_code(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return has_own_forward(module) or not is_defined_in(type(module).forward, "torch.nn")


def reroute(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own code, with our versions of the functions in REPLACEMENTS."""
    if not autocast_devices():
        return call(*args, **kwargs)
    if torch.compiler.is_compiling():
        with _Rerouting(None):
            return call(*args, **kwargs)
    outer = current_function_mode()
    if isinstance(outer, _Rerouting) and outer.is_on():
        return call(*args, **kwargs)
    with _Rerouting(_is_checkpointed()):
        return call(*args, **kwargs)


def _is_checkpointed() -> bool:
    """True inside another's saved-tensor hooks, which is how non-reentrant checkpointing works."""
    return torch.is_grad_enabled() and not may_hook()


class _Rerouting(TorchFunctionMode):
    def __init__(self, began_checkpointed: bool | None) -> None:
        super().__init__()
        self.began_checkpointed = began_checkpointed

    def is_on(self) -> bool:
        """False inside a part that the module checkpoints.

        Backward runs that part again without this mode, and both runs must save the same tensors.
        """
        return self.began_checkpointed is not False or not _is_checkpointed()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for stock, ours in REPLACEMENTS:
            if func is stock and self.is_on():
                return ours(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
