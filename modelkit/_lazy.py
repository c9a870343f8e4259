"""Import a subpackage when it is first used as an attribute, as in `modelkit.amp.optimize`."""

import importlib
from collections.abc import Callable
from types import ModuleType


def subpackages(package: str, *names: str) -> Callable[[str], ModuleType]:
    """The module-level `__getattr__` for `package`."""

    def __getattr__(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return __getattr__
