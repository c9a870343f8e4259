"""Read one checkpoint file, whatever its name, without running code from it."""

import importlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch.serialization import MAGIC_NUMBER

from modelkit._checkpoint.memory import pieces, tensors_in
from modelkit._checkpoint.read import stand_ins
from modelkit._checkpoint.read.checksums import damaged_record, is_compressed
from modelkit._checkpoint.report import CheckpointError

# A file is judged by its first bytes, as torch does. zipfile.is_zipfile searches the end of a file,
# where one in torch's old format has the bytes of a tensor.
_ZIP = b"PK\x03\x04"
_BROKEN = (
    "it is truncated, or it is not what torch.save writes, or safetensors. Check the path, and "
    "copy or save the file again."
)
_WEIGHTS_ALONE = "Save the weights alone, with torch.save(modelkit.state_dict(model), path)."


class File(NamedTuple):
    path: Path
    content: Mapping[Any, Any]
    header: Mapping[str, str]
    """The notes that a safetensors file has beside its tensors."""
    is_zip: bool
    is_mapped: bool
    """Whether a tensor takes memory only once it is used."""
    stamp: tuple[int, ...]

    def read_again(self) -> Mapping[Any, Any]:
        """The same content, from a new mapping."""
        content = read_file(self.path).content
        self._check_unchanged()
        return content

    def verify(self, values: list[Any]) -> None:
        """Refuse the file if its checksums show damage to `values`, or to what describes them."""
        if not self.is_zip:
            return
        held = [pieces(tensor) for tensor in tensors_in(values)]
        addresses = {p.untyped_storage().data_ptr() for parts in held for p in parts if p.numel()}
        # Quantised and sparse tensors do not show where they lie. Then the whole file is checked.
        if record := damaged_record(self.path, addresses if self.is_mapped and all(held) else None):
            self._check_unchanged()
            raise CheckpointError(
                f"{self.path} is damaged: its record {record} does not have the checksum that it "
                "was saved with. Nothing was loaded. Copy or download the file again."
            )

    def _check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise CheckpointError(
                f"{self.path} was written to while it was being loaded. Try again."
            )


def read_file(path: Path) -> File:
    # Opening it here leaves a missing or unreadable file to Python's own errors.
    with path.open("rb") as file:
        stamp, start = _stamp(path), file.read(64)
    safetensors = _import_safetensors(path) if _is_safetensors(start) else None
    is_zip = not safetensors and start.startswith(_ZIP)
    header: dict[str, str] = {}
    try:
        if safetensors:
            content, is_mapped = safetensors.load_file(path), True
            with safetensors.safe_open(path, "pt") as opened:
                header = opened.metadata() or {}
        else:
            is_mapped = is_zip and _can_be_mapped(path)
            content = stand_ins.load(path, is_zip=is_zip, is_mapped=is_mapped)
    except Exception as error:
        # torch's own message advises weights_only=False, even for a file that is merely broken.
        raise CheckpointError(f"Cannot read {path}: {_explain(path, start, error)}") from None
    if not isinstance(content, Mapping):
        name = stand_ins.stands_for(content)
        raise CheckpointError(
            f"{path} holds a {f'pickled {name}' if name else type(content).__name__}, not a "
            f"mapping of names to tensors. {_WEIGHTS_ALONE}"
        )
    return File(path, content, header, is_zip, is_mapped, stamp)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _can_be_mapped(path: Path) -> bool:
    """torch maps only what it opens by a path, and hands a path with this suffix to safetensors.

    It would also map compressed bytes, and take them for a tensor's.
    """
    with zipfile.ZipFile(path) as archive:
        return path.suffix != ".safetensors" and not is_compressed(archive)


def _is_safetensors(start: bytes) -> bool:
    """The format begins with the length of a JSON header, as eight bytes, and then that header."""
    return start[4:9] == b"\0\0\0\0{"


def _import_safetensors(path: Path) -> Any:
    try:
        return importlib.import_module("safetensors.torch")
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs the safetensors package: pip install 'safetensors[torch]'."
        ) from error


def _explain(path: Path, start: bytes, error: Exception) -> str:
    """The wording of torch's error only chooses our words. tests/torch_internals pins it."""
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
    ends_early = isinstance(error, (EOFError, IndexError)) or re.search("EOF|unpack", text)
    if ends_early and not start.startswith(_ZIP):
        return _BROKEN
    reason = re.split(r"WeightsUnpickler error:\s*", text)[-1].partition("\n")[0]
    return f"torch's safe reader stopped with {type(error).__name__}: {reason}"


def _pickle_in(path: Path, start: bytes) -> bytes | None:
    """How the pickle begins, if `torch.save` wrote the file and it is whole."""
    if not start.startswith(_ZIP):
        spellings = MAGIC_NUMBER.to_bytes(10, "little"), str(MAGIC_NUMBER).encode()
        return start if any(magic in start for magic in spellings) else None
    try:
        return stand_ins.pickle_of_archive(path)[:2]
    except (zipfile.BadZipFile, StopIteration):
        return None
