"""Read keys as `from_pretrained` does, by asking the model's own library for its renamings."""

import re
import sys
from typing import Any

from modelkit._checkpoint.match.layouts.conversion import Conversion, Layout
from modelkit._checkpoint.memory import place_of
from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_buffers


def convert(layout: Layout, result: Conversion) -> None:
    if is_a(layout.root, "transformers", "PreTrainedModel"):
        _transformers(layout, result)
    elif is_a(layout.root, "diffusers", "ModelMixin"):
        _diffusers(layout, result)


def _diffusers(layout: Layout, result: Conversion) -> None:
    """Older autoencoders and UNets have query, key, value and proj_attn in their attention."""
    model: Any = layout.root
    names = {key: key for key in layout.source if key not in layout.model}
    if names and hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(names)
        result.moved.update((old, new) for new, old in names.items() if new in layout.model)


def _transformers(layout: Layout, result: Conversion) -> None:
    """Since version 5, `save_pretrained` writes a model's original layout and not its own."""
    model: Any = layout.root
    is_pretrained = layout.folder is not None and (layout.folder / "config.json").is_file()
    if is_pretrained:
        result.optional.update(model._keys_to_ignore_on_save or ())
    # Importing the model has imported these modules, if this version of transformers has them.
    tables: Any = sys.modules.get("transformers.conversion_mapping")
    loading: Any = sys.modules.get("transformers.core_model_loading")
    if tables and loading:
        moved, converted = _renamings(tables.get_model_conversion_mapping(model), loading, layout)
        # A rule may also match the keys of a plain state_dict(), which need no conversion. So
        # convert only a save_pretrained folder, or keys that the model lacks.
        is_original = is_pretrained or any(key not in layout.model for key in [*moved, *converted])
        if is_original and converted:
            result.refuse(
                f"transformers converts {converted[0]} and {len(converted) - 1} more as it loads "
                "them, so no rename can help. Load the folder with "
                f"{type(model).__name__}.from_pretrained."
            )
        if is_original:
            result.moved.update(moved)
    _advise_on_ties(layout, result)
    # Older versions saved buffers that are now computed, and some files hold further heads.
    buffers = dict(named_buffers(model, remove_duplicate=False, unwrap=True))
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    prefix = f"{model.base_model_prefix}."
    for key in layout.source if is_pretrained else ():
        if key not in layout.model and key not in result.moved:
            is_computed = any(n in buffers for n in (key, prefix + key, key.removeprefix(prefix)))
            if is_computed or any(re.search(pattern, key) for pattern in patterns):
                result.ignored.add(key)


def _advise_on_ties(layout: Layout, result: Conversion) -> None:
    """A model that was built without memory may lack a tie that its files rely on."""
    saved = {result.moved.get(key, key) for key in layout.source}
    for alias, name in getattr(layout.root, "all_tied_weights_keys", {}).items():
        is_left_out = name in saved and alias not in saved and {alias, name} <= layout.model.keys()
        if is_left_out and place_of(layout.model[alias]) != place_of(layout.model[name]):
            result.advice.add(
                "The source holds a tied weight once, and the model has not tied it yet. Call "
                "model.tie_weights() first."
            )


def _renamings(rules: list[Any], loading: Any, layout: Layout) -> tuple[dict[str, str], list[str]]:
    """The keys that transformers only renames, and those whose values it converts."""
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    prefix = layout.root.base_model_prefix
    moved, converted = {}, []
    # Some rules remember the keys that they have seen, and expect this order.
    for key in sorted(layout.source, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, layout.model)
        if name in layout.model and pattern is not None:
            converted.append(key)
        elif name in layout.model and name != key:
            moved[key] = name
    return moved, converted
