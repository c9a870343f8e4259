"""Decide which steps each module of a model gets."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn

from modelkit._modules.classes import is_defined_in
from modelkit._modules.patterns import Patterns
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module, wrapped_name
from modelkit.amp._pairs import KnownBlocks
from modelkit.amp._recompute import recompute_inside
from modelkit.amp._rules import CORE, HALF_OUTPUT, Rule, half_outputs, rule_for, supplier_for
from modelkit.amp._steps.float32 import Float32, float32_steps
from modelkit.amp._steps.forward import Step, attach, detach, is_callable, steps_of
from modelkit.amp._steps.functional import functional_steps, reroute
from modelkit.amp._steps.methods import public_methods
from modelkit.amp._steps.options import forget_options, store_options
from modelkit.amp._steps.select import select
from modelkit.amp._steps.settings import NeedsSetting

M = TypeVar("M", bound=nn.Module)


def optimize(
    model: M,
    *,
    float32: Patterns = (),
    recompute: bool = False,
    functional: Patterns = (),
    fused: bool = False,
) -> M:
    """Save memory under autocast, by keeping the inputs of norms in half precision for backward.

    The model's outputs have the dtypes that stock autocast gives them, except that GroupNorm
    returns the autocast dtype. LayerNorm, RMSNorm and upsampling return it only where we know what
    reads them. A norm with its own or a patched `forward` runs that, and its calls of torch's
    functions get the same treatment. Weights and their names stay the same, and with autocast off
    so do all results. A second call replaces the first.

    Args:
        model: It is changed in place, and may be wrapped before or after.
        float32: Names, globs and classes of modules to run with autocast off, on float32 inputs.
            This covers `forward` and each other public method of their classes.
        recompute: Rebuild the outputs of norms, and of the activations and dropout after them, in
            backward, and do not keep them. No bit of any gradient changes. BatchNorm and
            InstanceNorm gain only by this.
        functional: Names, globs and classes of modules whose own calls of the norms in
            `torch.nn.functional` are to be treated as the layers are.
        fused: On CUDA, run GroupNorm and InstanceNorm, with the activation after them, as Triton
            kernels.

    Returns:
        The model.

    Raises:
        TypeError: `model` is no module, or an option has the wrong type.
        ValueError: A pattern matches nothing or names a scripted module, or a module that is to
            run in float32 has half weights. Nothing has changed.

    Warns:
        UserWarning: There is nothing to optimise. It names the call that would help, if any does.
            In the forward pass: `recompute` or `fused` cannot work here, and saves nothing.

    Note:
        The rarer rules and limits:

        - A norm of a float32 input computes in float32, and only then narrows its result.
        - CUDA's half GroupNorm rounds `eps`. Below 1e-6, float16 GroupNorm therefore runs in
          float32 there, and saves less.
        - What a `float32=` module writes to its arguments is copied back. If its parent reads its
          weights without calling it, name the parent. Naming a `MultiheadAttention`'s `out_proj`
          does that for you.
        - `functional=` does not reach a plain function that the module checkpoints, or `F.rms_norm`
          under `torch.compile`.
        - `recompute` covers SiLU, GELU, ReLU, ReLU6, LeakyReLU, PReLU, ELU, Mish, Hardswish and
          Hardtanh, and leaves `SyncBatchNorm` alone. Until the forward pass ends, a norm's output
          has a subclass of its own class, so `type(x) is torch.Tensor` is false for it.
        - If you switch a backend such as oneDNN between forward and backward, a rebuilt tensor may
          differ in its last bit.
        - Leave `recompute` off if you compile many blocks one by one, since they would share one
          recompilation limit. On torch 2.7, compiled code breaks its graph at a norm's output.
        - Under `torch.func`, nothing is recomputed or fused, and under `jvp` norms keep float32.
        - `fused` takes the ordinary path under export and tracing, for tensor subclasses other than
          `MetaTensor`, and beyond 65,535 samples or channels, 1,024 channels in a group or 2^30
          positions. It is not tested with the Triton of torch 2.7.
        - An optimised module refers to itself, so `gc.collect()` is what frees it.

    Examples:
        >>> model = optimize(nn.Sequential(nn.GroupNorm(1, 2), nn.Linear(2, 2)), float32="1")
        >>> with torch.autocast("cpu", torch.bfloat16):
        ...     model[0](torch.ones(1, 2)).dtype, model(torch.ones(1, 2)).dtype
        (torch.bfloat16, torch.float32)
    """
    return apply(
        model, CORE, float32=float32, recompute=recompute, functional=functional, fused=fused
    )


def restore(model: M) -> M:
    """Undo `optimize`, including an adapter's, and remove what `cast` attached to the modules.

    No weight is changed, so the weights of a cast model keep their dtypes.

    Args:
        model: It is changed in place. It may be a copy of the model that was optimised.

    Returns:
        The model.

    Raises:
        TypeError: `model` is no module.

    Examples:
        >>> model = restore(optimize(nn.GroupNorm(1, 2)))
        >>> with torch.autocast("cpu", torch.bfloat16):
        ...     model(torch.ones(1, 2)).dtype
        torch.float32
    """
    from modelkit.amp._cast.protect import unprotect

    check_module(model)
    for _, module in walk(model):
        detach(module)
        unprotect(module)
        forget_options(module)
    return model


def apply(
    model: M,
    supplier: str,
    *,
    float32: Patterns,
    recompute: bool,
    functional: Patterns,
    fused: bool,
    conditions: Collection[str] = (),
    extra_steps: Mapping[nn.Module, Sequence[Step]] | None = None,
    extra_float32: Mapping[nn.Module, str] | None = None,
    known_blocks: KnownBlocks | None = None,
    extra_flags: Mapping[str, Collection[nn.Module]] | None = None,
    needs_float32: Mapping[nn.Module, str] | None = None,
) -> M:
    """Implement `optimize` for the core and the adapters. All checks run before any change.

    `supplier` is "amp" or an adapter's name in `_rules.TABLE`, and selects the rules to apply.
    Only adapters pass the arguments after `fused`:

    - `conditions` are the keys of `Rule.variants` that apply, such as "upcast_attention".
    - `extra_steps` are steps that depend on a module's place in the model.
    - `extra_float32` are more modules to run in float32, with their names.
    - `known_blocks` are those in which a norm's output goes straight to an activation.
    - `extra_flags` has each of the adapter's own options that is on, with the modules it affects.
    - `needs_float32` has modules that must run in float32, each with the error if it does not.
    """
    check_module(model)
    check_flag("recompute", recompute)
    check_flag("fused", fused)
    chosen = {module: Float32(name) for module, name in (extra_float32 or {}).items()}
    named = select(model, "float32", float32, '("time_embed", "*.attn", nn.Softmax)')
    chosen |= {module: Float32(*match) for module, match in named.items()}
    in_float32 = float32_steps(model, chosen)
    for module, message in (needs_float32 or {}).items():
        if module not in in_float32:
            raise ValueError(message)
    callers = select(model, "functional", functional, '("decoder", "*.up")')
    rerouted = functional_steps(callers)
    plan: dict[nn.Module, list[Step]] = {}
    with_recipes = set()
    rules = {module: rule_for(module, supplier) for _, module in walk(model)}
    may_narrow = half_outputs(model, rules)
    for module, rule in rules.items():
        if wrapped_name(module) is None and not isinstance(module, torch.jit.ScriptModule):
            has_use = rule is not None and rule.has_use(recompute, fused)
            holding = [*conditions, HALF_OUTPUT] if module in may_narrow else conditions
            own = rule.step_for(holding) if rule is not None and has_use else None
            extra = (extra_steps or {}).get(module, ())
            steps = in_float32.get(module), rerouted.get(module), *extra, own
            plan[module] = [step for step in steps if step is not None]
            if (rule is not None and rule.has_recipe) or module in rerouted:
                with_recipes.add(module)
    # Warn if no module gains anything. `reroute` alone is no gain for a norm subclass that an
    # adapter has a rule for, because such a norm calls none of the functions that it replaces.
    if all(not s or (s == [reroute] and _needs_adapter(m, supplier)) for m, s in plan.items()):
        warnings.warn(_nothing_to_do(model, list(plan), supplier), stacklevel=3)
    if fused:
        _fuse(model, plan, rules, known_blocks or {})
    for module, attached in plan.items():
        if (rule := rules[module]) is not None and rule.setting is not None:
            attached.append(NeedsSetting(rule.setting))
    if recompute:
        for module in _ancestors(model, with_recipes - in_float32.keys()) | rerouted.keys():
            if module in plan and module not in in_float32:
                plan[module].insert(0, recompute_inside)
    for _, module in walk(model):
        all_steps = (*_steps_of_cast(module), *plan.get(module, ()))
        detach(module)
        # A codebook may have an `encode` and no `forward`.
        if all_steps and (is_callable(module) or public_methods(type(module))):
            attach(module, all_steps)
    changed = {module for module, steps in plan.items() if steps}
    flags = {name: changed for name, is_on in (("recompute", recompute), ("fused", fused)) if is_on}
    reach = {"float32": set(in_float32), "functional": set(rerouted), **flags}
    store_options(model, supplier, changed, {**reach, **(extra_flags or {})}, in_float32)
    return model


def _fuse(
    model: nn.Module,
    plan: dict[nn.Module, list[Step]],
    rules: Mapping[nn.Module, Rule | None],
    known_blocks: KnownBlocks,
) -> None:
    """Wrap the step of each fusable norm in `Fused`, and give its caller a `Block` step."""
    from modelkit.amp._fused import Fused, block_steps

    norms = set()
    for module, steps in plan.items():
        if (rule := rules[module]) is not None and rule.count_groups is not None:
            steps[-1] = Fused(steps[-1], rule.count_groups)
            norms.add(module)
    for module, block in block_steps(model, norms, known_blocks).items():
        plan[module].insert(0, block)


def _steps_of_cast(module: nn.Module) -> list[Step]:
    """Return the steps that `cast` attached, found by package name to avoid importing `_cast`."""
    return [step for step in steps_of(module) if is_defined_in(step, "modelkit.amp._cast")]


def _needs_adapter(module: nn.Module, supplier: str) -> bool:
    return supplier == CORE and supplier_for([module]) != CORE


def _nothing_to_do(model: nn.Module, modules: list[nn.Module], supplier: str) -> str:
    """The warning, with the call that would do something if there is one."""
    name, best = type(model).__name__, supplier_for(modules) if supplier == CORE else supplier
    rules = {type(module).__name__: rule_for(module, best) for module in modules}
    found = {kind: rule for kind, rule in rules.items() if rule and rule.step is not None}
    if not found:
        return (
            f"{name} has nothing to optimise: it holds no GroupNorm, LayerNorm, RMSNorm, BatchNorm "
            "or InstanceNorm, and no Upsample that runs torch's own forward. It will run as it did."
        )
    if kinds := [kind for kind, rule in found.items() if not rule.needs_recompute]:
        return (
            f"{name} has nothing to optimise among torch's own layers. Call "
            f"modelkit.{best}.optimize(model), which covers its {kinds[0]}."
        )
    return (
        f"{name} has nothing to optimise without recompute: its {next(iter(found))} already runs "
        f"in half precision. Call modelkit.{best}.optimize(model, recompute=True) to keep less."
    )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")


def _ancestors(model: nn.Module, modules: set[nn.Module]) -> set[nn.Module]:
    """Return every module that contains one of `modules`, at any depth.

    The root is not enough, since a forward pass may start at any of them, such as a VAE's
    `encoder`.
    """
    by_path = dict(walk(model, remove_duplicate=False))
    found = set()
    for path, module in by_path.items():
        while path and module in modules:
            path = path.rpartition(".")[0]
            found.add(by_path[path])
    return found
