"""Say why a source does not fit a model, and which `rename` would help."""

from collections.abc import Iterable

from modelkit._checkpoint.names import Parts, likely_renames, split
from modelkit._checkpoint.plan import Plan
from modelkit._checkpoint.save import State
from modelkit._checkpoint.values import shape_of

_SHOWN, _TRIED = 8, 24


def explain(plan: Plan, model: State, rename: dict[Parts, Parts]) -> str:
    colliding = (f"{key} from {' and '.join(keys)}" for key, keys in plan.colliding.items())
    lines = [
        *_section("Missing from the source", plan.missing),
        *_section("Unexpected in the source", map(str, plan.unexpected)),
        *_section("Mismatched", (f"{key} {why}" for key, why in plan.mismatched.items())),
        *_section("Colliding, with several values for one weight", colliding),
    ]
    if plan.conversion.advice:
        return "\n".join([*lines, *sorted(plan.conversion.advice)])
    better = _suggest(plan, model, rename)
    if better != rename:
        shown = {".".join(old): ".".join(new) for old, new in better.items()}
        lines.append(f"Names seem to have changed. Try rename={shown}.")
    if plan.loads:
        lines.append(f"strict=False would load {len(plan.loads)} of {len(model.values)} keys.")
    elif better == rename:
        lines.append("Check that the checkpoint is this model's, or map its names with rename.")
    return "\n".join(lines)


def _section(title: str, entries: Iterable[str]) -> list[str]:
    listed = [f"  {entry}" for entry in entries]
    if len(listed) > _SHOWN:
        shown = [*listed[:_SHOWN], f"  and {len(listed) - _SHOWN} more, in this error's report"]
    else:
        shown = listed
    return [f"{title} ({len(listed)}):", *shown] if listed else []


def _suggest(plan: Plan, model: State, rename: dict[Parts, Parts]) -> dict[Parts, Parts]:
    """Extend `rename` by each likely rule that, when tried, really loads more."""
    rejected = set()
    for _ in range(_TRIED):
        keys = [key for key in plan.unexpected if isinstance(key, str)]
        unexpected = {plan.matcher.unwrapped(key): shape_of(plan.source[key]) for key in keys}
        missing = {split(key): shape_of(model.values[key]) for key in plan.missing}
        rule = next(
            (rule for rule in likely_renames(unexpected, missing) if rule not in rejected), None
        )
        if rule is None:
            break
        rejected.add(rule)
        extended = {**rename, rule[0]: rule[1]}
        trial = Plan(model, plan.given, extended, plan.convert)
        if trial.loads.keys() > plan.loads.keys():
            plan, rename = trial, extended
    return rename
