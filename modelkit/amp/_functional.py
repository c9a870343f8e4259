"""Answer a module's own calls of `torch.nn.functional` with the layers' versions."""

from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from modelkit.amp._autocast import autocast_devices
from modelkit.amp._forward import Call
from modelkit.amp._rules import REPLACEMENTS


def reroute(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own code, but answer its functional norms and upsampling with ours."""
    if not autocast_devices():
        return call(*args, **kwargs)
    with _Rerouting():
        return call(*args, **kwargs)


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for stock, ours in REPLACEMENTS:
            if func is stock:
                return ours(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
