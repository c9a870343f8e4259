"""Fit the base model's weights, or an adapter's file, to a model that PEFT has changed."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._checkpoint.match.layouts.conversion import Conversion, Converter, Layout
from modelkit._checkpoint.match.layouts.peft_config import base_rewrite, differences
from modelkit._checkpoint.memory import is_same
from modelkit._checkpoint.read.source import read_json
from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_modules
from modelkit._modules.patterns import covers, lineage
from modelkit._modules.wrappers import unwrap

# A class of PEFT's -> the child in which it keeps a part of the base model.
_HOLDERS = {
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "AuxiliaryTrainingWrapper": "original_module",
}
_PREFIX = "base_model.model."


class Peft:
    """What PEFT has made of one model."""

    def __init__(self, root: nn.Module, values: dict[str, Any]) -> None:
        self.values = values
        self.modules = dict(named_modules(root, remove_duplicate=False, unwrap=True))
        self.held = {
            _join(path, child)
            for path, module in self.modules.items()
            for cls, child in _HOLDERS.items()
            if is_a(module, "peft", cls)
        }
        """The paths that end in a name which PEFT has inserted."""
        self.root = unwrap(root)
        self.base = self.root
        if is_a(self.root, "peft", "PeftModel"):
            self.base = unwrap(self.root.get_base_model())  # type: ignore[operator]
        self.base_keys = {self._base_name(key): key for key in values}
        """The base model's name for each key -> the key."""
        self.adapters: list[str] = list(getattr(self.root, "peft_config", ()))

    @classmethod
    def of(cls, root: nn.Module, values: dict[str, Any]) -> "Peft | None":
        is_used = "peft" in sys.modules and any(is_a(m, "peft") for _, m in named_modules(root))
        return cls(root, values) if is_used else None

    def convert(
        self, layout: Layout, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        result = Conversion()
        foreign = [key for key in layout.source if key not in self.values]
        if not foreign:
            return result
        saved = {adapter: self._saved_names(adapter) for adapter in self.adapters}
        own = {key for key in foreign if key not in self.base_keys}
        fitting = [adapter for adapter, names in saved.items() if not own.isdisjoint(names)]
        if fitting:
            wanted = [a for a in fitting if not all(map(is_ignored, saved[a].values()))] or fitting
            if len(wanted) > 1:
                result.refuse(self._several(wanted))
            else:
                self._adapter(wanted[0], saved[wanted[0]], layout, result)
        else:
            result = self._base_weights(layout, converters, is_ignored)
        if result.moved and any(getattr(m, "merged", False) for m in self._tuned_layers()):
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
        if layout.folder is None or not _is_adapter_folder(layout):
            return
        stored = read_json(layout.folder / "adapter_config.json")
        config = self.root.peft_config[name]  # type: ignore[index]
        if differing := differences(stored, config):
            result.refuse(
                f"The adapter was trained with {'; and with '.join(differing)}. Add it to a fresh "
                "base model with peft.PeftModel.from_pretrained(base_model, folder, "
                "is_trainable=True)."
            )

    def _base_weights(
        self, layout: Layout, converters: list[Converter], is_ignored: Callable[[str], bool]
    ) -> Conversion:
        names = self.base_keys
        values = {name: self.values[key] for name, key in names.items()}
        result = Conversion()
        for convert in converters:
            convert(layout._replace(root=self.base, model=values), result)
        moved = {key: result.moved.get(key, key) for key in layout.source}
        result.moved = {key: names[name] for key, name in moved.items() if name in names}
        result.made = {names[name]: value for name, value in result.made.items()}
        result.optional = {names[name] for name in result.optional & names.keys()}
        if method := self._rewrite_of(result.moved.values(), is_ignored):
            result.refuse(
                f"init_lora_weights={method!r} has moved a part of the base weights into the "
                "adapter, so that part would count twice. Load the base weights before "
                "peft.get_peft_model."
            )
            return result
        patterns = tuple(f"*.{adapter}" for adapter in self.adapters)
        filled = {*result.moved.values(), *layout.source}
        left = [key for key in self.values if key not in filled and not is_ignored(key)]
        if result.moved and any(covers(pattern, key) for key in left for pattern in patterns):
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
    if is_adapter and _is_adapter_folder(layout):
        result.refuse(
            "The source is an adapter of PEFT's, but the model has none with its keys. Add it with "
            "peft.PeftModel.from_pretrained(base_model, folder)."
        )


def _is_adapter_folder(layout: Layout) -> bool:
    return layout.folder is not None and (layout.folder / "adapter_config.json").is_file()


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
