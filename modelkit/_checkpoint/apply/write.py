"""Carry out a plan whole, or leave the model as it was.

First comes all that can be undone: tensors on the meta device get memory and values, and modules
with loading code of their own are backed up, loaded by torch and compared. The plain copies into
the other modules come last.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from modelkit._checkpoint.apply.backup import Backup, copied, tensors_of
from modelkit._checkpoint.apply.interrupts import Interrupts
from modelkit._checkpoint.apply.meta import MetaTensors, stays_on_meta
from modelkit._checkpoint.apply.observer import Observer, Postponed
from modelkit._checkpoint.apply.own_code import OwnCode
from modelkit._checkpoint.apply.plain import fill, plain_keys
from modelkit._checkpoint.apply.sharded import Ranks, own_shard
from modelkit._checkpoint.memory import Deferred, computed, memory_of, pieces, place_of
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.plan import OpenKeys, Plan
from modelkit._checkpoint.read.handle import FileChangedError
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import take_state
from modelkit._torch.modules import parameter_slots

Refusal = Callable[..., CheckpointError]
"""Makes the error for keys that do not fit. It takes any further lines for the message."""


class _OwnCodeError(Exception):
    """The model's own code raised, and the model is as it was. The message has what it raised."""


def write(plan: Plan, pending: OpenKeys, ranks: Ranks, strict: bool, refusal: Refusal) -> list[str]:
    """Returns the keys that fit, but that the model's own code did not load."""
    try:
        return _Writer(plan, pending, ranks, strict, refusal).write()
    except _OwnCodeError as error:
        if plan.is_refused(strict):
            note = f"Its own loading code failed, and its weights were put back. {error}"
            raise refusal(note) from error.__cause__
        if not pending.offered:
            raise CheckpointError(
                f"The keys fit, but {plan.target.name} failed to load them, and its weights were "
                f"put back. {error}"
            ) from error.__cause__
    # The model's code cannot take the keys that do not fit, and strict=False asks to skip those.
    return write(plan, OpenKeys({}, []), ranks, strict, refusal)


