"""Refuse to run a module once a setting that `optimize` relied on has been turned off."""

import dataclasses
from typing import Any

from torch import nn

from modelkit.amp._autocast import autocast_devices
from modelkit.amp._steps.attached import Call


@dataclasses.dataclass(frozen=True)
class NeedsSetting:
    """The step of a module whose layers may return half only while its attribute `name` is true."""

    name: str

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not getattr(module, self.name) and autocast_devices():
            raise RuntimeError(
                f"{type(module).__name__}.{self.name} was turned off after optimize had read it, "
                "so a result would be rounded that stock autocast keeps in float32. Call optimize "
                "again."
            )
        return call(*args, **kwargs)

    around_method = __call__
