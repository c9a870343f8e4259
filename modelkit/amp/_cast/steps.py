"""The steps that let a model run with what `cast` kept. A module that was only cast gets none.

A pickled model names these classes. To move one, enter its old name in `modelkit._moved`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_defined_in
from modelkit._modules.patterns import lineage
from modelkit._modules.placement import module_dtype
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import unwrap, wrapped_name
from modelkit._tensors import find_tensors, map_tensors
from modelkit.amp._autocast import HALF, autocast_devices
from modelkit.amp._cast.keep import Keep, Why, members, peak
from modelkit.amp._cast.norms import NormWatch
from modelkit.amp._cast.wide import Exact, Large, Mixing, mark, narrow, unmark
from modelkit.amp._steps.forward import Call, Step, attach, is_callable, steps_of
from modelkit.amp._steps.widening import run_in_float32

# These read their children's weights without calling the children.
_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
Path = tuple[str, ...]
"""The attributes that lead from a module to one of its tensors."""


class CastStep:
    """`optimize` leaves these in place, outside its own."""


@dataclasses.dataclass(frozen=True)
class PlainResults(CastStep):
    """For the model itself, so that its caller gets ordinary tensors.

    Those may be float32, and a sampler feeds them back, so float32 inputs are accepted too.
    """

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_float32_data, (*args, *kwargs.values()))) and not autocast_devices():
            with Mixing([]):
                result = call(*args, **kwargs)
        else:
            result = call(*args, **kwargs)
        is_marked = any(isinstance(tensor, Exact) for tensor in find_tensors(result))
        return map_tensors(unmark, result) if is_marked else result


@dataclasses.dataclass(frozen=True)
class InFloat32(CastStep):
    """For a module that was kept whole."""

    is_large: bool
    """Its results may be too large for float16, unless its ops show that it is a norm."""
    is_inner: bool = False
    """It lies in another such module, so it acts only if something else has called it."""
    peaks: tuple[tuple[Path, float], ...] | None = None
    """The largest magnitude in each of its weights, or None if it is too big to be just a norm."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inner and not any(t.dtype in HALF for t in find_tensors((args, kwargs))):
            return run_in_float32(call, args, kwargs)
        if not self.is_large or self.peaks is None:
            kind = Large if self.is_large else Exact
            return _marked(run_in_float32(call, args, kwargs), lambda _: kind)
        watch = NormWatch([(_follow(module, path), peak) for path, peak in self.peaks])

        def watched(*args: Any, **kwargs: Any) -> Any:
            with watch:
                return call(*args, **kwargs)

        result = run_in_float32(watched, args, kwargs)
        return _marked(result, lambda tensor: Exact if watch.is_in_range(tensor) else Large)


@dataclasses.dataclass(frozen=True)
class Mixed(CastStep):
    """For a module that uses some kept tensors. `large` has the paths of those asked for."""

    large: tuple[Path, ...]

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        large = [_follow(module, path) for path in self.large]
        with Mixing(large):
            result = call(*args, **kwargs)

        def kind_of(tensor: Tensor) -> type[Exact]:
            is_large = isinstance(tensor, Large) or any(tensor is kept for kept in large)
            return Large if is_large else Exact

        return _marked(result, kind_of)


