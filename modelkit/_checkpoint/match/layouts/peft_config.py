"""The options of a PEFT adapter that change what its weights mean, and leave no trace in them."""

import copy
import dataclasses
import json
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


def base_rewrite(init: object) -> str | None:
    """The method by which this value of `init_lora_weights` changes the base weights, if any."""
    return next((name for name in _REWRITES if str(init).lower().startswith(name)), None)


def as_saved(stored: Mapping[str, Any], config: Any) -> Any:
    """A config of the kind of the model's, with the options that an adapter's files give.

    An option that they lack did not exist yet, and so has its default.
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


def differences(saved: Any, config: Any) -> list[str]:
    """Where two configs disagree, in words."""
    # As PEFT would write them, so that tuples, enums and nested configs compare equal.
    theirs, ours = (json.loads(json.dumps(c.to_dict(), default=list)) for c in (saved, config))
    return [
        f"{option}={theirs[option]!r}, but the model's has {ours[option]!r}"
        for option in theirs
        if option in ours and _effect(option, theirs[option]) != _effect(option, ours[option])
    ]


def _effect(option: str, value: Any) -> Any:
    if option == "init_lora_weights":
        return base_rewrite(value)
    if option in _HARMLESS or "dropout" in option or option.startswith("init_"):
        return None
    # Versions of PEFT differ in whether "unset" is None, False or empty.
    return value or None
