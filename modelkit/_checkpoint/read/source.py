"""What the user passed as the source, read into one mapping: itself, a file, an index, a folder."""

import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from modelkit._checkpoint.read.files import File, read_file
from modelkit._checkpoint.read.folders import find_weights, has_pretrained_name
from modelkit._checkpoint.read.shards import listed_files, read_index, read_json
from modelkit._checkpoint.report import CheckpointError
from modelkit._torch.modules import set_metadata, stored_metadata


class Source:
    def __init__(self, given: object, extra_files: Iterable[str] = ()) -> None:
        """`extra_files` name further weights that a folder from `save_pretrained` may hold."""
        self.label = "source"
        self.path: Path | None = None
        """The file or index that is read."""
        self.has_config = self.is_pretrained = False
        """Whether a config lies beside it, and whether `from_pretrained` could take the two."""
        self.files: list[File] = []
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
        is_index = self.path.suffix.lower() == ".json"
        self.content = self._read_shards(self.path) if is_index else self._read(self.path)
        for name in extra_files if self.is_pretrained else ():
            if (extra := self.path.with_name(name)).is_file():
                self.content = {**self.content, **self._read(extra)}

    def verify(self, values: Iterable[Any]) -> None:
        """Refuse a file in which one of `values` is damaged, if it has checksums."""
        wanted = {id(value): value for value in values}
        for file in self.files:
            own = (value for value in file.content.values() if id(value) in wanted)
            file.verify(list(wanted.values() if len(self.files) == 1 else own))

    def adapter_config(self, weight: object) -> tuple[dict[str, Any], bool] | None:
        """The config of the adapter that `weight` belongs to, and whether diffusers saved it."""
        for file in self.files:
            if text := file.header.get("lora_adapter_metadata"):
                try:
                    config = dict(json.loads(text))
                except (ValueError, TypeError):
                    raise CheckpointError(
                        f"Cannot read {file.path}: the adapter's config in its header is no JSON "
                        "object. Copy or save the file again."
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

    def _read(self, path: Path) -> Mapping[Any, Any]:
        self.files.append(read_file(path))
        return self.files[-1].content

    def _read_shards(self, index: Path) -> Mapping[Any, Any]:
        shard_of = read_index(index)
        names = list(dict.fromkeys(shard_of.values()))
        shards = dict(zip(names, map(self._read, listed_files(index, names)), strict=True))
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
