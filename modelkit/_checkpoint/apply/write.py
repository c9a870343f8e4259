"""Carry out a plan, check that it happened, and put the old weights back if not."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from modelkit._checkpoint.apply.backup import Backup, copied
from modelkit._checkpoint.apply.meta import MetaTensors
from modelkit._checkpoint.apply.own_code import is_plain, load_and_check, roll_back
from modelkit._checkpoint.apply.sharded import Ranks, own_shard
from modelkit._checkpoint.match.bare import is_extra_state
from modelkit._checkpoint.memory import memory_of, pieces
from modelkit._checkpoint.plan.plan import Plan, Stream
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import State, take_state


def apply(plan: Plan, meta: MetaTensors, stream: Stream, ranks: Ranks, strict: bool) -> list[str]:
    """Returns the keys that the model's own code did not load. With `strict` they are an error."""
    model = plan.target.state
    values = plan.values()
    # A source value that lies in the model's own memory could be overwritten before it is read.
    in_use = {memory_of(piece) for value in model.values.values() for piece in pieces(value)}
    for name, value in values.items():
        if not is_extra_state(name) and any(memory_of(p) in in_use for p in pieces(value)):
            values[name] = copied(value)
    once = {name: value for name, value in values.items() if name in plan.target.weights}

    if is_plain(model, values):
        backup = Backup({name: model.values[name] for name in once})
        with _or_roll_back(model, meta.undo, backup.restore):
            _fill(model, once, meta, stream)
        return []

    backup = Backup(model.values, model.root)
    with _or_roll_back(model, meta.undo, lambda: roll_back(model, backup)):
        with ranks.together():
            # Fill the weights that were on the meta device first, so that none is left with
            # uninitialised memory if the model's own code skips it.
            _fill(model, {name: once[name] for name in meta.keys if name in once}, meta, stream)
        with ranks.together():
            dropped = load_and_check(plan, values, backup, is_sharded=bool(ranks.groups))
        # One rank's shard may happen to hold the right values already, so a key counts as dropped
        # if any rank finds it so.
        anywhere = {name for names in ranks.gather(dropped) for name in names}
        dropped = [name for name in values if name in anywhere]
        if dropped and (strict or len(dropped) == len(values)):
            raise CheckpointError(
                f"The keys fit, but {plan.target.name}'s own loading code or a hook did not load "
                f"{len(dropped)} of them, such as {dropped[0]}. Its weights were put back. If "
                "that is meant, name them in ignore.",
                LoadReport(missing_keys=dropped),
            )
    return dropped


@contextlib.contextmanager
def _or_roll_back(model: State, *steps: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for step in steps:
            step()
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        raise CheckpointError(
            f"The keys fit, but {type(model.root).__name__} failed to load them, and its weights "
            f"were put back. {type(error).__name__}: {error}"
        ) from error


def _fill(model: State, values: Mapping[str, Any], meta: MetaTensors, stream: Stream) -> None:
    """Copy `values` straight into the model's tensors."""
    targets = model.values
    if meta.keys:
        meta.materialise()
        targets = take_state(model.root, loading=False).values
    with torch.no_grad():
        for name, value in stream(values):
            target = targets[name]
            target.copy_(own_shard(value.reshape(()) if target.dim() == 0 else value, target))
