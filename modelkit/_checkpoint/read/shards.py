"""The index that lists the files of a checkpoint in several shards."""

import contextlib
import json
from pathlib import Path, PureWindowsPath
from typing import Any

from modelkit._checkpoint.report import CheckpointError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"Cannot read {path}: it is not valid JSON ({error}).") from None


def read_index(path: Path) -> dict[str, str]:
    """Each key -> the name of its shard."""
    index = read_json(path)
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise CheckpointError(
            f"{path} is no index of shards: it has no weight_map of keys to file names. Pass its "
            "folder, or the weights file."
        )
    return shard_of


def listed_files(listing: Path, names: list[str]) -> list[Path]:
    """The files that an index or a config names. They must be in its folder."""
    for name in names:
        # Only the name is judged: in the Hugging Face cache, every file is a link to elsewhere.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise CheckpointError(f"{listing} names a file outside its folder: {name!r}.")
    if absent := [name for name in names if not (listing.parent / name).is_file()]:
        raise CheckpointError(
            f"{listing} lists files that are not in its folder: {', '.join(absent)}. Copy or "
            "download them too."
        )
    return [listing.parent / name for name in names]


def indexed_shards(folder: Path) -> dict[str, Path]:
    """The name of each file that an index in `folder` lists -> that index."""
    found = {}
    for index in sorted(folder.glob("*.index*.json")):
        # A broken index gets its error if it is the one that is loaded.
        with contextlib.suppress(OSError, CheckpointError):
            found.update(dict.fromkeys(read_index(index).values(), index))
    return found
