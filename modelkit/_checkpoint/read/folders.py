"""Find the weights in a folder that some library saved."""

import contextlib
import re
from collections import defaultdict
from pathlib import Path

from modelkit._checkpoint.read.shards import indexed_shards, listed_files, read_json
from modelkit._checkpoint.report import CheckpointError

# The names that save_pretrained gives. An index has its variant before or after ".index".
_PRETRAINED = re.compile(
    r"(?P<stem>model|pytorch_model|diffusion_pytorch_model|adapter_model)"
    r"(?:\.(?P<variant>[^.]+))?\.(?P<format>safetensors|bin)"
    r"(?:(?:\.(?P<before>[^.]+))?\.index(?:\.(?P<after>[^.]+))?\.json)?"
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
# What transformers' Trainer and accelerate save beside the weights.
_TRAINING_STATE = re.compile(
    r"optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict|custom_checkpoint"
)
# How many folders down to look. Lightning saves to lightning_logs/version_0/checkpoints.
_DEPTH = 3


class FolderError(CheckpointError, IsADirectoryError):
    """A folder does not single out one checkpoint. Callers may catch either base."""


def find_weights(folder: Path) -> Path:
    """The one weights file or index in `folder`, or else below it."""
    found = _weights_in(folder)
    if not any(map(has_pretrained_name, found)):
        level = [folder]
        for _ in range(_DEPTH):
            level = [path for parent in level for path in _visible(parent) if path.is_dir()]
            found += [path for inner in level for path in _weights_in(inner)]
    is_pipeline = (folder / "model_index.json").exists()
    if len(found) == 1 and not is_pipeline:
        return found[0]
    if not found:
        raise FolderError(f"{folder} {_why_empty(folder)}")
    choices = dict.fromkeys(path.parent if is_pipeline else path for path in found)
    what = "is a pipeline of models" if is_pipeline else "holds several checkpoints"
    raise FolderError("\n  ".join([f"{folder} {what}. Pass one of:", *map(str, choices)]))


def has_pretrained_name(path: Path) -> bool:
    """Whether `from_pretrained` could take this file or index from its folder."""
    with contextlib.suppress(CheckpointError):
        return bool(_PRETRAINED.fullmatch(path.name)) or path.name == _named_by_config(path.parent)
    return False


def _named_by_config(folder: Path) -> str | None:
    """transformers lets a config say which file holds the weights."""
    path, option = folder / "config.json", "transformers_weights"
    # Any program may have a config.json, in any format. Without its zeros, UTF-16 reads as ASCII.
    if not path.is_file() or option.encode() not in path.read_bytes().replace(b"\0", b""):
        return None
    config = read_json(path)
    name = config.get(option) if isinstance(config, dict) else None
    return name if isinstance(name, str) else None


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _weights_in(folder: Path) -> list[Path]:
    """As in `from_pretrained`, no variant comes before a variant, and safetensors before .bin."""
    if named := _named_by_config(folder):
        return listed_files(folder / "config.json", [named])
    shards = indexed_shards(folder)
    files = [
        path
        for path in _visible(folder)
        if not (path.is_dir() or path.name in shards or _SHARD.search(path.name))
    ]
    # (is it an adapter, variant) -> format -> files
    saved: dict[tuple[bool, str], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in files:
        if name := _PRETRAINED.fullmatch(path.name):
            variant = name["variant"] or name["before"] or name["after"] or ""
            saved[name["stem"] == "adapter_model", variant][name["format"]].append(path)
    others = [
        path
        for path in files
        if path.name.lower().endswith((*_SUFFIXES, ".index.json"))
        and not (_PRETRAINED.fullmatch(path.name) or _TRAINING_STATE.match(path.name))
    ]
    # Only a config shows that save_pretrained chose the name, and that other files are no rivals.
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    standard = [
        path
        for (is_adapter, variant), formats in saved.items()
        if not (variant and (is_adapter, "") in saved)
        for path in _current(formats["safetensors"] or formats["bin"], has_config=has_config)
    ]
    return standard if standard and has_config else standard + others


def _current(paths: list[Path], *, has_config: bool) -> list[Path]:
    """Of a whole file and an index, transformers takes the file and diffusers the index."""
    preferred = [p for p in paths if (p.suffix == ".json") == p.name.startswith("diffusion")]
    return preferred if preferred and has_config else paths


def _why_empty(folder: Path) -> str:
    if any(folder.glob("*.distcp")):
        return (
            "was saved by torch.distributed.checkpoint. Make one file of it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, path)."
        )
    if any(_SHARD.search(path.name) for path in _visible(folder)):
        return "holds shards, but not the *.index.json that lists them. Copy that file too."
    return "holds no file that is named as weights are. Pass the weights file itself."
