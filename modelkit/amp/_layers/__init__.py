"""A file for each kind of layer: its maths, its step and its recipe. `_rules` lists them."""

import importlib
from typing import Any

# The steps that a pickle from 0.1.0 looks for here -> where they are.
_STORED = {
    "group_norm": "_layers._group_norm",
    "layer_norm": "_layers._layer_norm",
    "rms_norm": "_layers._layer_norm",
    "upsample": "_layers._upsample",
    "reroute": "_functional",
}


def __getattr__(name: str) -> Any:
    if name not in _STORED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"modelkit.amp.{_STORED[name]}"), name)
