"""The one table: which module gets which step, and which `optimize` call supplies it.

A step is a function that runs around a module's `forward`. A supplier is the package whose
`optimize` applies a row: "amp", "adapters.diffusers" or "adapters.monai".
"""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import walk
from modelkit.amp._layers._batch_norm import batch_norm
from modelkit.amp._layers._group_norm import group_norm, own_groups
from modelkit.amp._layers._instance_norm import group_for_each_channel, instance_norm
from modelkit.amp._layers._layer_norm import half_layer_norm, half_rms_norm, layer_norm, rms_norm
from modelkit.amp._layers._sequential import has_upsampling, sequential
from modelkit.amp._layers._upsample import half_upsample, upsample
from modelkit.amp._steps.forward import Step, runs_forward_of
from modelkit.amp._steps.functional import reroute

CORE = "amp"
HALF_OUTPUT = "half output"
"""The key in `Rule.variants` for a layer that may return half precision. See `half_outputs`."""
_ADAPTERS = ("diffusers", "monai")
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


@dataclasses.dataclass(frozen=True)
class Rule:
    """Says which step the modules of some classes get. It is one row of `TABLE`."""

    classes: tuple[type[nn.Module], ...]
    step: Step | None = None
    """None if the module itself needs no step."""
    has_recipe: bool = False
    """Whether the step tells `recompute` how to rebuild the module's output in backward."""
    needs_recompute: bool = False
    """Whether it gains only with `recompute`, since the layer runs in half precision anyway."""
    variants: Mapping[str, Step] = dataclasses.field(default_factory=dict)
    """An option's name, or HALF_OUTPUT -> the step that replaces `step`. The first match wins."""
    count_groups: Callable[[Any, Any], int | None] | None = None
    """For a norm that `fused=True` covers: the number of groups, given the layer and its input."""
    half_outputs: tuple[str, ...] = ()
    """The children whose norms and upsampling may return half, since we know what reads them.

    In a pre-norm block, these are the norms that the residual path goes around.
    """
    any_forward: bool = False
    """Whether the step also suits a subclass or an instance with a `forward` of its own."""
    setting: str | None = None
    """An attribute that must be true for the row to apply. Each call checks that it still is."""
    when: Callable[[Any], bool] = lambda module: True
    """What else a module needs for the row to apply."""

    def applies_to(self, module: nn.Module) -> bool:
        if not isinstance(module, self.classes):
            return False
        runs_known_code = self.any_forward or runs_forward_of(module, *self.classes)
        is_set = self.setting is None or getattr(module, self.setting, False)
        return bool(runs_known_code and is_set and self.when(module))

    def has_use(self, recompute: bool, fused: bool) -> bool:
        return recompute or not self.needs_recompute or (fused and self.count_groups is not None)

    def step_for(self, conditions: Collection[str]) -> Step | None:
        return next((self.variants[key] for key in self.variants if key in conditions), self.step)


TABLE: dict[str, tuple[Rule, ...]] = {
    CORE: (
        Rule((nn.GroupNorm,), group_norm, has_recipe=True, count_groups=own_groups),
        Rule((nn.LayerNorm,), layer_norm, has_recipe=True, variants={HALF_OUTPUT: half_layer_norm}),
        Rule((nn.RMSNorm,), rms_norm, has_recipe=True, variants={HALF_OUTPUT: half_rms_norm}),
        Rule(_BATCH_NORMS, batch_norm, has_recipe=True, needs_recompute=True),
        Rule(
            _INSTANCE_NORMS,
            instance_norm,
            has_recipe=True,
            needs_recompute=True,
            count_groups=group_for_each_channel,
        ),
        Rule((nn.Upsample,), upsample, variants={HALF_OUTPUT: half_upsample}),
        Rule((nn.Sequential,), sequential, when=has_upsampling),
        # A norm with a forward of its own, as timm's have, runs that with our functions.
        Rule((nn.GroupNorm, nn.LayerNorm, nn.RMSNorm), reroute, has_recipe=True, any_forward=True),
        Rule(
            (*_BATCH_NORMS, *_INSTANCE_NORMS),
            reroute,
            has_recipe=True,
            needs_recompute=True,
            any_forward=True,
        ),
        Rule(
            (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
            half_outputs=("norm1", "norm2", "norm3"),
            setting="norm_first",
        ),
    ),
}
"""A supplier -> the rows that `modelkit.<supplier>.optimize` applies, besides the core's."""


def add_rules(framework: str, *rules: Rule) -> str:
    """Enter an adapter's rows, and return its name as a supplier."""
    supplier = f"adapters.{framework}"
    TABLE[supplier] = rules
    return supplier


def rule_for(module: nn.Module, supplier: str = CORE) -> Rule | None:
    """The row that the supplier's `optimize` applies to `module`."""
    rules = TABLE[CORE] if supplier == CORE else (*TABLE[supplier], *TABLE[CORE])
    return next((rule for rule in rules if rule.applies_to(module)), None)


def half_outputs(model: nn.Module, rules: Mapping[nn.Module, Rule | None]) -> set[nn.Module]:
    """Find the modules that may return half precision.

    Such a module is, or lies inside, a child named by its parent's `Rule.half_outputs`. A shared
    module must meet that condition in every place where the model holds it.
    """
    named: set[str] = set()
    inside: set[nn.Module] = set()
    outside: set[nn.Module] = set()
    for path, module in walk(model, remove_duplicate=False, unwrap=True):
        (outside if named.isdisjoint(lineage(path)) else inside).add(module)
        if (rule := rules.get(module)) is not None:
            named.update(f"{path}.{name}" if path else name for name in rule.half_outputs)
    return inside - outside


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
                importlib.import_module(f"modelkit.{supplier}._optimize")
        if any(rule.applies_to(module) for rule in TABLE.get(supplier, ()) for module in theirs):
            return supplier
    return CORE
