"""Say why a source does not fit a model, and what would help."""

from collections.abc import Collection, Iterable

from modelkit._checkpoint.match.entries import Entry, sub_network
from modelkit._checkpoint.match.rename import split
from modelkit._checkpoint.plan.hints import hints
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.read.shards import indexed_shards
from modelkit._checkpoint.read.stand_ins import stands_for

_SHOWN = 8
_ABOUT_TIES = "The model ties weights that differ in the source. Build the model without that tie."


def explain(entry: Entry, plan: Plan, advice: Collection[str] = ()) -> str:
    """`advice` is certain, and takes the place of any other."""
    colliding = (f"{key} from {' and '.join(keys)}" for key, keys in plan.colliding.items())
    lines = [
        *_section("Missing from the source", plan.missing),
        *_section("Unexpected in the source", (_describe(plan, key) for key in plan.unexpected)),
        *_section("Mismatched", (f"{key} {why}" for key, why in plan.mismatched.items())),
        *_section("Colliding, with several values for one weight", colliding),
        *unused_rules(plan),
    ]
    if advice := advice or plan.conversion.advice:
        return "\n".join([*lines, *sorted(advice)])
    path = plan.target.source.path
    if path and plan.missing and (index := indexed_shards(path.parent).get(path.name)):
        return "\n".join([*lines, f"The file is one shard of several. Pass {index}."])
    if any(len(plan.weights.get(name, ())) > 1 for name in _untied_in_source(plan)):
        return "\n".join([*lines, _ABOUT_TIES])
    ideas = _about_names(entry, plan) if plan.missing and plan.unexpected else []
    if count := len(plan.loads) + len(plan.accepted):
        ideas.append(f"strict=False would load {count} of {len(plan.target.values)} keys.")
    elif not ideas:
        ideas.append("Check that the checkpoint is this model's, or map its names with rename.")
    return "\n".join([*lines, *ideas])


def unused_rules(plan: Plan) -> list[str]:
    unused = [old for old in plan.rules.given if old not in plan.matcher.matched_rules]
    listed = ", ".join(map(repr, unused))
    return [f"In rename, {listed} matches no key of the source."] if unused else []


def _untied_in_source(plan: Plan) -> Iterable[str]:
    """The model's keys that collide because the source's keys for them have different names."""
    return (name for name, keys in plan.colliding.items() if len({*map(plan.names.get, keys)}) > 1)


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
