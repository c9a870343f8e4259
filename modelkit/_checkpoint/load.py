"""Load a checkpoint whole, or not at all."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from modelkit._checkpoint.apply import apply
from modelkit._checkpoint.explain import explain
from modelkit._checkpoint.files import read
from modelkit._checkpoint.names import read_rename
from modelkit._checkpoint.plan import Converter, Plan, is_extra_state
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import State, take_state


def load_state_dict(
    module: nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
) -> LoadReport:
    """Load weights from a state dict, a training checkpoint, or a file that holds either.

    Either side may be wrapped, at any depth. `rename` maps old key prefixes to new ones. If any key
    does not fit, nothing is loaded and a `CheckpointError` lists them all. With `strict=False`
    those keys are skipped and returned, as long as something is left to load.

    >>> old = nn.DataParallel(nn.ModuleDict({"fc": nn.Linear(2, 2)}))
    >>> new = nn.ModuleDict({"head": nn.Linear(2, 2, bias=False)})
    >>> checkpoint = {"epoch": 3, "model": old.state_dict()}
    >>> load_state_dict(new, checkpoint, rename={"fc": "head"}, strict=False).unexpected_keys
    ['module.fc.bias']
    """
    return load(module, source, rename, strict)


def load(
    module: nn.Module,
    source: object,
    rename: object,
    strict: bool,
    convert: Converter | None = None,
) -> LoadReport:
    """`load_state_dict`, with an adapter's conversion from other layouts."""
    rules = read_rename(rename)
    model = take_state(module, loading=True)
    label = "source"
    if isinstance(source, (str, os.PathLike)):
        label, source = os.fspath(source), read(Path(source))
    elif not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a mapping or a path, but got {type(source).__name__}. To copy from "
            "another model, pass modelkit.state_dict(model)."
        )
    entries = _entries(source, label, ())
    plans = [(name, Plan(model, entry, rules, convert)) for name, entry in entries]
    label, plan = _find_weights(model, plans, strict)
    report = plan.report()
    is_futile = not plan.loads and (source or model.values)
    if (strict and report != LoadReport()) or is_futile or plan.conversion.is_refused:
        raise CheckpointError(
            f"{label} does not fit {type(model.root).__name__}, so nothing was loaded.\n"
            f"{explain(plan, model, rules)}",
            report,
        )
    for key in plan.loads:
        if isinstance(model.values[key], Tensor) and model.values[key].is_meta:
            raise CheckpointError(
                f"Cannot load into {type(model.root).__name__}: {key} is on the meta device, which "
                "holds no data. Call model.to_empty(device=...) first, and set any buffers that "
                "are not saved, or use torch's model.load_state_dict(..., assign=True)."
            )
    apply(plan, model)
    return report


def _find_weights(model: State, plans: list[tuple[str, Plan]], strict: bool) -> tuple[str, Plan]:
    """The entry of a training checkpoint that holds the model's weights, or the source itself."""
    # If no name matches anywhere, the error had best describe the entry with the most tensors.
    name, best = max(plans, key=lambda pair: (len(pair[1].loads), pair[1].claimed, _size(pair[1])))
    is_complete = len(best.loads) == best.claimed and not best.missing
    # Of two partial fits, a strict load refuses both anyway, and a lenient one must not guess.
    rivals = [
        other
        for other, plan in plans
        if plan.loads and (len(plan.loads) == len(best.loads) or not (is_complete or strict))
    ]
    if len(rivals) > 1:
        raise CheckpointError(
            f"Several entries fit {type(model.root).__name__}: {' and '.join(rivals)}. Nothing was "
            "loaded. Pass the one that you want as the source."
        )
    return name, best


def _entries(
    source: Mapping[Any, Any], label: str, outer: tuple[int, ...]
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    yield label, source
    outer = (*outer, id(source))
    for key, value in source.items():
        # An optimiser's state has a mapping for each parameter, by number.
        is_entry = isinstance(key, str) and not is_extra_state(key)
        if is_entry and isinstance(value, Mapping) and id(value) not in outer:
            yield from _entries(value, f"{label}[{key!r}]", outer)


def _size(plan: Plan) -> int:
    return sum(isinstance(value, Tensor) for value in plan.source.values())
