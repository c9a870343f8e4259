"""Read one checkpoint file, whatever its name, without running code from it."""

import importlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.serialization import MAGIC_NUMBER

from modelkit._checkpoint.read import stand_ins
from modelkit._checkpoint.report import CheckpointError

_BROKEN = (
    "it is truncated, or it is not what torch.save writes, or safetensors. Check the path, and "
    "copy or save the file again."
)
_WEIGHTS_ALONE = "Save the weights alone, with torch.save(modelkit.state_dict(model), path)."


def read_file(path: Path) -> Mapping[Any, Any]:
    start = _start_of(path)
    load = _safetensors_loader(path) if _is_safetensors(start) else stand_ins.load
    try:
        content = load(path)
    except Exception as error:
        # torch's own message advises weights_only=False, even for a file that is merely broken.
        raise CheckpointError(f"Cannot read {path}: {_explain(path, start, error)}") from None
    if not isinstance(content, Mapping):
        name = stand_ins.stands_for(content)
        raise CheckpointError(
            f"{path} holds a {f'pickled {name}' if name else type(content).__name__}, not a "
            f"mapping of names to tensors. {_WEIGHTS_ALONE}"
        )
    return content


def is_mapped(path: Path) -> bool:
    """Whether `read_file` maps the file, so that a tensor takes memory only once it is used."""
    return _is_safetensors(_start_of(path)) or zipfile.is_zipfile(path)


def _start_of(path: Path) -> bytes:
    # Opening it here leaves a missing or unreadable file to Python's own errors.
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    """The format begins with the length of a JSON header, as eight bytes, and then that header."""
    return start[4:9] == b"\0\0\0\0{"


def _safetensors_loader(path: Path) -> Any:
    try:
        return importlib.import_module("safetensors.torch").load_file
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs the safetensors package: pip install 'safetensors[torch]'."
        ) from error


def _explain(path: Path, start: bytes, error: Exception) -> str:
    text = str(error)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights. Run `git lfs pull`."
    if _is_safetensors(start):
        is_short = re.search("incomplete|too ?small|header ?length", text, re.IGNORECASE)
        return _BROKEN if is_short else f"safetensors says: {text}"
    if "torchscript" in text.lower():
        return "it is a TorchScript archive. Pass torch.jit.load(path).state_dict() instead."
    pickled = _pickle_in(path, start)
    if pickled is None:
        return _BROKEN
    if pickled[:2] != b"\x80\x02":
        protocol = pickled[1] if pickled[:1] == b"\x80" else "0 or 1"
        return (
            f"it was saved with pickle_protocol={protocol}, which torch's safe reader does not "
            "support. Save it again without that argument."
        )
    if blocked := re.search(r"GLOBAL (\S+) whose module", text):
        return (
            f"it names {blocked[1]}, which could run code, and torch's safe reader takes no file "
            f"that does. {_WEIGHTS_ALONE}"
        )
    if "persistent_load of storage" in text:
        return (
            "it holds a pickled module in the format from before torch 1.6, which torch's safe "
            f"reader cannot skip. {_WEIGHTS_ALONE}"
        )
    # A zip archive has its directory at the end, so one that opens is whole.
    ends_early = isinstance(error, (EOFError, IndexError)) or re.search("EOF|unpack", text)
    if ends_early and not zipfile.is_zipfile(path):
        return _BROKEN
    reason = re.split(r"WeightsUnpickler error:\s*", text)[-1].partition("\n")[0]
    return f"torch's safe reader stopped with {type(error).__name__}: {reason}"


def _pickle_in(path: Path, start: bytes) -> bytes | None:
    """How the pickle begins, if `torch.save` wrote the file."""
    if not zipfile.is_zipfile(path):
        spellings = MAGIC_NUMBER.to_bytes(10, "little"), str(MAGIC_NUMBER).encode()
        return start if any(magic in start for magic in spellings) else None
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] == "data.pkl":
                with archive.open(name) as file:
                    return file.read(2)
    return None
