"""Import a part of a package when it is first used as an attribute, as in `modelkit.amp`."""

import importlib
import sys
from typing import Any


def _load(package: str, places: dict[str, str], name: str) -> Any:
    """Import and cache the attribute `name` of `package`.

    `places` maps each name to the submodule that defines it. A name that maps to itself is a
    submodule.
    """
    if name not in places:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = importlib.import_module(f"{package}.{places[name]}")
    value = module if places[name] == name else getattr(module, name)
    setattr(sys.modules[package], name, value)
    return value


def load_on_first_use(package: str, places: dict[str, str]) -> None:
    """Give `package` the attributes in `places`, and list them in its `dir()`."""
    members = vars(sys.modules[package])
    members["__getattr__"] = lambda name: _load(package, places, name)
    members["__dir__"] = lambda: [*{*members, *places}]
