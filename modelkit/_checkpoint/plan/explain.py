"""Say why a source does not fit a model, and what would help."""

from collections.abc import Iterable
from pathlib import Path

from modelkit._checkpoint.match.entries import Entry, sub_network
from modelkit._checkpoint.match.rename import split
from modelkit._checkpoint.plan.hints import hints
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.read.folders import index_of
from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._modules.classes import is_a

_SHOWN = 8


def explain(entry: Entry, plan: Plan, path: Path | None) -> str:
    """`path` is the file that was read, if any."""
    colliding = (f"{key} from {' and '.join(keys)}" for key, keys in plan.colliding.items())
    lines = [
        *_section("Missing from the source", plan.missing),
        *_section("Unexpected in the source", (_describe(plan, key) for key in plan.unexpected)),
        *_section("Mismatched", (f"{key} {why}" for key, why in plan.mismatched.items())),
        *_section("Colliding, with several values for one weight", colliding),
        *unused_rules(plan),
    ]
    if plan.conversion.advice:
        return "\n".join([*lines, *sorted(plan.conversion.advice)])
    if path is not None and plan.missing and (index := index_of(path)):
        return "\n".join([*lines, f"The file is one shard of several. Pass {index}."])
    if any(len(plan.target.weights.get(name, ())) > 1 for name in _untied_in_source(plan)):
        return "\n".join([*lines, _about_ties(plan)])
    advice = _about_names(entry, plan) if plan.missing and plan.unexpected else []
    if plan.loads:
        advice.append(
            f"strict=False would load {len(plan.loads)} of {len(plan.target.values)} keys."
        )
    elif not advice:
        advice.append("Check that the checkpoint is this model's, or map its names with rename.")
    return "\n".join([*lines, *advice])


def unused_rules(plan: Plan) -> list[str]:
    unused = [old for old in plan.rules.given if old not in plan.matcher.matched_rules]
    listed = ", ".join(map(repr, unused))
    return [f"In rename, {listed} matches no key of the source."] if unused else []


def _untied_in_source(plan: Plan) -> Iterable[str]:
    """The model's keys that collide because the source's keys for them have different names."""
    return (name for name, keys in plan.colliding.items() if len({*map(plan.names.get, keys)}) > 1)


def _about_ties(plan: Plan) -> str:
    cause = "The model ties weights that differ in the source."
    if is_a(plan.target.state.root, "transformers", "PreTrainedModel"):
        return f"{cause} Load the folder with {plan.target.name}.from_pretrained."
    return f"{cause} Build the model without that tie."


def _about_names(entry: Entry, plan: Plan) -> list[str]:
    rename, doubts = hints(plan)
    lines = []
    if rename is not None:
        selector = _selector(entry, plan, rename)
        lines.append(
            f"Names seem to have changed. Try rename={rename}."
            if selector is None
            else f"The model seems to be a part of the source. Try select={selector!r}."
        )
    if doubts:
        lines += [
            "The shapes of these layers agree, but modelkit cannot tell which is which. If you "
            "know, map them with rename:",
            *doubts,
        ]
    return lines


def _selector(entry: Entry, plan: Plan, rename: dict[str, str]) -> str | None:
    """The `select` to use in place of a rule that strips a prefix, if other keys lie beside it."""
    (old, new), *others = rename.items()
    if others or new:
        return None
    part = sub_network(entry, split(old))
    return part.selector() if 0 < len(part.values) < len(entry.values) else None


def _describe(plan: Plan, key: object) -> str:
    name = stands_for(plan.source[key])
    return f"{key}, a {name} that was left out" if name else str(key)


def _section(title: str, entries: Iterable[str]) -> list[str]:
    listed = [f"  {entry}" for entry in entries]
    if len(listed) > _SHOWN:
        shown = [*listed[:_SHOWN], f"  and {len(listed) - _SHOWN} more, in this error's report"]
    else:
        shown = listed
    return [f"{title} ({len(listed)}):", *shown] if listed else []
