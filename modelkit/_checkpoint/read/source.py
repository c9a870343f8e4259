"""Read the `source` argument (a mapping, a file, an index or a folder) into one mapping."""

import contextlib
import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from modelkit._checkpoint.read.files import File, read_file
from modelkit._checkpoint.read.folders import find_weights, has_pretrained_name
from modelkit._checkpoint.read.handle import Handle
from modelkit._checkpoint.read.shards import listed_files, read_index, read_json
from modelkit._checkpoint.report import CheckpointError
from modelkit._torch.modules import set_metadata, stored_metadata


class Source:
    def __init__(
        self, given: object, files: contextlib.ExitStack, extra_files: Iterable[str], *, defer: bool
    ) -> None:
        """Read and check `given`. The files stay open until `files` is closed.

        `extra_files` name further weights that a folder from `save_pretrained` may hold. With
        `defer`, even a single file's tensors are not kept in memory. Those of shards never are.
        """
        self.label = "source"
        self.path: Path | None = None
        """The file or index that is read."""
        self.has_config = self.is_pretrained = False
        """Whether a config lies beside it, and whether `from_pretrained` could take the two."""
        self.files: list[File] = []
        self.is_sharded = False
        self.content: Mapping[Any, Any]
        if isinstance(given, Mapping):
            self.content = given
            return
        if not isinstance(given, (str, os.PathLike)):
            raise TypeError(
                f"source must be a mapping or a path, but got {type(given).__name__}. To copy "
                "from another model, pass modelkit.state_dict(model)."
            )
        self.path, self.label = Path(given), os.fspath(given)
        if self.path.is_dir():
            self.path = find_weights(self.path)
            self.label = str(self.path)
        self.has_config = self.path.with_name("config.json").is_file()
        self.is_pretrained = self.has_config and has_pretrained_name(self.path)
        self.is_sharded = self.path.suffix.lower() == ".json"
        shard_of = read_index(self.path) if self.is_sharded else {}
        names = list(dict.fromkeys(shard_of.values()))
        paths = listed_files(self.path, names) if self.is_sharded else [self.path]
        extras = map(self.path.with_name, extra_files if self.is_pretrained else ())
        # Open all before reading any, so that they are as near to one moment as can be.
        handles = []
        for path in (*paths, *filter(Path.is_file, extras)):
            handles.append(Handle(path))
            files.callback(handles[-1].file.close)
        self.files = [read_file(handle, defer=defer or self.is_sharded) for handle in handles]
        contents = [file.content for file in self.files]
        shards = dict(zip(names, contents, strict=False))
        self.content = _joined(self.path, shard_of, shards) if self.is_sharded else contents[0]
        for extra in contents[len(paths) :]:
            self.content = {**self.content, **extra}

    def check_files_unchanged(self) -> None:
        """Raise if one of several files has changed, since they may then be of different saves."""
        for file in self.files if len(self.files) > 1 else ():
            file.handle.check_unchanged()
            file.handle.check_not_replaced()

    def adapter_config(self, weight: object) -> tuple[dict[str, Any], bool] | None:
        """The config of the adapter that `weight` belongs to, and whether diffusers saved it."""
        for file in self.files:
            if text := file.header.get("lora_adapter_metadata"):
                try:
                    config = dict(json.loads(text))
                except (ValueError, TypeError):
                    raise CheckpointError(
                        f"Cannot read {file.handle.path}: the adapter's config in its header is no "
                        "JSON object. Copy or save the file again."
                    ) from None
                # A pipeline puts a model's name, such as "unet", before its keys and its options.
                key = next((key for key, value in file.content.items() if value is weight), "")
                model = f"{key.partition('.')[0]}."
                own = {k.removeprefix(model): v for k, v in config.items() if k.startswith(model)}
                config = own or {k: v for k, v in config.items() if "." not in k}
                return (config, True) if config else None
        if (
            self.path is not None
            and (beside := self.path.with_name("adapter_config.json")).is_file()
        ):
            return read_json(beside), False
        return None


def _joined(
    index: Path, shard_of: Mapping[str, str], shards: Mapping[str, Mapping[Any, Any]]
) -> Mapping[Any, Any]:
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
