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
    """Check what the model's own loading code did, and return the load's report.

    Raise if keys that still do not fit refuse the load, or if a tensor got no value and would stay
    on the meta device. Also raise if the code skipped one of `keys`, unless `strict` is False and
    something else was loaded.
    """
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
    """Record in `settled` what the model's loading code did with each key in `plan.wanted`.

    It loaded the key, allowed it to be missing, or left it missing or mismatched.
    """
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
    """Record in `settled` what the model's loading code did with each key in `plan.offered`.

    It used the key, discarded it on purpose, or left it unexpected.
    """
    used, discarded = [], []
    # The model's code may rename a key to one that torch then reports as unexpected. There is no
    # telling which source key that was, so no key then counts as discarded on purpose.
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
    # get_extra_state need not return what was set, so extra state cannot be compared. It counts as
    # loaded unless torch reports it as missing.
    is_set = is_extra_state(key) and call.has_torchs_report
    if key not in call.missing and (is_copied or is_set or _has_changed(key, plan, call, backup)):
        return True
    return _holds(call.after[key], call.given[key])


def _has_changed(key: str, plan: Plan, call: LoaderCall, backup: Backup) -> bool:
    if is_meta(plan.target.values[key]):
        # write.py filled this meta tensor with zeros before the loader ran, unless the source has a
        # fitting value for it. So a nonzero element shows that something was loaded.
        return any(piece.any() for piece in pieces(call.after.get(key)))
    return not backup.is_unchanged(key, call.after.get(key))


def _holds(now: Any, expected: Any) -> bool:
    if isinstance(now, Tensor) and (is_dense(expected) or is_dtensor(expected)):
        expected = expected.to(now.dtype)
        # Old versions of torch stored a scalar with one dimension.
        expected = expected.squeeze() if now.dim() == 0 else expected
    return is_same(now, expected)
