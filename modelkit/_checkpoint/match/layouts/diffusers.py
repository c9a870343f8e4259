"""Read keys as diffusers' `from_pretrained` does, by asking the model."""

import re
from typing import Any

from modelkit._checkpoint.match.layouts.conversion import Conversion, ModelAndSource, convert_parts
from modelkit._checkpoint.replica import replica_of
from modelkit._torch.modules import child_slots


def convert(sides: ModelAndSource, result: Conversion) -> None:
    convert_parts(sides, result, "diffusers", "ModelMixin", _convert)


def _convert(sides: ModelAndSource, result: Conversion) -> None:
    if not sides.source or sides.source.keys() == sides.model.keys():
        return
    # The method renames keys, such as an old autoencoder's query, key and value. It may also remove
    # the children that a file has no weights for, so it gets a replica.
    model: Any = replica_of(sides.modules[""])
    names = {key: key for key in sides.source}
    model._fix_state_dict_keys_on_load(names)
    result.moved = {old: new for new, old in names.items() if new != old and new in sides.model}

    patterns = model._keys_to_ignore_on_load_unexpected or ()
    foreign = sides.source.keys() - sides.model.keys() - result.moved.keys()
    result.ignored = {key for key in foreign if any(re.search(p, key) for p in patterns)}

    for child, _ in sides.modules[""].named_children():
        if child_slots(model).get(child) is None:
            result.advice.add(
                f"The source has no weights for {type(model).__name__}'s {child}, which "
                "from_pretrained would remove. Build the model without it, or pass "
                f"ignore={sides.prefix + child!r} to leave it as it is."
            )
