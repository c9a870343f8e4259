"""Fit the base model's weights, or an adapter's file, to a model that PEFT has changed."""

import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._checkpoint.match.layouts import transformers
from modelkit._checkpoint.match.layouts.conversion import Conversion, Converter, ModelAndSource
from modelkit._checkpoint.match.layouts.peft_base import adapters_of, dependence_on
from modelkit._checkpoint.match.layouts.peft_config import (
    as_saved,
    differences,
    doubles_attention_output,
)
from modelkit._checkpoint.memory import computed, is_same
from modelkit._modules.classes import is_a
from modelkit._modules.patterns import PatternSet, lineage

# A class of PEFT's -> the child in which it keeps a part of the base model.
_HOLDERS = {
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "AuxiliaryTrainingWrapper": "original_module",
}
_PREFIX = "base_model.model."
# A pipeline of diffusers saves the adapters of its models in one file, each under the model's name.
_DENOISER = re.compile(r"(unet|transformer)\w*")
_WITH_PEFT = "peft.PeftModel.from_pretrained(base_model, folder, is_trainable=True)"
_EXPERT = re.compile(r"\.experts\.\d+\..*\.lora_")


class Peft:
    """What PEFT has made of one model."""

    def __init__(self, modules: Mapping[str, nn.Module], values: dict[str, Any]) -> None:
        self.modules, self.values = modules, values
        self.held = {
            _join(path, child)
            for path, module in self.modules.items()
            for cls, child in _HOLDERS.items()
            if is_a(module, "peft", cls)
        }
        """The paths that end in a name which PEFT has inserted."""
        self.root: Any = modules[""]
        self.base_modules = {self._base_name(path): module for path, module in modules.items()}
        """By the paths that they had before PEFT. Where PEFT wraps a module, this has the inner."""
        self.base_keys = {self._base_name(key): key for key in values}
        """The base model's name for each key -> the key."""
        self.adapters: list[str] = list(getattr(self.root, "peft_config", ()))

    @classmethod
    def of(cls, modules: Mapping[str, nn.Module], values: dict[str, Any]) -> "Peft | None":
        is_used = "peft" in sys.modules and any(is_a(m, "peft") for m in modules.values())
        return cls(modules, values) if is_used else None

    def convert(
        self, sides: ModelAndSource, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        result, adapter = Conversion(), None
        if sides.source.keys() - self.values.keys():
            with result.asking("peft", "match the source to the model's adapters"):
                adapter = self._as_adapter(sides, is_ignored, result)
            if adapter is None and not result.is_refused:
                result = self._base_weights(sides, converters, is_ignored)
        # An ignored name may be the source's or the model's.
        names = {key: result.moved.get(key, key) for key in sides.source if not is_ignored(key)}
        loaded = {name for name in (*names.values(), *result.made) if not is_ignored(name)}
        if why := dependence_on(loaded, self.modules, self.values, apart_from=adapter):
            result.advice.clear()
            result.refuse(
                f"{why}, and would not match the new ones. Load the base weights first, and add "
                "the adapter afterwards, as with peft.get_peft_model."
            )
        return result

    def _as_adapter(
        self, sides: ModelAndSource, is_ignored: Callable[[str], bool], result: Conversion
    ) -> str | None:
        """If the source is the file of one of the model's adapters, convert it. Returns which."""
        own = sides.source.keys() - self.values.keys() - self.base_keys.keys()
        if not own:
            return None
        saved = {adapter: self._saved_names(adapter) for adapter in self.adapters}
        for names in saved.values():
            # The file may be from before transformers 5, which gave many modules other names.
            names.update(self._old_names(own - names.keys(), names))
            names.update(self._diffusers_names(own - names.keys(), names, result))
        fitting = [adapter for adapter, names in saved.items() if not own.isdisjoint(names)]
        if not fitting and any(map(_EXPERT.search, own)):
            fitting = [name for name in saved if self._fused(name, sides).keys() & saved[name]]
        wanted = [a for a in fitting if not all(map(is_ignored, saved[a].values()))] or fitting
        if len(wanted) > 1:
            result.refuse(self._several(wanted))
        elif wanted:
            self._adapter(wanted[0], saved[wanted[0]], sides, result)
        return next(iter(wanted), None)

    def _base_name(self, key: str) -> str:
        paths = reversed([path for path in lineage(key) if path and path not in self.held])
        return ".".join(path.rpartition(".")[2] for path in paths)

    def _saved_names(self, adapter: str) -> dict[str, str]:
        """The name under which PEFT saves each of an adapter's weights -> the model's key."""
        # Prompt encoders and a few other kinds compute what they save. Only PEFT can load those.
        if self.root.peft_config[adapter].is_prompt_learning:
            return {}
        # Each kind of adapter renames its keys in its own way. To learn the names, PEFT is asked to
        # save empty tensors, which are then recognised by identity.
        blanks = {
            key: torch.empty(value.shape, device="meta")
            for key, value in self.values.items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        keys = {id(blank): key for key, blank in blanks.items()}
        saved = sys.modules["peft"].get_peft_model_state_dict(
            self.root, dict(blanks), adapter, save_embedding_layers=False
        )
        if not all(id(blank) in keys for blank in saved.values()):
            return {}
        return {
            prefix + name.removeprefix(_PREFIX): keys[id(blank)]
            for name, blank in saved.items()
            for prefix in (_PREFIX, "")
        }

    def _old_names(self, keys: set[str], names: Mapping[str, str]) -> dict[str, str]:
        """Those of `keys` that transformers renames to one of `names` -> the model's key."""
        base = self.base_modules[""]
        if not (keys and transformers.is_model(base)):
            return {}
        stripped = {key.removeprefix(_PREFIX): key for key in keys}
        readings = transformers.read_keys(base, stripped, names, is_pretrained=True)
        return {
            stripped[key]: names[reading.name]
            for key, reading in readings.items()
            if reading.name in names and reading.converter is None
        }

    def _diffusers_names(
        self, keys: set[str], names: Mapping[str, str], result: Conversion
    ) -> dict[str, str]:
        """Those of `keys` that diffusers renames to one of `names` -> the model's key."""
        if not (keys and is_a(self.base_modules[""], "diffusers", "ModelMixin")):
            return {}
        # With each key as its own value, the result tells the old name of each new one.
        renamed = sys.modules["diffusers.utils"].convert_unet_state_dict_to_peft(
            {k: k for k in keys}
        )
        by_model: dict[str, dict[str, str]] = defaultdict(dict)
        for name, key in renamed.items():
            model, _, rest = name.partition(".")
            if name in names:
                by_model[""][key] = names[name]
            elif rest in names and _DENOISER.fullmatch(model):
                by_model[model][key] = names[rest]
        if len(by_model) > 1:
            options = " or ".join(f"select={model!r}" for model in sorted(by_model))
            result.refuse(f"The source has adapters for several such models. Pass {options}.")
        return next(iter(by_model.values()), {})

    def _fused(self, adapter: str, sides: ModelAndSource) -> dict[str, Tensor]:
        """Have PEFT fuse an old file's per-expert LoRA weights, under the keys that it saves."""
        single = {key: computed(v) for key, v in sides.source.items() if _EXPERT.search(key)}
        fused = _conversions().convert_peft_adapter_state_dict_for_transformers(
            self.root, self.root.peft_config[adapter], single, adapter
        )
        # Experts that PEFT does not join stay as they are, and are reported.
        return {key: value for key, value in fused.items() if not _EXPERT.search(key)}

    def _several(self, adapters: list[str]) -> str:
        lines = ["The source is an adapter, and the model has several. To load it into one, pass:"]
        for adapter in adapters:
            others = tuple(f"*.{other}" for other in adapters if other != adapter)
            lines.append(f"  ignore={others!r} for {adapter!r}")
        return "\n".join(lines)

    def _adapter(
        self, name: str, keys: dict[str, str], sides: ModelAndSource, result: Conversion
    ) -> None:
        for key in sides.source:
            # The file may hold base weights too, such as resized embeddings.
            full = key if key in self.values else key.removeprefix(_PREFIX)
            result.moved[key] = keys.get(key, full if full in self.values else key)
            # With bias="all", PEFT saves the bias of a module in modules_to_save twice, once with
            # the adapter's name in the key. That copy is dropped if it is equal.
            twin = re.sub(r"\.modules_to_save\.[^.]+", "", key)
            if twin != key and is_same(sides.source.get(twin), sides.source[key]):
                result.used.add(key)
        result.optional = self.values.keys() - keys.values()
        single = {key for key in sides.source if _EXPERT.search(key) and key not in keys}
        fused = self._fused(name, sides) if single else {}
        if fused and fused.keys() <= keys.keys():
            result.made = {keys[key]: value for key, value in fused.items()}
            result.used |= single
        first = next((key for key in sides.source if key in keys), "")
        model = first.partition(".")[0]
        if _DENOISER.fullmatch(model) and model not in self.base_modules:
            # The other keys are for the pipeline's other models, such as its text encoder.
            result.ignored = {key for key in sides.source if not key.startswith(f"{model}.")}
        found = sides.origin.adapter_config(sides.source.get(first))
        if found:
            self._compare_configs(name, *found, result)
        stored = found[0] if found else vars(self.root.peft_config[name])
        self._check_attention(stored.get("peft_version"), {*result.moved.values()}, result)

    def _check_attention(self, version: str | None, keys: set[str], result: Conversion) -> None:
        """Refuse a MultiheadAttention's LoRA weights if the installed PEFT would misread them.

        PEFT 0.22 changed how they are scaled. `version` is the one that saved the adapter.
        """
        installed = sys.modules["peft"].__version__
        layers = (key.partition(".base_layer.out_proj.lora_B.")[0] for key in keys)
        has_one = any(is_a(self.modules.get(path), "peft", "MultiheadAttention") for path in layers)
        if has_one and doubles_attention_output(version) != doubles_attention_output(installed):
            result.refuse(
                f"The adapter was saved by PEFT {version or 'before 0.18'}, which scales LoRA on a "
                f"MultiheadAttention differently from PEFT {installed}. With PEFT 0.22 or later, "
                f"{_WITH_PEFT} converts it."
            )

    def _compare_configs(
        self, name: str, stored: Mapping[str, Any], is_from_diffusers: bool, result: Conversion
    ) -> None:
        config = self.root.peft_config[name]
        saved = as_saved(stored, config)
        if result.made:
            # Joining two projections doubles their rank and their alpha.
            _conversions().convert_peft_config_for_transformers(saved, self.base_modules[""], None)
        how = "these options in its config" if is_from_diffusers else _WITH_PEFT
        differing = [
            f"{option}={theirs!r}, but the model's has {ours!r}"
            for option, theirs, ours in differences(saved, config)
        ]
        if differing:
            result.refuse(
                f"The adapter was trained with {'; and with '.join(differing)}. Add it to a fresh "
                f"base model with {how}."
            )

    def _base_weights(
        self, sides: ModelAndSource, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        names = self.base_keys
        values = {name: self.values[key] for name, key in names.items()}
        of_base, result = Conversion(), Conversion()
        for convert in converters:
            convert(sides._replace(modules=self.base_modules, model=values), of_base)
        of_base.moved = {key: key for key in sides.source if key in names} | of_base.moved
        result.add(of_base, lambda key: key, lambda name: names.get(name, name))
        filled = {*result.moved.values(), *result.made}
        patterns = tuple(
            f"*.{adapter}"
            for adapter in dict.fromkeys(name for _, name, _ in adapters_of(self.modules))
        )
        left = [key for key in self.values.keys() - filled - {*sides.source} if not is_ignored(key)]
        if filled and any(map(PatternSet(patterns).covering, left)):
            result.advice.add(
                f"To load the base model and leave the adapter as it is, pass ignore={patterns!r}."
            )
        return result


def refuse_unmatched_adapter(sides: ModelAndSource, result: Conversion) -> None:
    """The converter for an adapter's file that no adapter of the model fits."""
    is_adapter = any(key.startswith(_PREFIX) or key == "prompt_embeddings" for key in sides.source)
    if is_adapter and (found := sides.origin.adapter_config(None)) and not found[1]:
        result.refuse(
            "The source is an adapter of PEFT's, but the model has none with its keys. Add it with "
            "peft.PeftModel.from_pretrained(base_model, folder)."
        )


def _conversions() -> Any:
    return importlib.import_module("peft.utils.transformers_weight_conversion")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
