"""Read keys and values as transformers' `from_pretrained` does, with that library's own rules.

Since version 5, `save_pretrained` writes a model's original layout and not the one in memory.
"""

import copy
import functools
import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._checkpoint.match.layouts.conversion import Conversion, ModelAndSource, convert_parts
from modelkit._checkpoint.memory import (
    Deferred,
    computed,
    described,
    has_dense_data,
    is_dense,
    is_same,
    place_of,
)
from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_buffers
from modelkit._modules.walk import own_parameters
from modelkit._modules.wrappers import wrapped_names


class KeyOutcome(NamedTuple):
    """What transformers makes of one key."""

    name: str
    converter: Any = None
    """The rule that converts the value, if any."""
    pattern: str | None = None
    """Which of that rule's inputs the key is."""


def is_model(module: nn.Module) -> bool:
    return is_a(module, "transformers", "PreTrainedModel")


def extra_files(module: nn.Module) -> Iterable[str]:
    """The files beside the main one from which `from_pretrained` reads further weights."""
    return getattr(type(module.config), "extra_files", ()) if is_model(module) else ()


def convert(sides: ModelAndSource, result: Conversion) -> None:
    convert_parts(sides, result, "transformers", "PreTrainedModel", _convert)


def _convert(sides: ModelAndSource, result: Conversion) -> None:
    model: Any = sides.modules[""]
    readings = read_keys(model, sides.source, sides.model, _is_its_folder(sides))
    groups: dict[str, dict[str, KeyOutcome]] = defaultdict(dict)
    for key, reading in readings.items():
        if reading.name in sides.model and reading.converter is None:
            result.moved[key] = reading.name
        elif reading.name in sides.model:
            groups[reading.name][key] = reading
    for group in groups.values():
        _convert_values(sides, group, result)
    foreign = {key: r.name for key, r in readings.items() if r.name not in sides.model}
    if sides.source:
        _record_tolerated_keys(sides, foreign, result)
        _check_ties(sides, result)
    for key, name in foreign.items():
        # Rename the key even though the model lacks it, since the layer's own loading code may
        # handle it. A frozen BatchNorm, for example, discards num_batches_tracked.
        is_renamed = name != key and readings[key].converter is None
        if is_renamed and key not in result.ignored and name.rpartition(".")[0] in sides.modules:
            result.moved[key] = name


def _is_its_folder(sides: ModelAndSource) -> bool:
    """Whether `save_pretrained` wrote the source for this model, and not for one that holds it."""
    return sides.origin.is_pretrained and any(key in sides.origin.content for key in sides.source)


def _is_version_4() -> bool:
    """Whether transformers 4 is in use, which saves keys unchanged and has no conversion rules."""
    return str(sys.modules["transformers"].__version__).startswith("4.")


def read_keys(
    model: Any, keys: Collection[str], known: Mapping[str, Any], is_pretrained: bool
) -> dict[str, KeyOutcome]:
    """Work out what transformers renames each key to, and which rule converts its value.

    The result is in the order in which a rule must join the values. `known` has the model's keys.
    """
    if _is_version_4() or (not is_pretrained and all(key in known for key in keys)):
        return {key: KeyOutcome(key) for key in keys}
    tables: Any = importlib.import_module("transformers.conversion_mapping")
    loading: Any = importlib.import_module("transformers.core_model_loading")
    rules = tables.get_model_conversion_mapping(model)
    for rule in rules:
        # A rule for a submodel has that one's path, with the names of torch's wrappers in it.
        if scope := getattr(rule, "scope_prefix", None):
            wrappers = {name for name in wrapped_names() if name.startswith("_")}
            rule.scope_prefix = ".".join(part for part in scope.split(".") if part not in wrappers)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix
    plain, ruled = {}, {}
    # Some rules remember the keys that they have seen, and expect this order.
    for key in sorted(keys, key=loading.dot_natural_key):
        plain[key] = KeyOutcome(loading.rename_source_key(key, [], [], prefix, known)[0])
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        is_mistaken = name not in known and key in known
        ruled[key] = (
            plain[key] if is_mistaken else KeyOutcome(name, by_pattern.get(pattern), pattern)
        )
    # A rule may also match the keys of a plain state_dict(), which need no conversion. So the rules
    # apply only to what save_pretrained wrote, or to a source with a key that needs them.
    if is_pretrained or any(ruled[k].name in known and plain[k].name not in known for k in ruled):
        return ruled
    return {key: KeyOutcome(key) if key in known else reading for key, reading in plain.items()}


