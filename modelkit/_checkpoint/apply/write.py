"""Carry out a plan whole, or leave the model as it was.

First comes all that can fail, with a way back: new memory, and the model's own loading code. The
plain copies come last.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from modelkit._checkpoint.apply.backup import Backup, copied
from modelkit._checkpoint.apply.interrupts import Interrupts
from modelkit._checkpoint.apply.meta import MetaTensors, stays_on_meta
from modelkit._checkpoint.apply.own_code import OwnCode
from modelkit._checkpoint.apply.plain import Postponed, fill, plain_keys
from modelkit._checkpoint.apply.sharded import Ranks
from modelkit._checkpoint.apply.watch import Watch
from modelkit._checkpoint.match.bare import is_extra_state
from modelkit._checkpoint.memory import is_dtensor, memory_of, pieces
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.plan import OpenKeys, Plan, Stream
from modelkit._checkpoint.read.stream import Derived, computed
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import take_state
from modelkit._torch.modules import parameter_slots


class _OwnCodeError(Exception):
    """The model's own code raised, and the model is as it was. The message has what it raised."""


class Writer:
    def __init__(self, plan: Plan, pending: OpenKeys, stream: Stream, ranks: Ranks) -> None:
        self._plan, self._pending, self._stream, self._ranks = plan, pending, stream, ranks
        self._name, self._root = plan.target.name, plan.target.state.root
        self._meta = MetaTensors(plan, pending.wanted)
        self._backup: Backup | None = None

    def write(self, strict: bool, refusal: Callable[..., CheckpointError]) -> list[str]:
        """Returns the keys that fit but that the model's own code did not load.

        `refusal` makes the error for keys that do not fit, with any further lines.
        """
        try:
            return self._attempt(strict, refusal)
        except _OwnCodeError as error:
            if self._plan.is_refused(strict):
                note = f"Its own loading code failed, and its weights were put back. {error}"
                raise refusal(note) from error.__cause__
            if not self._pending.offered:
                raise CheckpointError(
                    f"The keys fit, but {self._name} failed to load them, and its weights were put "
                    f"back. {error}"
                ) from error.__cause__
        # It cannot take the keys that do not fit, and strict=False asks to skip those.
        return Writer(self._plan, OpenKeys({}, []), self._stream, self._ranks).write(
            strict, refusal
        )

    def _attempt(self, strict: bool, refusal: Callable[[], CheckpointError]) -> list[str]:
        plan, dropped = self._plan, []
        values = self._values()
        keys = plain_keys(plan, values)
        plain = {name: value for name, value in values.items() if name in keys}
        others = {name: value for name, value in values.items() if name not in keys}
        items = self._stream({name: plain[name] for name in plan.weights if name in plain})
        if others or plan.target.loaders.any_code:
            self._backup = self._back_up(others)
        with Interrupts() as interrupts:
            loaded: set[str] = set()
            with self._or_roll_back() as undo:
                targets = self._give_memory(undo)
                if self._backup is not None:
                    postponed = Postponed(plan, plain, targets, self._backup)
                    code = OwnCode(plan, self._pending, watch := Watch(postponed.before_call))
                    with interrupts.allowed(), self._ranks.together():
                        state = self._for_own_code(others, targets, watch)
                        code.run(
                            postponed.placeholders | state, is_sharded=bool(self._ranks.groups)
                        )
                        dropped, loaded = code.dropped(others, self._backup), postponed.loaded
                        code.settle(self._backup)
                    dropped = self._judge(code, dropped, strict, refusal)
            try:
                fill(targets, (item for item in items if item[0] not in loaded))
            except BaseException as error:
                raise self._mixed(f"A copy failed with {type(error).__name__}: {error}") from error
            self._meta.tie()
        return dropped

    def _values(self) -> dict[str, Any]:
        """A value that lies in the model's own memory is copied, or it could be overwritten."""
        plan = self._plan
        values = plan.values() | {n: plan.source[k] for n, k in self._pending.offered.items()}
        if plan.target.source.files:
            return values
        in_use = {memory_of(p) for value in plan.target.values.values() for p in pieces(value)}
        for name, value in values.items():
            inputs = value.inputs.values() if isinstance(value, Derived) else [value]
            if any(memory_of(piece) in in_use for part in inputs for piece in pieces(part)):
                values[name] = copied(computed(value))
        return values

    def _back_up(self, others: Mapping[str, Any]) -> Backup:
        loaders, old = self._plan.target.loaders, self._plan.target.values
        with_code = [module for path, module in loaders.modules if lies_in(path, loaders.any_code)]
        values = {n: v for n, v in old.items() if n in others or lies_in(n, loaders.any_code)}
        return Backup([module for _, module in loaders.modules], with_code, values)

    def _give_memory(self, undo: contextlib.ExitStack) -> Mapping[str, Any]:
        """To the tensors on the meta device, and those that leave a tie. Returns the state dict."""
        undo.callback(self._meta.undo)
        self._meta.materialise()
        untied = {n: m for n, m in self._plan.conversion.untied.items() if n in self._plan.loads}
        for key, module in untied.items():
            slots, name = parameter_slots(module), key.rpartition(".")[2]
            undo.callback(slots.update, {name: slots[name]})
            with torch.inference_mode(False):
                slots[name] = nn.Parameter(torch.empty_like(slots[name]), slots[name].requires_grad)
        if self._meta.keys or untied:
            return take_state(self._root, loading=False).values
        return self._plan.target.values

    def _for_own_code(
        self, values: Mapping[str, Any], targets: Mapping[str, Any], watch: Watch
    ) -> dict[str, Any]:
        plan = self._plan
        # Fill the weights that were on the meta device first, so that none is left with
        # uninitialised memory if the model's own code skips it.
        filled = {name for name in self._meta.keys if name in values and name in plan.loads}
        fill(targets, self._stream({name: values[name] for name in filled}))
        state = dict(values)
        for name, value in self._stream(values):
            if is_dtensor(targets.get(name)):
                state[name] = value
            elif lies_in(name, plan.target.loaders.take_values):
                state[name] = copied(value)
            else:
                # Passing a filled weight makes torch's copy a no-op, which does not read the file.
                state[name] = targets[name] if name in filled else value
            if not is_extra_state(name):
                watch.mark(state[name], {name})
        return state

    def _judge(
        self, code: OwnCode, dropped: list[str], strict: bool, refusal: Callable[[], Exception]
    ) -> list[str]:
        plan = self._plan
        with self._ranks.together():
            if plan.is_refused(strict):
                raise refusal()
            filled = {*plan.loads, *plan.accepted, *code.supplied}
            if left := {key: True for key in self._meta.keys if key not in filled}:
                raise CheckpointError(stays_on_meta(self._name, left), plan.report())
        # One rank's shard may happen to hold the right values already, so a key counts as dropped
        # if any rank finds it so.
        anywhere = {name for names in self._ranks.gather(dropped) for name in names}
        dropped = [name for name in plan.loads if name in anywhere]
        if dropped and (strict or len(dropped) == len(plan.loads) + len(plan.accepted)):
            raise CheckpointError(
                f"The keys fit, but {self._name}'s own loading code or a hook did not load "
                f"{len(dropped)} of them, such as {dropped[0]}. Its weights were put back. If "
                "that is meant, name them in ignore.",
                LoadReport(missing_keys=dropped),
            )
        return dropped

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
