"""Read keys as diffusers' `from_pretrained` does, by asking the model."""

import copy
import re
from typing import Any

from torch import nn

from modelkit._checkpoint.match.layouts.conversion import Conversion, Layout, convert_parts
from modelkit._modules.classes import is_a
from modelkit._modules.wrappers import unwrap
from modelkit._torch.modules import child_slots


def convert(layout: Layout, result: Conversion) -> None:
    convert_parts(layout, result, lambda model: is_a(model, "diffusers", "ModelMixin"), _convert)


def _convert(layout: Layout, result: Conversion) -> None:
    if not layout.source or layout.source.keys() == layout.model.keys():
        return
    # The method renames keys, such as an old autoencoder's query, key and value. It may also remove
    # the children that a file has no weights for, so it gets a replica.
    model: Any = _replica(layout.modules[""])
    names = {key: key for key in layout.source}
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(names)
    result.moved = {old: new for new, old in names.items() if new != old and new in layout.model}

    patterns = model._keys_to_ignore_on_load_unexpected or ()
    foreign = layout.source.keys() - layout.model.keys() - result.moved.keys()
    result.ignored = {key for key in foreign if any(re.search(p, key) for p in patterns)}

    for child, _ in layout.modules[""].named_children():
        if child_slots(model).get(child) is None:
            result.excused |= {key for key in layout.model if key.startswith(f"{child}.")}
            result.warnings.add(
                f"The source has no weights for {type(model).__name__}'s {child}, which "
                "from_pretrained would remove. It keeps the weights that it had."
            )


def _replica(module: nn.Module) -> nn.Module:
    """The same tree without wrappers, in which attributes can be set and the original keeps its."""
    replica = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(replica)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    if (children := child_slots(replica)) is not child_slots(module):
        children.update({k: _replica(unwrap(v)) for k, v in children.items() if v is not None})
    return replica
