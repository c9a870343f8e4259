"""Read one checkpoint file, whatever its name, without running code from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkit._checkpoint.read import safetensors_format, torch_format
from modelkit._checkpoint.read.handle import FormatError, Handle
from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._checkpoint.report import CheckpointError

# How many bytes to read to detect the format. It is this many because a zip archive begins with the
# name of its first record, which contains the name that the file was saved under.
_START = 512


class File(NamedTuple):
    handle: Handle
    content: Mapping[Any, Any]
    header: Mapping[str, str]
    """The notes that a safetensors file has beside its tensors."""


def is_checkpoint(path: Path) -> bool:
    """Whether a file begins as `torch.save` or safetensors would have written it."""
    with path.open("rb") as file:
        start = file.read(_START)
    return torch_format.begins(start) or safetensors_format.begins(start)


def read_file(handle: Handle, *, defer: bool) -> File:
    """With `defer`, tensors stay in the file until they are needed, as `Deferred` values."""
    path, start = handle.path, handle.file.read(_START)
    header: dict[str, str] = {}
    handle.file.seek(0)
    try:
        if start.startswith(b"version https://git-lfs"):
            raise FormatError("it is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if safetensors_format.begins(start):
            content, header = safetensors_format.read(handle, defer=defer)
        else:
            content = torch_format.read(handle, start, defer=defer)
    except FormatError as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from None
    except Exception as error:
        raise CheckpointError(
            f"Cannot read {path}: it is truncated or corrupted, or it is not what torch.save "
            f"writes, or safetensors ({type(error).__name__}: {error}). If it is still being "
            "saved, wait for that. Otherwise check the path, and copy or save the file again."
        ) from error
    finally:
        # If the file has changed, that is the real cause of any other error.
        handle.check_unchanged()
    if not isinstance(content, Mapping):
        name = stands_for(content)
        raise CheckpointError(
            f"{path} holds a {f'pickled {name}' if name else type(content).__name__}, not a "
            f"mapping of names to tensors. {torch_format.SAVE_WEIGHTS_ALONE}"
        )
    return File(handle, content, header)
