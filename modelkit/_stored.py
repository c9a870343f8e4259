"""Pickle modelkit's private functions and objects under ids, so that their files can move.

A pickle of an optimised or cast model names only `find` and `create`, which may never move. To move
or rename anything in `PLACES`, change its place and keep its id. To retire one, point its id at
whatever takes over. Each is imported only when a pickle asks for it.

Releases up to 0.3.0 wrote module paths instead. `OLD_NAMES` has those that no longer exist.
"""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

PLACES = {
    # What holds and runs a module's steps.
    "attached": "amp._steps.attached:Attached",
    "blank_module": "amp._steps.forward:blank",
    "forward": "amp._steps.forward:Forward",
    "options": "amp._steps.options:Options",
    "partial": "_stored:Partial",
    "reduce_module": "amp._steps.forward:_reduce",
    "replicate_module": "amp._steps.forward:_replicate",
    "run_method": "amp._steps.methods:run_method",
    "unbindable": "amp._steps.forward:Unbindable",
    # The steps of optimize.
    "batch_norm": "amp._layers._batch_norm:batch_norm",
    "float32": "amp._steps.float32:Float32",
    "functional": "amp._steps.functional:Functional",
    "group_norm": "amp._layers._group_norm:group_norm",
    "half_layer_norm": "amp._layers._layer_norm:half_layer_norm",
    "half_rms_norm": "amp._layers._layer_norm:half_rms_norm",
    "half_upsample": "amp._layers._upsample:half_upsample",
    "instance_norm": "amp._layers._instance_norm:instance_norm",
    "layer_norm": "amp._layers._layer_norm:layer_norm",
    "needs_setting": "amp._steps.settings:NeedsSetting",
    "recompute": "amp._recompute.watch:recompute_inside",
    "reroute": "amp._steps.functional:reroute",
    "rms_norm": "amp._layers._layer_norm:rms_norm",
    "sequential": "amp._layers._sequential:sequential",
    "upsample": "amp._layers._upsample:upsample",
    "with_half_upsampling": "amp._layers._upsample:with_half_upsampling",
    # The steps of fused=True.
    "fused.block": "amp._fused.steps:Block",
    "fused.group_for_each_channel": "amp._layers._instance_norm:group_for_each_channel",
    "fused.norm": "amp._fused.steps:Fused",
    "fused.own_groups": "amp._layers._group_norm:own_groups",
    # The adapters' steps.
    "diffusers.half_rms_norm": "adapters.diffusers._rms_norm:half_rms_norm",
    "diffusers.rms_norm": "adapters.diffusers._rms_norm:rms_norm",
    "monai.cross_attention": "adapters.monai._attention:CrossAttention",
    "monai.maisi_group_norm": "adapters.monai._maisi:maisi_group_norm",
    "monai.maisi_groups": "adapters.monai._maisi:maisi_groups",
    "monai.narrow_image": "adapters.monai._embeddings:narrow_image",
    "monai.projection": "adapters.monai._embeddings:Projection",
    "monai.self_attention": "adapters.monai._attention:SelfAttention",
    "monai.stage_norms": "adapters.monai._swin:stage_norms",
    "monai.widen_image": "adapters.monai._embeddings:widen_image",
    "monai.window_attention": "adapters.monai._swin:window_attention",
    # What cast leaves on a model.
    "cast.adapting": "amp._cast.steps:Adapting",
    "cast.apply_around_kept": "amp._cast.protect:apply_around_kept",
    "cast.half_inputs": "amp._cast.steps:HalfInputs",
    "cast.in_float32": "amp._cast.steps:InFloat32",
    "cast.mixed": "amp._cast.steps:Mixed",
    "cast.plain_results": "amp._cast.steps:PlainResults",
    # The parts of reports that have no public name.
    "audit.alternative": "amp._debug.audit.report:Alternative",
    # What the MONAI adapter's decollation gives for each sample.
    "monai.sample": "adapters.monai._sample:Sample",
}
"""An id -> `module:name` below `modelkit`. An id is never changed or removed."""

