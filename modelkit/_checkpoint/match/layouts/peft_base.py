"""Whether new base weights may be loaded under an adapter of PEFT's that stays as it is.

Many adapters are computed from the base weights when they are added, or change them, as DoRA and
PiSSA do. Only those that are known to do neither are allowed.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.match.layouts.peft_config import as_saved, differences
from modelkit._checkpoint.memory import place_of
from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage

# The kinds of adapter that use only the shapes of the base weights -> the options that can be set
# without changing that. Any other option must have its default, or be one that peft_config.py
# treats as harmless. Each row has a test.
_SIZES = {"r", "rank_pattern", "alpha_pattern"}
_INDEPENDENT = {
    "LORA": {*_SIZES, "lora_alpha", "use_rslora", "lora_bias", "init_lora_weights"},
    "LOHA": {*_SIZES, "alpha", "use_effective_conv2d", "init_weights"},
    "LOKR": {*_SIZES, "alpha", "use_effective_conv2d", "init_weights", "decompose_both"},
    "IA3": {"init_ia3_weights"},
    "VERA": {"r", "d_initial", "projection_prng_key", "save_projection", "init_weights"},
}
_RANDOM_STARTS = (True, False, "gaussian", "orthogonal")


def adapters_of(modules: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each adapter, at any depth: the prefix of its model's keys, its name and its config."""
    for path, module in modules.items():
        # Other modules may answer getattr with the attribute of the model inside them.
        is_peft_model = is_a(module, "peft", "PeftModel")
        configs = module.peft_config if is_peft_model else vars(module).get("peft_config", {})
        for name, config in configs.items():
            yield f"{path}." if path else "", name, config


def dependence_on(
    loaded: set[str],
    modules: Mapping[str, nn.Module],
    values: Mapping[str, Any],
    apart_from: str | None,
) -> str | None:
    """Say why loading the keys in `loaded` could invalidate an adapter, or return None.

    That is so if the adapter is not loaded itself, and may have been computed or copied from the
    base weights that are replaced. The adapter named `apart_from` is not checked.
    """
    # A tied weight is also loaded under its other names.
    places = {place_of(values.get(key)) or key for key in loaded}
    changed = {key for key, value in values.items() if (place_of(value) or key) in places}
    for prefix, name, config in adapters_of(modules):
        keys = {key for key in values if key.startswith(prefix)}
        written = keys & changed
        if name == apart_from or written == keys:
            continue
        if any(_belongs_to(name, key, modules) for key in written):
            continue
        # An adapter that wraps no layers, such as a prompt, may depend on any weight.
        wrapped = {key for key in keys if ".base_layer." in key} or keys
        if written & wrapped and (option := _option_that_uses_base(config)):
            return f"With {option}, the adapter {name!r} may depend on the old base weights"
        for layer, is_copied, _ in (key.partition(".original_module.") for key in sorted(written)):
            if is_copied and f"{layer}.modules_to_save.{name}" in modules:
                return f"The adapter {name!r} holds a copy of the old weights of {layer}"
    return None


def _belongs_to(adapter: str, key: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether `key` is one of this adapter's weights.

    PEFT's modules keep those in dicts under the adapter's name, as in lora_A.default.
    """
    for container, _, name in (path.rpartition(".") for path in lineage(key)):
        owner, _, attribute = container.rpartition(".")
        holds_base = attribute in ("", "base_model", "model", "base_layer", "original_module")
        if name == adapter and not holds_base and is_a(modules.get(owner), "peft"):
            return True
    return False


def _option_that_uses_base(config: Any) -> str | None:
    allowed = _INDEPENDENT.get(kind := config.peft_type.value)
    if allowed is None:
        return f"peft_type={kind!r}"
    if (start := getattr(config, "init_lora_weights", True)) not in _RANDOM_STARTS:
        return f"init_lora_weights={start!r}"
    changed = differences(config, as_saved({}, config))
    return next((f"{name}={value!r}" for name, value, _ in changed if name not in allowed), None)