@dataclasses.dataclass(frozen=True)
class HalfInputs(CastStep):
    """For a recurrent layer, which checks its input's dtype before any op could adapt it."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        dtype = module_dtype(module)
        args, kwargs = map_tensors(lambda tensor: narrow(tensor, dtype), (args, kwargs))
        return call(*args, **kwargs)


def _is_float32_data(value: Any) -> bool:
    """Vectors do not count. They are timesteps and the like, which a model expects in float32."""
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.dim() > 1


def _follow(value: Any, path: Path) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value


def _marked(result: Any, kind_of: Callable[[Tensor], type[Exact]]) -> Any:
    # A result with nothing to mark is passed on as it is, since it may be the caller's own list.
    if not any(tensor.dtype == torch.float32 for tensor in find_tensors(result)):
        return result
    return map_tensors(lambda tensor: mark(tensor, kind_of(tensor)), result)


def cast_steps(module: nn.Module) -> list[Step]:
    return [step for step in steps_of(module) if isinstance(step, CastStep)]


def attach_steps(model: nn.Module, keep: Keep) -> None:
    by_path = dict(keep.modules)
    steps: dict[nn.Module, CastStep] = {}
    covered: set[str] = set()
    for path, module in keep.modules:
        above = [keep.whole[by_path[p]] for p in lineage(path) if by_path.get(p) in keep.whole]
        is_inner = not covered.isdisjoint(lineage(path))
        # A module without weights inside a float32 one gets no step, since it may be shared with
        # the half part of the model, as one activation object often is.
        if above and _takes_steps(module) and not (is_inner and not list(module.parameters())):
            if module not in steps or not is_inner:
                is_large = Why.LARGE in above
                steps[module] = InFloat32(is_large, is_inner, _peaks(module) if is_large else None)
            covered.add(path)
    mixed: dict[nn.Module, dict[Path, None]] = {}
    for name, _, _, tensor in keep.members:
        why = keep.kept.get(id(tensor), Why.HANDLED)
        users = [p for p in lineage(name) if p in by_path and _takes_steps(by_path[p])]
        readers = [path for path in users if isinstance(by_path[path], _READERS)]
        for path in [*users[:1], *readers] if why is not Why.HANDLED else ():
            if covered.isdisjoint(lineage(path)) and by_path[path] not in steps:
                large = mixed.setdefault(by_path[path], {})
                if why is Why.LARGE:
                    large[tuple(name[len(path) :].lstrip(".").split("."))] = None
    steps |= {module: Mixed(tuple(large)) for module, large in mixed.items()}
    for module, step in steps.items():
        _add(module, step)
    # torch's norms give half results for half inputs, so they leave nothing to unmark.
    root = unwrap(model)
    if _takes_steps(root) and not all(map(_is_torch_norm, steps.items())):
        _add(root, PlainResults())
        for path, module in keep.modules:
            if isinstance(module, nn.RNNBase) and path and covered.isdisjoint(lineage(path)):
                _add(module, HalfInputs())


def _takes_steps(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_callable(module) and not is_scripted and wrapped_name(module) is None


def _is_torch_norm(item: tuple[nn.Module, CastStep]) -> bool:
    module, step = item
    files = "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm"
    return step == Mixed(()) and is_defined_in(type(module), *files)


def _peaks(module: nn.Module) -> tuple[tuple[Path, float], ...] | None:
    """Watching for a norm costs time at each op, so a module of several layers gets None."""
    weights = [
        member for member in members(list(walk(module))) if member.tensor.is_floating_point()
    ]
    if len({member.module for member in weights}) > 1:
        return None
    return tuple((tuple(member.name.split(".")), peak(member.tensor)) for member in weights)


def _add(module: nn.Module, step: CastStep) -> None:
    """Join `step` with what an earlier `cast` gave the module, and put both before the rest."""
    steps = steps_of(module)
    ours: dict[type, Any] = {type(old): old for old in steps if isinstance(old, CastStep)}
    old: Any = ours.get(type(step))
    if isinstance(step, Mixed) and old is not None:
        step = Mixed(tuple(dict.fromkeys([*old.large, *step.large])))
    elif isinstance(step, InFloat32) and old is not None:
        is_large, is_inner = old.is_large or step.is_large, old.is_inner and step.is_inner
        step = InFloat32(is_large, is_inner, _peaks(module) if is_large else None)
    ours[type(step)] = step
    ordered = [ours[cls] for cls in (PlainResults, InFloat32, HalfInputs, Mixed) if cls in ours]
    attach(module, (*ordered, *(other for other in steps if not isinstance(other, CastStep))))
