"""The one table: which module gets which step, and which call supplies it."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import nn

from modelkit._modules.classes import is_a
from modelkit.amp._fused import Fused, group_for_each_channel, own_groups
from modelkit.amp._layers._batch_norm import batch_norm
from modelkit.amp._layers._group_norm import functional_group_norm, group_norm
from modelkit.amp._layers._instance_norm import instance_norm
from modelkit.amp._layers._layer_norm import (
    functional_layer_norm,
    functional_rms_norm,
    layer_norm,
    residual_layer_norm,
    residual_rms_norm,
    rms_norm,
    same_dtype_layer_norm,
    same_dtype_rms_norm,
)
from modelkit.amp._layers._upsample import interpolate, upsample
from modelkit.amp._residual import MAYBE_ON_PATH, ON_PATH
from modelkit.amp._steps.forward import Call, Step, has_own_forward

CORE = "amp"
_ADAPTERS = ("diffusers", "monai")


@dataclasses.dataclass(frozen=True)
class Rule:
    """One row of the table."""

    classes: tuple[type[nn.Module], ...]
    step: Step | None
    """None if the row only says that its supplier is the call for such a model."""
    has_recipe: bool = False
    """Whether the step offers recipes, so that `recompute` gains by it."""
    needs_recompute: bool = False
    """Whether that is all it does, since the layer runs in half precision anyway."""
    variants: Mapping[str, Step] = dataclasses.field(default_factory=dict)
    """An option's name or a module's place -> the step to take instead. The first one counts."""
    function: tuple[Call, Call] | None = None
    """The layer's function in `torch.nn.functional`, and ours with the same signature."""
    any_forward: bool = False
    """Whether the step also suits a subclass or an instance with a `forward` of its own."""
    when: Callable[[Any], bool] = lambda module: True
    """What else a module needs for the row to apply."""

    def applies_to(self, module: nn.Module) -> bool:
        fits = isinstance if self.any_forward else _runs_forward_of
        return any(fits(module, cls) for cls in self.classes) and self.when(module)

    def has_use(self, conditions: Collection[str], recompute: bool) -> bool:
        return recompute or not self.needs_recompute or any(c in self.variants for c in conditions)

    def step_for(self, conditions: Collection[str]) -> Step | None:
        return next((self.variants[key] for key in self.variants if key in conditions), self.step)


TABLE: dict[str, tuple[Rule, ...]] = {
    CORE: (
        Rule(
            (nn.GroupNorm,),
            group_norm,
            has_recipe=True,
            variants={"fused": Fused(group_norm, own_groups)},
            function=(F.group_norm, functional_group_norm),
        ),
        Rule(
            (nn.LayerNorm,),
            layer_norm,
            has_recipe=True,
            variants={ON_PATH: residual_layer_norm, MAYBE_ON_PATH: same_dtype_layer_norm},
            function=(F.layer_norm, functional_layer_norm),
        ),
        Rule(
            (nn.RMSNorm,),
            rms_norm,
            has_recipe=True,
            variants={ON_PATH: residual_rms_norm, MAYBE_ON_PATH: same_dtype_rms_norm},
            function=(F.rms_norm, functional_rms_norm),
        ),
        Rule(
            (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
            batch_norm,
            has_recipe=True,
            needs_recompute=True,
        ),
        Rule(
            (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
            instance_norm,
            has_recipe=True,
            needs_recompute=True,
            variants={"fused": Fused(instance_norm, group_for_each_channel)},
        ),
        Rule((nn.Upsample,), upsample, function=(F.interpolate, interpolate)),
    ),
}
"""A supplier -> the rows that `modelkit.<supplier>.optimize` applies, besides the core's."""

REPLACEMENTS = tuple(rule.function for rule in TABLE[CORE] if rule.function is not None)


def add_rules(framework: str, *rules: Rule) -> str:
    """Enter an adapter's rows, and return its name as a supplier."""
    supplier = f"adapters.{framework}"
    TABLE[supplier] = rules
    return supplier


def rule_for(module: nn.Module, supplier: str = CORE) -> Rule | None:
    """The row that the supplier's `optimize` applies to `module`."""
    rules = TABLE[CORE] if supplier == CORE else (*TABLE[supplier], *TABLE[CORE])
    return next((rule for rule in rules if rule.applies_to(module)), None)


def supplier_for(modules: Iterable[nn.Module]) -> str:
    """The adapter that has a row for one of `modules`, or else the core.

    An adapter enters its rows when it is imported, which is done here if one of the modules comes
    from its framework. So no framework is imported that the user has not imported already.
    """
    modules = list(modules)
    for framework in reversed(_ADAPTERS):
        theirs = [module for module in modules if is_a(module, framework)]
        supplier = f"adapters.{framework}"
        if theirs:
            # Its extra may not be installed in full.
            with contextlib.suppress(ImportError):
                importlib.import_module(f"modelkit.{supplier}")
        if any(rule.applies_to(module) for rule in TABLE.get(supplier, ()) for module in theirs):
            return supplier
    return CORE


def _runs_forward_of(module: nn.Module, cls: type[nn.Module]) -> bool:
    is_cls = isinstance(module, cls) and type(module).forward is cls.forward
    return is_cls and not has_own_forward(module)
