"""Fit the base model's weights, or an adapter's file, to a model that PEFT has changed."""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._checkpoint.match.layouts import transformers
from modelkit._checkpoint.match.layouts.conversion import Conversion, Converter, Layout
from modelkit._checkpoint.match.layouts.peft_config import as_saved, base_rewrite, differences
from modelkit._checkpoint.memory import is_same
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
        """By the base model's paths. A holder comes before what it holds, and is replaced by it."""
        self.base_keys = {self._base_name(key): key for key in values}
        """The base model's name for each key -> the key."""
        self.adapters: list[str] = list(getattr(self.root, "peft_config", ()))

    @classmethod
    def of(cls, modules: Mapping[str, nn.Module], values: dict[str, Any]) -> "Peft | None":
        is_used = "peft" in sys.modules and any(is_a(m, "peft") for m in modules.values())
        return cls(modules, values) if is_used else None

    def convert(
        self, layout: Layout, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        result = Conversion()
        foreign = [key for key in layout.source if key not in self.values]
        if not foreign:
            return result
        own = {key for key in foreign if key not in self.base_keys}
        saved = {adapter: self._saved_names(adapter) for adapter in self.adapters}
        # The file may be from before transformers 5, which gave many modules other names.
        for names in saved.values():
            names.update(self._old_names(own - names.keys(), names))
        fitting = [adapter for adapter, names in saved.items() if not own.isdisjoint(names)]
        if not fitting and any(map(_EXPERT.search, own)):
            fitting = [name for name in saved if self._fused(name, layout).keys() & saved[name]]
        if fitting:
            wanted = [a for a in fitting if not all(map(is_ignored, saved[a].values()))] or fitting
            if len(wanted) > 1:
                result.refuse(self._several(wanted))
            else:
                self._adapter(wanted[0], saved[wanted[0]], layout, result)
        else:
            result = self._base_weights(layout, converters, is_ignored)
        if (result.moved or result.made) and any(
            getattr(m, "merged", False) for m in self._tuned_layers()
        ):
            result.refuse("The model's adapter is merged. Call its unmerge_adapter() first.")
        return result

    def _base_name(self, key: str) -> str:
        paths = reversed([path for path in lineage(key) if path and path not in self.held])
        return ".".join(path.rpartition(".")[2] for path in paths)

    def _tuned_layers(self) -> Iterator[nn.Module]:
        return (m for m in self.modules.values() if is_a(m, "peft", "BaseTunerLayer"))

    def _saved_names(self, adapter: str) -> dict[str, str]:
        """The name under which PEFT saves each of an adapter's weights -> the model's key."""
        # Each kind of adapter renames its keys in its own way. To learn the names, PEFT is asked to
        # save empty tensors, which are then recognised by identity.
        blanks = {
            key: torch.empty(value.shape, device="meta")
            for key, value in self.values.items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        keys = {id(blank): key for key, blank in blanks.items()}
        saved = {}
        with contextlib.suppress(Exception):
            saved = sys.modules["peft"].get_peft_model_state_dict(
                self.root, dict(blanks), adapter, save_embedding_layers=False
            )
        # Some kinds compute what they save. Only PEFT can load those.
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

    def _fused(self, adapter: str, layout: Layout) -> dict[str, Tensor]:
        """PEFT's own join of an old file's LoRA weights for single experts, by its saved names."""
        single = {key: v for key, v in layout.source.items() if _EXPERT.search(key)}
        # Experts that PEFT cannot join stay as they are, and are reported.
        with contextlib.suppress(Exception):
            fused = _conversions().convert_peft_adapter_state_dict_for_transformers(
                self.root, self.root.peft_config[adapter], single, adapter
            )
            return {key: value for key, value in fused.items() if not _EXPERT.search(key)}
        return {}

    def _several(self, adapters: list[str]) -> str:
        lines = ["The source is an adapter, and the model has several. To load it into one, pass:"]
        for adapter in adapters:
            others = tuple(f"*.{other}" for other in adapters if other != adapter)
            lines.append(f"  ignore={others!r} for {adapter!r}")
        return "\n".join(lines)

    def _adapter(self, name: str, keys: dict[str, str], layout: Layout, result: Conversion) -> None:
        for key in layout.source:
            # The file may hold base weights too, such as resized embeddings.
            full = key if key in self.values else key.removeprefix(_PREFIX)
            result.moved[key] = keys.get(key, full if full in self.values else key)
            # With bias="all", PEFT saves the bias of a module in modules_to_save twice, once with
            # the adapter's name in the key. That copy is dropped if it is equal.
            twin = re.sub(r"\.modules_to_save\.[^.]+", "", key)
            if twin != key and is_same(layout.source.get(twin), layout.source[key]):
                result.used.add(key)
        result.optional = self.values.keys() - keys.values()
        single = {key for key in layout.source if _EXPERT.search(key) and key not in keys}
        fused = self._fused(name, layout) if single else {}
        if fused and fused.keys() <= keys.keys():
            result.made = {keys[key]: value for key, value in fused.items()}
            result.used |= single
        weight = next((value for key, value in layout.source.items() if key in keys), None)
        if found := layout.origin.adapter_config(weight):
            self._compare_configs(name, *found, result)

    def _compare_configs(
        self, name: str, stored: Mapping[str, Any], is_from_diffusers: bool, result: Conversion
    ) -> None:
        config = self.root.peft_config[name]
        saved = as_saved(stored, config)
        if result.made:
            # Joining two projections doubles their rank and their alpha.
            _conversions().convert_peft_config_for_transformers(saved, self.base_modules[""], None)
        how = (
            "these options in its config"
            if is_from_diffusers
            else "peft.PeftModel.from_pretrained(base_model, folder, is_trainable=True)"
        )
        if differing := differences(saved, config):
            result.refuse(
                f"The adapter was trained with {'; and with '.join(differing)}. Add it to a fresh "
                f"base model with {how}."
            )

    def _base_weights(
        self, layout: Layout, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        names = self.base_keys
        values = {name: self.values[key] for name, key in names.items()}
        of_base, result = Conversion(), Conversion()
        for convert in converters:
            convert(layout._replace(modules=self.base_modules, model=values), of_base)
        of_base.moved = {key: key for key in layout.source if key in names} | of_base.moved
        result.add(of_base, lambda key: key, lambda name: names.get(name, name))
        filled = {*result.moved.values(), *result.made}
        if method := self._rewrite_of(filled, is_ignored):
            result.refuse(
                f"init_lora_weights={method!r} has moved a part of the base weights into the "
                "adapter, so that part would count twice. Load the base weights before "
                "peft.get_peft_model."
            )
            return result
        patterns = tuple(f"*.{adapter}" for adapter in self.adapters)
        left = [
            key for key in self.values.keys() - filled - {*layout.source} if not is_ignored(key)
        ]
        if filled and any(map(PatternSet(patterns).covering, left)):
            result.advice.add(
                f"To load the base model and leave the adapter as it is, pass ignore={patterns!r}."
            )
        return result

    def _rewrite_of(self, keys: Iterable[str], is_ignored: Callable[[str], bool]) -> str | None:
        """The method by which an adapter has changed the base weight under one of `keys`."""
        configs = getattr(self.root, "peft_config", {}).values()
        methods = (base_rewrite(getattr(config, "init_lora_weights", None)) for config in configs)
        is_tuned = any(key.endswith(".base_layer.weight") and not is_ignored(key) for key in keys)
        return next(filter(None, methods), None) if is_tuned else None


def without_a_place(layout: Layout, result: Conversion) -> None:
    """The converter for an adapter's file that no adapter of the model fits."""
    is_adapter = any(key.startswith(_PREFIX) or key == "prompt_embeddings" for key in layout.source)
    if is_adapter and (found := layout.origin.adapter_config(None)) and not found[1]:
        result.refuse(
            "The source is an adapter of PEFT's, but the model has none with its keys. Add it with "
            "peft.PeftModel.from_pretrained(base_model, folder)."
        )


def _conversions() -> Any:
    return importlib.import_module("peft.utils.transformers_weight_conversion")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