OLD_NAMES = {
    "adapters.diffusers._optimize:rms_norm": "diffusers.rms_norm",
    "adapters.monai._engines:_Sample": "monai.sample",
    "adapters.monai._optimize:maisi_group_norm": "monai.maisi_group_norm",
    "amp._float32:Float32": "float32",
    "amp._forward:Forward": "forward",
    "amp._forward:Unbindable": "unbindable",
    "amp._forward:blank": "blank_module",
    "amp._functional:Functional": "functional",
    "amp._functional:reroute": "reroute",
    "amp._fused.steps:AdapterBlock": "fused.block",
    "amp._fused.steps:group_for_each_channel": "fused.group_for_each_channel",
    "amp._fused.steps:own_groups": "fused.own_groups",
    "amp._layers:group_norm": "group_norm",
    "amp._layers:layer_norm": "layer_norm",
    "amp._layers:reroute": "reroute",
    "amp._layers:rms_norm": "rms_norm",
    "amp._layers:upsample": "upsample",
    "amp._layers._layer_norm:residual_layer_norm": "layer_norm",
    "amp._layers._layer_norm:residual_rms_norm": "rms_norm",
    "amp._layers._layer_norm:same_dtype_layer_norm": "layer_norm",
    "amp._layers._layer_norm:same_dtype_rms_norm": "rms_norm",
    "amp._recompute:scope": "recompute",
}
"""`module:name` in an old pickle -> its id. The module is in `REMOVED_MODULES`, or it ends in
`__getattr__ = old_names(__name__)`."""

REMOVED_MODULES = ("amp._float32", "amp._forward", "amp._functional")
"""Those that old pickles name, and any packages above them that are gone too."""

_IDS = {f"modelkit.{place}": key for key, place in reversed(PLACES.items())}


def find(key: str) -> Any:
    """The function or class that has this id."""
    if key not in PLACES:
        raise AttributeError(
            f"This file holds {key!r}, which a later version of modelkit wrote. Upgrade modelkit."
        )
    return pkgutil.resolve_name(f"modelkit.{PLACES[key]}")


def create(key: str) -> Any:
    """An empty instance of the class that has this id. pickle then gives it its attributes."""
    return object.__new__(find(key))


def by_id(value: Any) -> Any:
    """What to pickle in place of `value`. Unpickling or deep-copying that gives `value` back.

    A function or class in `PLACES`, or an instance of such a class, is stored under its id.
    """
    return _ById(value) if _id_of(value) or _id_of(type(value)) else value


def reduce_by_id(instance: Any) -> tuple[Any, ...]:
    """The `__reduce__` of a class in `PLACES` whose instances are pickled without `by_id`."""
    state = {name: by_id(value) for name, value in vars(instance).items()}
    return create, (_id_of(type(instance)),), state


class Partial(functools.partial[Any]):
    """A partial of a function in `PLACES`, with arguments by position only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return by_id(Partial), (by_id(self.func), *self.args)


def _id_of(value: Any) -> str | None:
    is_definition = isinstance(value, (type, FunctionType))
    return _IDS.get(f"{value.__module__}:{value.__qualname__}") if is_definition else None


@dataclasses.dataclass(frozen=True)
class _ById:
    value: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        key = _id_of(self.value)
        return (find, (key,)) if key else reduce_by_id(self.value)


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that finds what old pickles expect it to hold."""

    def find_old(name: str) -> Any:
        key = OLD_NAMES.get(f"{module.removeprefix('modelkit.')}:{name}")
        if key is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return find(key)

    return find_old


def add_removed_modules() -> None:
    """Make the modules in `REMOVED_MODULES` importable, so that old pickles still load.

    `amp` calls this when it is imported. That is early enough, because pickle imports a module's
    parent packages first.
    """
    for path in REMOVED_MODULES:
        module = sys.modules[f"modelkit.{path}"] = ModuleType(f"modelkit.{path}")
        vars(module)["__getattr__"] = old_names(module.__name__)