class _Writer:
    def __init__(
        self, plan: Plan, pending: OpenKeys, ranks: Ranks, strict: bool, refusal: Refusal
    ) -> None:
        self._plan, self._pending, self._ranks = plan, pending, ranks
        self._strict, self._refusal = strict, refusal
        self._name, self._root = plan.target.name, plan.target.state.root
        self._source = plan.target.source
        self._meta = MetaTensors(plan, pending.wanted)
        self._backup: Backup | None = None
        values = self._values()
        keys = plain_keys(plan, values)
        self._plain = {name: value for name, value in values.items() if name in keys}
        self._others = {name: value for name, value in values.items() if name not in keys}

    def write(self) -> list[str]:
        dropped: list[str] = []
        with Interrupts() as interrupts:
            with self._or_roll_back() as undo:
                if self._others or self._plan.target.loaders.any_code:
                    self._backup = self._back_up()
                targets = self._give_memory(undo)
                with interrupts.allowed(), self._ranks.together():
                    waiting, code = self._fill_what_was_on_meta(targets), None
                    if self._backup is not None:
                        code, waiting = self._run_own_code(targets, waiting, self._backup)
                    self._source.check_one_save()
                if code is not None:
                    dropped = self._judge(code)
            self._copy_for_good(targets, waiting)
            self._meta.finish()
        return dropped

    def _values(self) -> dict[str, Any]:
        """A value that lies in the model's own memory is copied, or it could be overwritten."""
        plan = self._plan
        values = plan.values() | {
            n: plan.renamed.values[k] for n, k in self._pending.offered.items()
        }
        if self._source.files:
            return values
        in_use = {memory_of(p) for value in plan.target.values.values() for p in pieces(value)}
        for name, value in values.items():
            inputs = value.inputs.values() if isinstance(value, Deferred) else [value]
            if any(memory_of(piece) in in_use for part in inputs for piece in pieces(part)):
                values[name] = copied(computed(value))
        return values

    def _back_up(self) -> Backup:
        loaders, old = self._plan.target.loaders, self._plan.target.values
        with_code = [module for path, module in loaders.modules if lies_in(path, loaders.any_code)]
        values = {n: v for n, v in old.items() if n in self._others or lies_in(n, loaders.any_code)}
        return Backup([module for _, module in loaders.modules], with_code, values)

    def _give_memory(self, undo: contextlib.ExitStack) -> Mapping[str, Any]:
        """To the tensors on the meta device, and those that leave a tie. Returns the state dict."""
        undo.callback(self._meta.undo)
        self._meta.materialise()
        untied = {
            n: m for n, m in self._plan.renamed.conversion.untied.items() if n in self._plan.loads
        }
        for key, module in untied.items():
            slots, name = parameter_slots(module), key.rpartition(".")[2]
            undo.callback(slots.update, {name: slots[name]})
            with torch.inference_mode(False):
                slots[name] = nn.Parameter(torch.empty_like(slots[name]), slots[name].requires_grad)
        if self._meta.keys or untied:
            return take_state(self._root, loading=False).values
        return self._plan.target.values

    def _fill_what_was_on_meta(self, targets: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the other plain values, which overwrite real weights."""
        on_meta, plain = {*self._meta.keys}, self._plain
        fill(targets, {n: plain[n] for n in self._plan.weights if n in plain and n in on_meta})
        rest = {name: value for name, value in plain.items() if name not in on_meta}
        # A single file is read wholly before anything happens that cannot be undone.
        return computed(rest) if on_meta and not self._source.is_sharded else rest

    def _run_own_code(
        self, targets: Mapping[str, Any], waiting: Mapping[str, Any], backup: Backup
    ) -> tuple[OwnCode, dict[str, Any]]:
        """Also returns the plain values that are still to be copied."""
        plan, loaders, on_meta = self._plan, self._plan.target.loaders, {*self._meta.keys}
        # The model's code may change the values that it gets. That matters if they are the user's,
        # or if they may be needed for a second attempt.
        is_shared = not self._source.files or bool(self._pending.offered and not self._strict)
        state = {name: targets[name] for name in self._plain}
        for name, value in self._others.items():
            value = computed(value)
            # Leave no tensor with uninitialised memory, even if the model's code skips it.
            if name in on_meta and name in plan.loads:
                fill(targets, {name: value})
            value = copied(value) if is_shared and lies_in(name, loaders.take_values) else value
            state[name] = own_shard(value, targets[name]) if name in plan.loads else value
        for piece in (piece for n in on_meta - plan.loads.keys() for piece in pieces(targets[n])):
            piece.zero_()
        plain_modules = (m for path, m in loaders.modules if not lies_in(path, loaders.any_code))
        inside = {place_of(targets.get(name)) for name in self._others}
        outside = [t for m in plain_modules for t in tensors_of(m) if place_of(t) not in inside]
        postponed = Postponed(waiting, targets, outside, backup.add)
        code = OwnCode(plan, self._pending, backup, Observer(postponed))
        code.run(state | postponed.placeholders)
        return code, postponed.waiting

    def _judge(self, code: OwnCode) -> list[str]:
        """Refuse the load if the model's code has left a key over. Returns the dropped keys."""
        plan = self._plan
        with self._ranks.together():
            dropped = [n for n in self._others if n in plan.loads and not code.has_loaded(n)]
            plan.settle(code.settlement())
            if plan.is_refused(self._strict):
                raise self._refusal()
            filled = {*plan.loads, *plan.accepted, *code.supplied}
            if left := {key: True for key in self._meta.keys if key not in filled}:
                raise CheckpointError(stays_on_meta(self._name, left), plan.report())
        # One rank's shard may happen to hold the right values already, so a key counts as dropped
        # if any rank finds it so.
        anywhere = {name for names in self._ranks.gather(dropped) for name in names}
        dropped = [name for name in plan.loads if name in anywhere]
        if dropped and (self._strict or len(dropped) == len(plan.loads) + len(plan.accepted)):
            raise CheckpointError(
                f"The keys fit, but {self._name}'s own loading code or a hook did not load "
                f"{len(dropped)} of them, such as {dropped[0]}. Its weights were put back. If "
                "that is meant, name them in ignore.",
                LoadReport(missing_keys=dropped),
            )
        return dropped

    def _copy_for_good(self, targets: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """These copies have no backup. They fail only if a shard changes, or memory runs out."""
        why, cause = None, None
        try:
            if values:
                fill(targets, {name: values[name] for name in self._plan.weights if name in values})
                self._source.check_one_save()
        except FileChangedError as error:
            why = f"{error.path} changed while the shards were being read."
        except BaseException as error:
            why, cause = f"A copy failed with {type(error).__name__}: {error}", error
        if why := next(filter(None, self._ranks.gather(why)), None):
            raise self._mixed(why) from cause

    @contextlib.contextmanager
    def _or_roll_back(self) -> Iterator[contextlib.ExitStack]:
        undo = contextlib.ExitStack()
        try:
            yield undo
        except BaseException as error:
            try:
                undo.close()
                changed = []
                if self._backup is not None:
                    self._backup.restore()
                    changed = self._backup.changed(take_state(self._root, loading=False).values)
            except BaseException as second:
                raise self._mixed(
                    f"The load failed, and so did the rollback: {second!r}"
                ) from error
            if changed:
                why = f"The load failed with {error!r}, and {changed[0]} could not be put back"
                raise self._mixed(why) from error
            if isinstance(error, CheckpointError) or not isinstance(error, Exception):
                raise
            raise _OwnCodeError(f"{type(error).__name__}: {error}") from error

    def _mixed(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self._name} now has a mix of old and new values. Load it again, or build it anew, "
            f"before you use it. {why}"
        )
