"""Decide which step each module of a cast model gets. If nothing was kept, none gets any."""

from typing import Any

import torch
from torch import nn

from modelkit._modules.classes import is_defined_in
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import unwrap, wrapped_name
from modelkit._torch.modules import buffer_slots, child_slots
from modelkit.amp._cast.keep import Keep, KeepReason, members
from modelkit.amp._cast.steps import (
    Adapting,
    CastStep,
    HalfInputs,
    InFloat32,
    Mixed,
    Path,
    PlainResults,
)
from modelkit.amp._cast.values import peak
from modelkit.amp._steps.forward import attach, is_callable, steps_of

# These read their children's weights without calling the children.
_READ_CHILD_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_OUTERMOST_FIRST = (PlainResults, InFloat32, HalfInputs, Adapting, Mixed)


def attach_steps(model: nn.Module, keep: Keep) -> None:
    by_path = dict(keep.modules)
    whole, covered = _whole_modules(keep, by_path)
    half = {path: module for path, module in keep.modules if covered.isdisjoint(lineage(path))}
    steps: dict[nn.Module, CastStep] = {**_mixed_modules(keep, half), **whole}
    for module, step in steps.items():
        _add(module, step)
    if keep.needs_adapting:
        large = [m.name for m in keep.members if keep.kept.get(id(m.tensor)) is KeepReason.LARGE]
        above_large = {path for name in large for path in lineage(name)}
        for path, module in half.items():
            # Skip modules with no children and no tensors, such as activations. They accept any
            # dtype, and one instance is often shared by the whole model.
            has_parts = child_slots(module) or any(members([(path, module)]))
            if has_parts and _takes_steps(module) and module not in whole:
                _add(module, Adapting(path in above_large))
    # `PlainResults` turns marked float32 outputs back into plain tensors. It is not needed if only
    # torch's BatchNorm and InstanceNorm have steps, since they return half for half inputs.
    root = unwrap(model)
    has_marks = keep.needs_adapting or not all(map(_is_torch_norm, steps.items()))
    if _takes_steps(root) and has_marks:
        _add(root, PlainResults(adapts=False))
    for path, module in half.items():
        if has_marks and path and isinstance(module, nn.RNNBase):
            _add(module, HalfInputs())


def _whole_modules(
    keep: Keep, by_path: dict[str, nn.Module]
) -> tuple[dict[nn.Module, InFloat32], set[str]]:
    """The step of each module that runs in float32, and the paths of those modules."""
    steps: dict[nn.Module, InFloat32] = {}
    covered: set[str] = set()
    for path, module in keep.modules:
        above = [keep.whole[by_path[p]] for p in lineage(path) if by_path.get(p) in keep.whole]
        is_inner = not covered.isdisjoint(lineage(path))
        # A module without weights inside a float32 one gets no step, since it may be shared with
        # the half part of the model, as one activation object often is.
        if above and _takes_steps(module) and not (is_inner and not list(module.parameters())):
            if module not in steps or not is_inner:
                is_large = KeepReason.LARGE in above
                steps[module] = InFloat32(is_large, is_inner, _peaks(module) if is_large else None)
            covered.add(path)
    return steps, covered


def _mixed_modules(keep: Keep, half: dict[str, nn.Module]) -> dict[nn.Module, Mixed]:
    """The step of each of the `half` modules whose own code reads a kept tensor."""
    by_path = dict(keep.modules)
    mixed: dict[nn.Module, dict[Path, None]] = {}
    for name, holder, key, tensor in keep.members:
        why = keep.kept.get(id(tensor), KeepReason.HANDLED)
        if why is KeepReason.HANDLED:
            continue
        users = [p for p in lineage(name) if p in by_path and _takes_steps(by_path[p])]
        readers = [path for path in users if isinstance(by_path[path], _READ_CHILD_WEIGHTS)]
        # The `Adapting` step recognises a large parameter as a float32 `nn.Parameter`. A buffer has
        # no such class, so every half module above it lists it in its `Mixed` step.
        is_large_buffer = why is KeepReason.LARGE and key in buffer_slots(holder)
        is_listed = is_large_buffer and bool(users) and users[0] in half
        for path in (*(users if is_listed else users[:1]), *readers):
            if path in half:
                large = mixed.setdefault(half[path], {})
                if why is KeepReason.LARGE:
                    large[tuple(name[len(path) :].lstrip(".").split("."))] = None
    return {module: Mixed(tuple(large)) for module, large in mixed.items()}


def _takes_steps(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_callable(module) and not is_scripted and wrapped_name(module) is None


def _is_torch_norm(item: tuple[nn.Module, CastStep]) -> bool:
    module, step = item
    files = "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm"
    return step == Mixed(()) and is_defined_in(type(module), *files)


def _peaks(module: nn.Module) -> tuple[tuple[Path, float], ...] | None:
    """Return the path and the largest magnitude of each floating weight in `module`.

    Return None if the weights belong to several layers, since the module is then not a single norm.
    """
    weights = [
        member for member in members(list(walk(module))) if member.tensor.is_floating_point()
    ]
    if len({member.module for member in weights}) > 1:
        return None
    return tuple((tuple(member.name.split(".")), peak(member.tensor)) for member in weights)


def _add(module: nn.Module, step: CastStep) -> None:
    """Attach `step`, merged with any step of its class from an earlier `cast`.

    The steps of `cast` come first, so they run outside those of `optimize`.
    """
    steps = steps_of(module)
    ours: dict[type, Any] = {type(old): old for old in steps if isinstance(old, CastStep)}
    old: Any = ours.get(type(step))
    if isinstance(step, Mixed) and old is not None:
        step = Mixed(tuple(dict.fromkeys([*old.large, *step.large])))
    elif isinstance(step, InFloat32) and old is not None:
        is_large, is_inner = old.is_large or step.is_large, old.is_inner and step.is_inner
        step = InFloat32(is_large, is_inner, _peaks(module) if is_large else None)
    elif isinstance(step, Adapting) and old is not None:
        step = Adapting(old.holds_large or step.holds_large)
    elif isinstance(step, PlainResults) and old is not None:
        step = old
    ours[type(step)] = step
    ordered = [ours[cls] for cls in _OUTERMOST_FIRST if cls in ours]
    attach(module, (*ordered, *(other for other in steps if not isinstance(other, CastStep))))
