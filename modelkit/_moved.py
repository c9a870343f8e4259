"""The names that earlier releases wrote into pickles, and what each of them means today."""

import importlib
import pkgutil
import sys
from types import ModuleType

MOVED = {
    # Written by 0.1.0.
    "adapters.diffusers._optimize:rms_norm": "adapters.diffusers._rms_norm:rms_norm",
    "adapters.monai._optimize:maisi_group_norm": "adapters.monai._maisi:maisi_group_norm",
    "amp._layers:group_norm": "amp._layers._group_norm:group_norm",
    "amp._layers:layer_norm": "amp._layers._layer_norm:layer_norm",
    "amp._layers:reroute": "amp._steps.functional:reroute",
    "amp._layers:rms_norm": "amp._layers._layer_norm:rms_norm",
    "amp._layers:upsample": "amp._layers._upsample:upsample",
    "amp._recompute:scope": "amp._recompute.watch:recompute_inside",
    # Written by 0.2.0, and some by 0.1.0 too.
    "amp._float32:Float32": "amp._steps.float32:Float32",
    "amp._forward:Forward": "amp._steps.forward:Forward",
    "amp._forward:Unbindable": "amp._steps.forward:Unbindable",
    "amp._forward:blank": "amp._steps.forward:blank",
    "amp._fused.steps:AdapterBlock": "amp._fused.steps:Block",
    "amp._functional:Functional": "amp._steps.functional:Functional",
    "amp._functional:reroute": "amp._steps.functional:reroute",
    "amp._layers._layer_norm:residual_layer_norm": "amp._layers._layer_norm:layer_norm",
    "amp._layers._layer_norm:residual_rms_norm": "amp._layers._layer_norm:rms_norm",
    "amp._layers._layer_norm:same_dtype_layer_norm": "amp._layers._layer_norm:layer_norm",
    "amp._layers._layer_norm:same_dtype_rms_norm": "amp._layers._layer_norm:rms_norm",
}
"""`module:name` below `modelkit`, as it was -> as it is."""


def keep_old_names(package: str) -> None:
    """Make the old names below `package` importable. Its `__init__` calls this last.

    pickle imports a module's parents before it looks for the module, so that is early enough.
    """
    for old, new in MOVED.items():
        path, _, name = f"modelkit.{old}".partition(":")
        if path.startswith(f"{package}."):
            try:
                module = importlib.import_module(path)
            except ModuleNotFoundError:
                module = sys.modules[path] = ModuleType(path)
            setattr(module, name, pkgutil.resolve_name(f"modelkit.{new}"))
