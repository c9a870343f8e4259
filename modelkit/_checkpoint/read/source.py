"""What the user passed as the source, read into one mapping: itself, a file, an index, a folder."""

import json
import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from modelkit._checkpoint.match.entries import entries
from modelkit._checkpoint.read.files import is_mapped, read_file
from modelkit._checkpoint.read.folders import find_weights
from modelkit._checkpoint.report import CheckpointError
from modelkit._torch.modules import (
    set_metadata,
    stored_metadata,
)

# `stream` keeps about this share of the weights mapped at a time, and at least this many bytes.
_WINDOW_SHARE, _WINDOW_BYTES = 1 / 16, 2**23


class Source:
    def __init__(self, given: object) -> None:
        self.label = "source"
        self.folder: Path | None = None
        """Where the configuration files that belong to the weights would be."""
        self.path: Path | None = None
        """The file or index that is read."""
        self._files: dict[Path, tuple[Mapping[Any, Any], tuple[int, ...]]] = {}
        self.content: Mapping[Any, Any]
        if isinstance(given, (str, os.PathLike)):
            path = Path(given)
            self.label = os.fspath(given)
            if path.is_dir():
                path = find_weights(path)
                self.label = str(path)
            self.folder, self.path = path.parent, path
            is_index = path.suffix.lower() == ".json"
            self.content = self._read_shards(path) if is_index else self._read(path)
        elif isinstance(given, Mapping):
            self.content = given
        else:
            raise TypeError(
                f"source must be a mapping or a path, but got {type(given).__name__}. To copy "
                "from another model, pass modelkit.state_dict(model)."
            )

    def stream(self, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """`values.items()` in any order, with little of the files in memory at any time.

        The pages of a mapped file count as the process's memory until the whole mapping goes. So
        the tensors come from further mappings, each of which is dropped after a few of them.
        """
        places = {
            id(tensor): (path, index)
            for path, (content, _) in self._files.items()
            if is_mapped(path)
            for index, tensor in enumerate(_tensors_in(content))
        }
        by_file: dict[Path, list[str]] = defaultdict(list)
        for name, value in values.items():
            if id(value) in places:
                by_file[places[id(value)][0]].append(name)
            else:
                yield name, value
        sizes = {name: values[name].nbytes for names in by_file.values() for name in names}
        window = max(sum(sizes.values()) * _WINDOW_SHARE, _WINDOW_BYTES)
        for path, names in by_file.items():
            room = 0.0
            # Load the largest tensors first, while most of the model has no memory yet. That lowers
            # the peak.
            for name in sorted(names, key=lambda name: -sizes[name]):
                if room <= 0:
                    tensors, room = self._read_again(path), window
                room -= sizes[name]
                yield name, tensors[places[id(values[name])][1]]

    def _read(self, path: Path) -> Mapping[Any, Any]:
        stamp = _stamp(path)
        self._files[path] = read_file(path), stamp
        return self._files[path][0]

    def _read_again(self, path: Path) -> list[Tensor]:
        content = read_file(path)
        if _stamp(path) != self._files[path][1]:
            raise CheckpointError(f"{path} was written to while it was being loaded. Try again.")
        return _tensors_in(content)

    def _read_shards(self, index: Path) -> Mapping[Any, Any]:
        shard_of = _read_index(index)
        names = list(dict.fromkeys(shard_of.values()))
        for name in names:
            # Only the name is judged: in the Hugging Face cache, every file is a link to elsewhere.
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise CheckpointError(f"{index} names a shard outside its folder: {name!r}.")
        if absent := [name for name in names if not (index.parent / name).is_file()]:
            raise CheckpointError(
                f"{index} lists shards that are not in its folder: {', '.join(absent)}. Copy or "
                "download them too."
            )
        shards = {name: self._read(index.parent / name) for name in names}
        content: OrderedDict[Any, Any] = OrderedDict()
        for key, name in shard_of.items():
            if key not in shards[name]:
                raise CheckpointError(
                    f"{index} says that {key} is in {name}, which lacks it. The files are not of "
                    "one save: copy or download them again."
                )
            content[key] = shards[name][key]
        for shard in shards.values():
            # What the index leaves out is loaded or reported like any other key.
            content.update((key, value) for key, value in shard.items() if key not in shard_of)
            if (metadata := stored_metadata(shard)) is not None:
                set_metadata(content, {**(stored_metadata(content) or {}), **metadata})
        return content


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"Cannot read {path}: it is not valid JSON ({error}).") from None


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path)
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise CheckpointError(
            f"{path} is no index of shards: it has no weight_map of keys to file names. Pass its "
            "folder, or the weights file."
        )
    return shard_of


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tensors_in(content: Mapping[Any, Any]) -> list[Tensor]:
    """The dense tensors of a file, in an order that is the same for each read."""
    values = (value for entry in entries(content) for value in entry.values.values())
    return [value for value in values if type(value) is Tensor and not value.is_sparse]
