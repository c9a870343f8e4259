"""Compare a model with its snapshot after torch's loader, to see what became of each key."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from modelkit._checkpoint.apply.backup import Backup
from modelkit._checkpoint.apply.meta import stays_on_meta
from modelkit._checkpoint.apply.sharded import Ranks
from modelkit._checkpoint.apply.torch_loader import LoaderCall
from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_meta, is_same, pieces, place_of
from modelkit._checkpoint.plan.explain import refusal
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.report import CheckpointError, LoadReport


def compare(
    plan: Plan, keys: Iterable[str], call: LoaderCall, backup: Backup, ranks: Ranks
) -> LoadReport:
    """Refuse the load if the model's own code has left a key over, or dropped one of `keys`."""
    name, old = plan.target.name, plan.target.values
    with ranks.together():
        settled = plan.without_open_keys()
        _settle_wanted(settled, plan, call, backup)
        _settle_offered(settled, plan, call)
        if settled.is_refused:
            raise refusal(settled)
        filled = settled.accepted | call.supplied
        if left := {key: True for key in plan.wanted if key not in filled and is_meta(old[key])}:
            raise CheckpointError(stays_on_meta(name, left), settled.report())
        dropped = [k for k in keys if k in plan.loads and not _arrived(k, plan, call, backup)]
    # One rank's shard may happen to hold the right values already, so a key counts as dropped if
    # any rank finds it so.
    anywhere = {key for on_rank in ranks.gather(dropped) for key in on_rank}
    dropped = [key for key in plan.loads if key in anywhere]
    is_nothing_loaded = len(dropped) == len(plan.loads) + len(settled.accepted)
    if dropped and (plan.target.options.strict or is_nothing_loaded):
        raise CheckpointError(
            f"The keys fit, but {name}'s own loading code or a hook did not load {len(dropped)} of "
            f"them, such as {dropped[0]}. Its weights were put back. If that is meant, name them "
            "in ignore.",
            LoadReport(missing_keys=dropped),
        )
    return dataclasses.replace(settled.report(), missing_keys=[*settled.missing, *dropped])


def _settle_wanted(settled: Plan, plan: Plan, call: LoaderCall, backup: Backup) -> None:
    """Each of the model's open keys was loaded, excused by the code, or is still a fault."""
    has_read_source = any(map(call.has_read, plan.offered))
    loaded, excused = set(), set()
    for key in {*plan.wanted} - call.missing - call.misfits.keys():
        if has_read_source and (call.has_written(key) or _has_changed(key, plan, call, backup)):
            loaded.add(key)
        elif call.would_have_reported(key):
            excused.add(key)
    settled.accepted = {key for tie in plan.weights.values() if loaded & {*tie} for key in tie}
    settled.excused = plan.excused | excused
    faults = plan.mismatched | call.misfits
    settled.mismatched = {key: why for key, why in faults.items() if key not in settled.accepted}


def _settle_offered(settled: Plan, plan: Plan, call: LoaderCall) -> None:
    """Each of the source's open keys was used, discarded by the code, or is still unexpected."""
    used, discarded = [], []
    # If torch reports a key that the model's code has made, it is not known from which.
    is_certain = call.unexpected <= call.unknown
    for name, key in plan.offered.items():
        if name not in call.unknown or name in call.unexpected:
            continue
        if call.has_read(name):
            used.append(key)
        elif is_certain and call.would_have_reported(name):
            discarded.append(key)
    gone = {*used, *discarded}
    settled.unexpected = [key for key in plan.unexpected if key not in gone]
    settled.passed_over = [*plan.passed_over, *discarded]


def _arrived(key: str, plan: Plan, call: LoaderCall, backup: Backup) -> bool:
    """Whether the value for a key that fits is in the model, perhaps converted."""
    if key not in call.after:
        return False
    is_moved = place_of(call.after[key]) != place_of(plan.target.values[key])
    is_copied = call.has_read(key) and (is_moved or call.has_written(key))
    # get_extra_state need not return what was set, so torch's report has to do.
    is_set = is_extra_state(key) and call.has_torchs_report
    if key not in call.missing and (is_copied or is_set or _has_changed(key, plan, call, backup)):
        return True
    return _holds(call.after[key], call.given[key])


def _has_changed(key: str, plan: Plan, call: LoaderCall, backup: Backup) -> bool:
    if is_meta(plan.target.values[key]):
        # Such a tensor was given zeros, unless the source has a value under its name.
        return any(piece.any() for piece in pieces(call.after.get(key)))
    return not backup.is_unchanged(key, call.after.get(key))


def _holds(now: Any, expected: Any) -> bool:
    if isinstance(now, Tensor) and (is_dense(expected) or is_dtensor(expected)):
        expected = expected.to(now.dtype)
        # Old versions of torch stored a scalar with one dimension.
        expected = expected.squeeze() if now.dim() == 0 else expected
    return is_same(now, expected)
