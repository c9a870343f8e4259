"""Carry out a plan whole, or leave the model as it was.

All that can be undone comes first. Tensors on the meta device get memory and values. If the model
has loading code of its own, we take a snapshot, call torch's loader and compare. The plain copies
come last, since they have no snapshot.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from modelkit._checkpoint.apply.backup import Backup, copied
from modelkit._checkpoint.apply.compare import compare
from modelkit._checkpoint.apply.interrupts import Interrupts
from modelkit._checkpoint.apply.meta import MetaTensors
from modelkit._checkpoint.apply.plain import fill, plain_keys
from modelkit._checkpoint.apply.sharded import Ranks, own_shard
from modelkit._checkpoint.apply.torch_loader import LoaderCall
from modelkit._checkpoint.memory import Deferred, computed, pieces, storage_key
from modelkit._checkpoint.plan.explain import refusal
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.read.handle import FileChangedError
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import take_state
from modelkit._torch.modules import parameter_slots

Values = Mapping[str, Any]


class _OwnCodeError(Exception):
    """The model's own code raised, and the model is as it was. The message has what it raised."""


def write(plan: Plan, ranks: Ranks) -> LoadReport:
    try:
        return _attempt(plan, ranks)
    except _OwnCodeError as error:
        fitting = plan.without_open_keys()
        if fitting.is_refused:
            note = f"Its own loading code failed, and its weights were put back. {error}"
            raise refusal(fitting, note) from error.__cause__
        if not plan.offered:
            raise CheckpointError(
                f"The keys fit, but {plan.target.name} failed to load them, and its weights were "
                f"put back. {error}"
            ) from error.__cause__
    # The model's code cannot take the keys that do not fit, and strict=False asks to skip those.
    return write(fitting, ranks)


def _attempt(plan: Plan, ranks: Ranks) -> LoadReport:
    target, meta, report = plan.target, MetaTensors(plan), plan.report()
    first, for_torch, last = _divide(plan, meta.keys)
    with Interrupts() as interrupts:
        with _undone_on_error(target.name) as undo:
            backup = Backup(target, for_torch) if for_torch or target.loaders.paths else None
            if backup:
                undo.callback(backup.restore)
            tensors = _give_memory(plan, meta, undo)
            with interrupts.allowed(), ranks.together():
                fill(tensors, first)
                if meta.keys and not target.source.is_sharded:
                    # A single file is read wholly before anything happens that cannot be undone.
                    last = computed(last)
                if backup:
                    call = LoaderCall(plan, _state_for_torch(plan, for_torch, tensors, meta.keys))
                target.source.check_files_unchanged()
            if backup:
                report, tensors = compare(plan, for_torch, call, backup, ranks), call.after
        _copy_without_backup(plan, tensors, last, ranks)
        meta.finish()
    return report


def _divide(plan: Plan, on_meta: set[str]) -> tuple[Values, Values, Values]:
    """The values to copy into new memory, to hand to torch's loader, and to copy at the end."""
    values = _values(plan)
    plain, reach = plain_keys(plan, values), plan.target.loaders.reach
    first: dict[str, Any] = {}
    for_torch: dict[str, Any] = {}
    last: dict[str, Any] = {}
    for name, value in values.items():
        if name not in plain or (name not in on_meta and lies_in(name, reach)):
            for_torch[name] = value
        elif name in plan.weights:
            (first if name in on_meta else last)[name] = value
    return first, for_torch, last


def _values(plan: Plan) -> Values:
    """A value that lies in the model's own memory is copied, or it could be overwritten."""
    values = {name: plan.renamed.values[key] for name, key in (plan.loads | plan.offered).items()}
    if plan.target.source.files:
        return values
    in_use = {storage_key(p) for value in plan.target.values.values() for p in pieces(value)}
    for name, value in values.items():
        inputs = value.inputs.values() if isinstance(value, Deferred) else [value]
        if any(storage_key(piece) in in_use for part in inputs for piece in pieces(part)):
            values[name] = copied(computed(value))
    return values


def _give_memory(plan: Plan, meta: MetaTensors, undo: contextlib.ExitStack) -> Values:
    """Allocate memory for meta tensors and for weights being untied. Return the state dict."""
    undo.callback(meta.undo)
    meta.materialise()
    untied = {n: m for n, m in plan.renamed.conversion.untied.items() if n in plan.loads}
    for key, module in untied.items():
        slots, name = parameter_slots(module), key.rpartition(".")[2]
        undo.callback(slots.update, {name: slots[name]})
        with torch.inference_mode(False):
            slots[name] = nn.Parameter(torch.empty_like(slots[name]), slots[name].requires_grad)
    state = plan.target.state
    return (take_state(state.root, loading=False) if meta.keys or untied else state).values


def _state_for_torch(plan: Plan, values: Values, targets: Values, on_meta: set[str]) -> Values:
    # The model's code may change the values that it gets. That matters if they are the user's, or
    # if they may be needed for a second attempt.
    must_stay = not plan.target.source.files or (plan.offered and not plan.target.options.strict)
    # Weights that were on the meta device and have their values already are passed as they are.
    filled = (name for name in plan.loads if name in on_meta and name not in values)
    state = {name: targets[name] for name in filled if lies_in(name, plan.target.loaders.reach)}
    for name, value in values.items():
        value = computed(value)
        # Leave no tensor with uninitialised memory, even if the model's code skips it.
        if name in on_meta and name in plan.loads:
            fill(targets, {name: value})
        value = copied(value) if must_stay and lies_in(name, plan.target.loaders.paths) else value
        state[name] = own_shard(value, targets[name]) if name in plan.loads else value
    for piece in (piece for name in on_meta - plan.loads.keys() for piece in pieces(targets[name])):
        piece.zero_()
    return state


def _copy_without_backup(plan: Plan, targets: Values, values: Values, ranks: Ranks) -> None:
    """This fails only if a shard changes, or memory runs out."""
    why, cause = None, None
    try:
        if values:
            fill(targets, values)
            plan.target.source.check_files_unchanged()
    except FileChangedError as error:
        why = f"{error.path} changed while the shards were being read."
    except BaseException as error:
        why, cause = f"A copy failed with {type(error).__name__}: {error}", error
    if why := next(filter(None, ranks.gather(why)), None):
        raise _mixed(plan.target.name, why) from cause


@contextlib.contextmanager
def _undone_on_error(model: str) -> Iterator[contextlib.ExitStack]:
    undo = contextlib.ExitStack()
    try:
        yield undo
    except BaseException as error:
        try:
            undo.close()
        except BaseException as second:
            why = f"The load failed with {error!r}, and the rollback with {second!r}."
            raise _mixed(model, why) from error
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        raise _OwnCodeError(f"{type(error).__name__}: {error}") from error


def _mixed(model: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"{model} now has a mix of old and new values. Load it again, or build it anew, before you "
        f"use it. {why}"
    )
