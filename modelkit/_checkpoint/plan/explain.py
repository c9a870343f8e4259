"""Say why a source does not fit a model, and what would help."""

import contextlib
import re
from collections.abc import Iterable

from modelkit._checkpoint.match.entries import Entry, sub_network
from modelkit._checkpoint.match.layouts import monai
from modelkit._checkpoint.match.rename import parts_of
from modelkit._checkpoint.plan.choose import choose
from modelkit._checkpoint.plan.hints import hints
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.read.shards import indexed_shards
from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.classes import is_a
from modelkit._modules.patterns import lineage

_SHOWN = 8


def refusal(plan: Plan, *notes: str) -> CheckpointError:
    source = plan.renamed.entry.label(plan.target.source.label)
    lines = [f"{source} does not fit {plan.target.name}, so nothing was loaded.", *notes]
    if key := next(iter(plan.offered.values()), None):
        lines.append(
            f"The model's own loading code has not run. It may yet take some keys, such as {key}."
        )
    return CheckpointError("\n".join([*lines, *_faults(plan), *_advice(plan)]), plan.report())


def _faults(plan: Plan) -> list[str]:
    colliding = (f"{key} from {' and '.join(keys)}" for key, keys in plan.colliding.items())
    return [
        *_section("Missing from the source", plan.missing),
        *_section("Unexpected in the source", (_describe(plan, key) for key in plan.unexpected)),
        *_section("Mismatched", (f"{key} {why}" for key, why in plan.mismatched.items())),
        *_section("Colliding, with several values for one weight", colliding),
        *_unused_rules(plan),
    ]


def _advice(plan: Plan) -> list[str]:
    known = _about_monai(plan.target) or _about_averages(plan) or _about_peft_layout(plan)
    if certain := known or plan.renamed.conversion.advice | plan.refusals:
        return sorted(certain)
    if plan.target.values and plan.target.values.keys() <= {*plan.renamed.ignored}:
        return ["ignore covers every key of the model. Name only those that are to be left alone."]
    path = plan.target.source.path
    if path and plan.missing and (index := indexed_shards(path.parent).get(path.name)):
        return [f"The file is one shard of several. Pass {index}."]
    if any(_differs_across_a_tie(plan, name) for name in plan.colliding):
        return [
            "The model ties weights that differ in the source. Build the model without that tie."
        ]
    ideas = _about_names(plan) if plan.missing and plan.unexpected else []
    if plan.renamed.unused_rules():
        return ideas
    if count := len(plan.loads) + len(plan.accepted):
        ideas.append(f"strict=False would load {count} of {len(plan.target.values)} keys.")
    elif not ideas:
        ideas.append("Check that the checkpoint is this model's, or map its names with rename.")
    return ideas


def _about_monai(target: Target) -> list[str]:
    """The advice to use MONAI's adapter, if it would load the source whole."""
    if any(is_a(module, "monai") for module in target.modules.values()):
        with contextlib.suppress(CheckpointError):
            options = target.options._replace(converter=monai.convert, strict=True)
            trial = choose(Target(target.state, target.source, options))
            trial.check_values()
            if not trial.without_open_keys().is_refused:
                return [
                    "The source has an older layout of MONAI's. Pass the same arguments to "
                    "modelkit.adapters.monai.load_state_dict, which converts it."
                ]
    return []


def _about_averages(plan: Plan) -> list[str]:
    values = plan.renamed.entry.values
    mappings = (values, *(value for value in values.values() if isinstance(value, dict)))
    if not any(isinstance(mapping.get("shadow_params"), list) for mapping in mappings):
        return []
    return [
        "The source holds the state of an EMAModel, which lists its weights without their names. "
        "Make one with ema = EMAModel(model.parameters()), pass that state to ema.load_state_dict, "
        "and call ema.copy_to(model.parameters())."
    ]


def _about_peft_layout(plan: Plan) -> list[str]:
    """The options that load the weights of a model with an adapter into one without."""
    keys = [
        ".".join(plan.renamed.matcher.keys.unwrapped(k))
        for k in plan.unexpected
        if isinstance(k, str)
    ]
    if not any(".base_layer." in key for key in keys):
        return []
    rename = {**plan.renamed.rules.given, "*.base_layer": "*"}
    if any(key.startswith("base_model.model.") for key in keys):
        rename["base_model.model"] = ""
    # Of a module in modules_to_save, take the trained copy.
    copies = {found[0] for key in keys if (found := re.search(r"modules_to_save\.[^.]+", key))}
    rename |= {f"*.{name}": "*" for name in copies}
    trial = plan.with_rules(rename)
    if not trial.is_whole:
        return []
    # The keys that are left are the adapter's. Name each by its first part that the model lacks.
    ignore = set()
    for name in filter(None, map(trial.renamed.names.get, trial.unexpected)):
        unknown = [path for path in lineage(name) if path not in plan.target.modules]
        parent, _, part = (unknown or [name])[-1].rpartition(".")
        ignore.add(f"*.{part}" if parent else part)
    options = f"rename={rename}" + (f", ignore={tuple(sorted(ignore))}" if ignore else "")
    return [
        "The source was saved from a model with an adapter of PEFT's, and this model has none. If "
        f"the adapter was fused (merged) before the save, pass {options}. If it was not, that "
        "drops what the adapter has learned, so add the same adapter to the model instead. The "
        "checkpoint does not say which."
    ]


def _unused_rules(plan: Plan) -> list[str]:
    listed = ", ".join(map(repr, plan.renamed.unused_rules()))
    line = f"In rename, {listed} matches no key of the source. Correct or remove that rule."
    return [line] if listed else []


def _differs_across_a_tie(plan: Plan, name: str) -> bool:
    """Whether a key collides because the source has different values for its tied names."""
    names = {plan.renamed.names.get(key) for key in plan.colliding[name]}
    return len(names) > 1 and len(plan.weights.get(name, ())) > 1


def _about_names(plan: Plan) -> list[str]:
    rename, candidates = hints(plan)
    lines = []
    if rename is not None:
        selector = _selector(plan.renamed.entry, rename)
        lines.append(
            f"Names seem to have changed. Try rename={rename}."
            if selector is None
            else f"The model seems to be a part of the source. Try select={selector!r}."
        )
    if candidates:
        lines += [
            "The shapes of these layers agree, but modelkit cannot tell which is which. If you "
            "know, map them with rename:",
            *candidates,
        ]
    return lines


def _selector(entry: Entry, rename: dict[str, str]) -> str | None:
    """The `select` to use in place of a rule that strips a prefix, if other keys lie beside it."""
    (old, new), *others = rename.items()
    if others or new:
        return None
    part = sub_network(entry, parts_of(old))
    return part.selector() if 0 < len(part.values) < len(entry.values) else None


def _describe(plan: Plan, key: object) -> str:
    name = stands_for(plan.renamed.values[key])
    return f"{key}, a {name} that was left out" if name else str(key)


def _section(title: str, entries: Iterable[str]) -> list[str]:
    listed = [f"  {entry}" for entry in entries]
    if len(listed) > _SHOWN:
        shown = [*listed[:_SHOWN], f"  and {len(listed) - _SHOWN} more, in this error's report"]
    else:
        shown = listed
    return [f"{title} ({len(listed)}):", *shown] if listed else []
