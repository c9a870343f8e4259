"""Read a checkpoint file without running code from it."""

import importlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from modelkit._checkpoint.report import CheckpointError


def read(path: Path) -> Mapping[Any, Any]:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Pass the weights file in it. For weights that are split over "
            "several files, use the loader of the library that saved them."
        )
    # Opening it here leaves a missing or unreadable file to Python's own errors.
    with path.open("rb") as file:
        start = file.read(64)
    load = _safetensors_loader(path) if path.suffix == ".safetensors" else _load_pickle
    try:
        content = load(path)
    except Exception as error:
        raise CheckpointError(f"Cannot read {path}: {_explain(error, start)}") from error
    if not isinstance(content, Mapping):
        raise CheckpointError(
            f"{path} holds a {type(content).__name__}, not a mapping of names to tensors. "
            "Save with torch.save(modelkit.state_dict(model), path)."
        )
    return content


def _load_pickle(path: Path) -> object:
    # Mapping the file keeps an optimiser's state, which is never touched, out of memory.
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _safetensors_loader(path: Path) -> Any:
    try:
        return importlib.import_module("safetensors.torch").load_file
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs the safetensors package: pip install 'safetensors[torch]'."
        ) from error


def _explain(error: Exception, start: bytes) -> str:
    # torch's own messages advise weights_only=False even for a file that is merely broken.
    _, is_object, rest = str(error).partition("GLOBAL ")
    if is_object and start.startswith((b"PK", b"\x80")):
        return (
            f"it holds a pickled {rest.split()[0]}, and loading that could run code. If you trust "
            "the file, pass torch.load(path, weights_only=False) instead of the path."
        )
    if "TorchScript" in str(error):
        return "it is a TorchScript archive. Pass torch.jit.load(path).state_dict() instead."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights. Run `git lfs pull`."
    return (
        "it is truncated, or it is not what torch.save writes (or safetensors, if its name ends "
        "in .safetensors). Check the path, and copy or save the file again."
    )
