"""The weights that a model says are float32 on purpose, even when the rest of it is half."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn

from modelkit._modules.classes import is_a
from modelkit._torch.graphs import called_not_traced


class Declaration(NamedTuple):
    """One entry of a module's list of float32 weights."""

    prefix: str
    """How the names below that module start."""
    library: str
    """The library whose rules of matching apply, or "" for a class of the user's own."""
    pattern: str


def declared_float32(
    path: str, module: nn.Module, dtype: torch.dtype | None = None
) -> list[Declaration]:
    """What `module`, at `path`, keeps in float32 if it is cast to `dtype`, or to either half."""
    strict = _listed(path, module, "_keep_in_fp32_modules_strict")
    # transformers applies the other list to float16 alone.
    if dtype == torch.bfloat16 and is_a(module, "transformers"):
        return strict
    return _listed(path, module, "_keep_in_fp32_modules") + strict


def declared_adapters(path: str, module: nn.Module) -> list[Declaration]:
    """The children in which a layer of PEFT's holds its adapter's weights."""
    return _listed(path, module, "adapter_layer_names")


def _listed(path: str, module: nn.Module, attribute: str) -> list[Declaration]:
    # Not getattr, because a wrapper forwards attributes to the model inside it.
    patterns = module.__dict__.get(attribute) or getattr(type(module), attribute, None)
    if isinstance(patterns, str):
        patterns = [patterns]
    if not isinstance(patterns, (list, tuple, set, frozenset)):
        return []
    libraries = [name for name in ("transformers", "diffusers") if is_a(module, name)]
    library = libraries[0] if libraries else ""
    return [Declaration(f"{path}." if path else "", library, pattern) for pattern in patterns]


def is_declared(name: str, declarations: list[Declaration]) -> bool:
    """Whether an entry covers this name. A module's name has to end in a dot."""
    for prefix, library, pattern in declarations:
        rest = name[len(prefix) :]
        if name.startswith(prefix) and rest and _covers(library, pattern, rest):
            return True
    return False


@called_not_traced
def _covers(library: str, pattern: str, name: str) -> bool:
    """transformers looks for a pattern anywhere in a name. The others compare whole parts."""
    if library == "transformers":
        return re.search(pattern.replace("*", ".*"), name) is not None
    if library == "diffusers":
        return pattern in name.split(".")
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