def _convert_values(
    sides: ModelAndSource, group: Mapping[str, KeyOutcome], result: Conversion
) -> None:
    """Add the tensors that one transformers rule makes to `result`, as deferred values.

    `group` has the keys that the rule joins, or the one key that it splits or rearranges.
    """
    model: Any = sides.modules[""]
    first, converter, _ = next(iter(group.values()))

    def outputs(inputs: Iterable[Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(converter)
        for (key, reading), tensor in zip(group.items(), inputs, strict=True):
            rule.add_tensor(first, key, reading.pattern, tensor)
        made = rule.convert(first, model=model, config=model.config)
        return {name: v[0] if isinstance(v, list) else v for name, v in made.items()}

    def output(name: str) -> Tensor:
        return outputs(map(computed, inputs.values()))[name]

    inputs = {key: sides.source[key] for key in group}
    try:
        if not all(map(has_dense_data, inputs.values())):
            raise TypeError("it is no tensor with data")
        # On the meta device, this finds the names and shapes and reads no values.
        blanks = outputs(torch.empty_like(described(v), device="meta") for v in inputs.values())
    except Exception as error:
        # The keys stay as they are and are reported, unless they would pass for the model's own.
        why = f"transformers cannot make {first} of what the source has: {error}"
        (result.refuse if inputs.keys() & sides.model.keys() else result.advice.add)(why)
        return
    result.used.update(inputs)
    for name, blank in blanks.items():
        result.made[name] = Deferred(blank, functools.partial(output, name), inputs)


def _record_tolerated_keys(
    sides: ModelAndSource, foreign: Mapping[str, str], result: Conversion
) -> None:
    """Record in `result` the missing and unexpected keys that transformers tolerates.

    `foreign` maps each source key that the model lacks to what transformers renamed it to.
    """
    model: Any = sides.modules[""]
    faults = SimpleNamespace(missing_keys={*sides.model}, unexpected_keys={*foreign.values()})
    # In version 4 this method has other arguments. There, only the model's `_keys_to_ignore_*`
    # lists are used, further down.
    if not _is_version_4() and sides.source.keys() != sides.model.keys():
        model._adjust_missing_and_unexpected_keys(faults)
    result.excused = sides.model.keys() - faults.missing_keys
    result.ignored = {key for key, name in foreign.items() if name not in faults.unexpected_keys}
    if not sides.origin.has_config:
        return
    result.optional = sides.model.keys() & {*(model._keys_to_ignore_on_save or ())}
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    # Older versions saved buffers that are now computed.
    buffers = dict(named_buffers(model, remove_duplicate=False, unwrap=True))
    prefix = f"{model.base_model_prefix}."
    for key in foreign:
        is_computed = any(n in buffers for n in (key, prefix + key, key.removeprefix(prefix)))
        if is_computed or any(re.search(pattern, key) for pattern in patterns):
            result.ignored.add(key)


def _check_ties(sides: ModelAndSource, result: Conversion) -> None:
    """Compare the ties that the model declares with those that it has, and with the source."""
    model = sides.modules[""]
    saved = {name: sides.source[key] for key, name in result.moved.items()}
    for alias, name in getattr(model, "all_tied_weights_keys", {}).items():
        (owner, ours), (other, theirs) = _parameter(sides, alias), _parameter(sides, name)
        if ours is None or theirs is None:
            continue
        differs = alias in saved and name in saved and not is_same(saved[alias], saved[name])
        if place_of(ours) == place_of(theirs):
            if differs and _is_its_folder(sides) and is_dense(ours) and owner is not other:
                result.untied[alias] = owner
                result.warnings.add(
                    f"The source has different values for {alias} and {name}, which the model "
                    f"ties. As with from_pretrained, {alias} becomes a parameter of its own. An "
                    "optimiser that was built before this load does not have it."
                )
            continue
        # Without the tie, loading the one weight does not fill the other.
        result.excused -= {alias, name}
        result.optional -= {alias, name}
        if (alias in saved) != (name in saved):
            result.advice.add(
                "The source holds a tied weight once, and the model has not tied it yet. Call "
                "model.tie_weights() first."
            )
        is_alike = type(ours) is type(theirs) and ours.shape == theirs.shape
        if is_alike and not differs and alias in saved and name in saved:
            result.refuse(
                f"{type(model).__name__} declares weights to be tied that are not, as happens with "
                "to_empty(). They would drift apart in training. Call its tie_weights() before "
                "the load, or build it with tie_word_embeddings=False."
            )


def _parameter(sides: ModelAndSource, key: str) -> tuple[Any, Tensor | None]:
    """A parameter's module, and the parameter itself. A state dict may hold a copy of it."""
    path, _, name = key.rpartition(".")
    module = sides.modules.get(path) if key in sides.model else None
    return module, None if module is None else dict(own_parameters(module)).get(name)
