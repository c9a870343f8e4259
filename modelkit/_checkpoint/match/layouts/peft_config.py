"""The options of a PEFT adapter that change what its weights mean, and leave no trace in them."""

import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

# These do not change the adapter's result, or else show in its keys.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "runtime_config", "megatron_core", "fan_in_fan_out", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "feedforward_modules"),
    *("corda_config", "eva_config", "loftq_config", "lora_ga_config", "astra_config"),
}
# These values of init_lora_weights move a part of each base weight into the adapter.
_REWRITES = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def doubles_attention_output(version: str | None) -> bool:
    """Whether this version of PEFT applies LoRA twice to the out_proj of a MultiheadAttention."""
    # Before 0.18, a config has no version.
    return [*map(int, re.findall(r"\d+", version or "0")[:2])] < [0, 22]


def _base_rewrite(init: object) -> str | None:
    """The method by which this value of `init_lora_weights` changes the base weights, if any."""
    return next((name for name in _REWRITES if str(init).lower().startswith(name)), None)


def as_saved(stored: Mapping[str, Any], config: Any) -> Any:
    """Return a copy of `config` with the options that were `stored` in an adapter's files.

    An option that `stored` lacks did not exist when the adapter was saved, so it gets its default.
    """
    saved = copy.copy(config)
    for option in dataclasses.fields(config):
        if option.name in stored:
            value = copy.deepcopy(stored[option.name])
        elif option.name == "peft_type":
            continue
        elif option.default_factory is not dataclasses.MISSING:
            value = option.default_factory()
        else:
            value = option.default
        setattr(saved, option.name, value)
    return saved


def differences(saved: Any, config: Any) -> list[tuple[str, Any, Any]]:
    """Each option that matters and in which two configs disagree, with its two values."""
    theirs, ours = _as_written(saved), _as_written(config)
    return [
        (option, theirs[option], ours[option])
        for option in theirs
        if option in ours and _effect(option, theirs[option]) != _effect(option, ours[option])
    ]


def _as_written(config: Any) -> dict[str, Any]:
    """As PEFT would save it, so that tuples, enums and nested configs compare equal."""
    return dict(json.loads(json.dumps(config.to_dict(), default=list)))


def _effect(option: str, value: Any) -> Any:
    if option == "init_lora_weights":
        return _base_rewrite(value)
    if option in _HARMLESS or "dropout" in option or option.startswith("init_"):
        return None
    # Versions of PEFT differ in whether "unset" is None, False or empty.
    return value or None
