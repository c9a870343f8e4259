"""Find the one checkpoint in a folder. Only a pretrained model's library may choose among more."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from modelkit._checkpoint.read.files import is_checkpoint
from modelkit._checkpoint.read.shards import indexed_shards, listed_files, read_json
from modelkit._checkpoint.report import CheckpointError

# A key that only one library writes into config.json -> the files that this library loads from a
# folder, in the order in which it tries them.
_TRANSFORMERS = ("model.safetensors", "pytorch_model.bin")
_LIBRARY_FILES = {
    "transformers_version": _TRANSFORMERS,
    "architectures": _TRANSFORMERS,
    "_diffusers_version": ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    # timm
    "pretrained_cfg": ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"),
}
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The same names with a variant such as fp16, or as an index.
_PRETRAINED_NAME = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(\.[^.]+)?\.(safetensors|bin)"
    r"((\.[^.]+)?\.index(\.[^.]+)?\.json)?"
)
_INDEX = re.compile(r".*\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r".*-\d{5}-of-\d{5}\..*")
# A file with one of these counts whatever its first bytes, since it may be half written.
_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".pth.tar", ".pt.tar", ".ckpt")
# What transformers' Trainer and accelerate save beside the weights.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|dl_state_dict"
    r"|custom_checkpoint)(_\d+)?\.(bin|pt|pth|pkl)"
)
_SHOWN = 40


def find_weights(folder: Path) -> Path:
    """The weights file or the index that `folder` stands for."""
    found = list(islice(_checkpoints_in(folder, set()), _SHOWN + 1))
    if (folder / "model_index.json").exists() and found:
        models = list(dict.fromkeys(path.parent for path in found))
        raise _choose_one(f"{folder} is a pipeline of models", models)
    if not found:
        raise CheckpointError(
            f"{folder} holds no file that torch.save or safetensors wrote. Check the path."
        )
    if all(_SHARD.fullmatch(path.name) for path in found):
        raise CheckpointError(
            f"{folder} holds shards, but not the *.index.json that lists them. Copy that file too."
        )
    if len(found) > 1:
        # If an index is not valid JSON, its shards look like separate checkpoints. Raise the error
        # about the index instead, since that is the real cause.
        for index in (path for path in found if _INDEX.fullmatch(path.name)):
            read_json(index)
        raise _choose_one(f"{folder} holds several checkpoints{_about_config(folder)}", found)
    if found[0].is_dir():
        raise CheckpointError(
            f"{found[0]} was saved by torch.distributed.checkpoint. Make one file of it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, path)."
        )
    return found[0]


def has_pretrained_name(path: Path) -> bool:
    """Whether `from_pretrained` could take this file or index from its folder."""
    named = _config(path.parent).get("transformers_weights")
    return path.name == named or bool(_PRETRAINED_NAME.fullmatch(path.name))


def _choose_one(why: str, paths: list[Path]) -> CheckpointError:
    lines = [*map(str, paths[:_SHOWN]), *(["and more"] if len(paths) > _SHOWN else [])]
    return CheckpointError("\n  ".join([f"{why}. Pass one of:", *lines]))


def _about_config(folder: Path) -> str:
    if (folder / "config.json").is_file() and not _config(folder):
        return ", and its config.json is empty or not valid JSON"
    return ""


def _checkpoints_in(folder: Path, seen: set[str]) -> Iterator[Path]:
    """Yield the checkpoints in `folder`, at any depth.

    `seen` has the resolved paths so far, so that a symbolic link and its target count once.
    """
    if chosen := _chosen_by_library(folder):
        yield from chosen
        return
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if any(path.suffix == ".distcp" for path in paths):
        yield folder
        return
    shards = indexed_shards(folder)
    files = (path for path in paths if path.name not in shards and _is_candidate(path))
    for path in (*files, *filter(Path.is_dir, paths)):
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield from _checkpoints_in(path, seen) if path.is_dir() else [path]


def _is_candidate(path: Path) -> bool:
    if not path.is_file() or _TRAINING_STATE.fullmatch(path.name):
        return False
    is_named = path.name.lower().endswith(_SUFFIXES) or _INDEX.fullmatch(path.name)
    return bool(is_named) or (os.access(path, os.R_OK) and is_checkpoint(path))


def _chosen_by_library(folder: Path) -> list[Path]:
    """What the library that saved a pretrained model or an adapter would load from its folder."""
    config = _config(folder)
    if isinstance(named := config.get("transformers_weights"), str):
        return listed_files(folder / "config.json", [named])
    orders = [names for key, names in _LIBRARY_FILES.items() if key in config][:1]
    orders += [_PEFT_FILES] if (folder / "adapter_config.json").is_file() else []
    return [path for names in orders for path in _first_present(folder, names)]


def _first_present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    for name in names:
        # If both the whole file and an index are there, one is left from an older save. The
        # libraries cannot tell which, so both are returned.
        if found := [p for p in (folder / name, folder / f"{name}.index.json") if p.is_file()]:
            return found
    return []


def _config(folder: Path) -> dict[str, Any]:
    """Read the folder's config.json, or return {} if it is missing or no JSON object.

    That is no error, because any program may have written a file of that name.
    """
    path = folder / "config.json"
    try:
        config = read_json(path) if path.is_file() else None
    except CheckpointError:
        return {}
    return config if isinstance(config, dict) else {}
