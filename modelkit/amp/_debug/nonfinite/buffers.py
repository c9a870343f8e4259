"""Find the model's buffers that have turned non-finite, and give them their earlier values back."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.walk import own_buffers, walk
from modelkit._torch.modules import buffer_slots
from modelkit.amp._debug.nonfinite.values import FINITE, Kinds, dense_parts, is_checkable, kinds_in


class Slot(NamedTuple):
    """A buffer's place, which may hold one tensor after another."""

    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor | None:
        return buffer_slots(self.module).get(self.key)

    def parts(self) -> list[Tensor]:
        return [] if self.tensor is None else [*filter(is_checkable, dense_parts([self.tensor]))]


class Ruined(NamedTuple):
    name: str
    tensor: Tensor
    kinds: Kinds
    is_new: bool
    """Whether the model had no buffer of this name and shape when the block began."""
    can_restore: bool


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, dict.fromkeys(module for _, module in walk(model))
        self.slots: weakref.WeakKeyDictionary[Any, Slot] = weakref.WeakKeyDictionary()
        self.exempt: set[Slot] = set()
        """Those that were non-finite when the block began."""
        self.shapes: dict[Slot, list[torch.Size]] = {}
        self.overwritten: list[tuple[Slot, Tensor, Tensor]] = []
        """Since the last check: each view of a buffer that a faulty op wrote, and what it held."""
        self.replaced: dict[Slot, Tensor | None] = {}
        """Since the last check: the tensor that was there before another was assigned."""
        for slot in self._all():
            self.shapes[slot] = [part.shape for part in slot.parts()]
            self.slots.update({part.untyped_storage(): slot for part in slot.parts()})
            if any(map(kinds_in, slot.parts())):
                self.exempt.add(slot)

    def _all(self) -> list[Slot]:
        return [Slot(module, key) for module in self.modules for key, _ in own_buffers(module)]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.slots

    def note_write(self, tensor: Tensor, before: Tensor) -> None:
        if (slot := self.slots.get(tensor.untyped_storage())) and slot not in self.exempt:
            self.overwritten.append((slot, tensor, before))

    def note_assignment(self, module: nn.Module, key: str, tensor: Tensor | None) -> None:
        """Call it while the old tensor is still in place."""
        if module in self.modules and tensor is not None:
            slot = Slot(module, key)
            self.replaced.setdefault(slot, slot.tensor)
            self.slots.update({part.untyped_storage(): slot for part in dense_parts([tensor])})

    def ruined(self, everywhere: bool) -> Iterator[Ruined]:
        """Those that are non-finite now, among all or among those that were seen to change."""
        changed = dict.fromkeys([*(slot for slot, _, _ in self.overwritten), *self.replaced])
        for slot in self._all() if everywhere else changed:
            parts = slot.parts()
            for part in parts if slot not in self.exempt else ():
                if (kinds := kinds_in(part)) != FINITE:
                    paths = {module: path for path, module in walk(self.model, unwrap=True)}
                    name = f"{paths.get(slot.module, '')}.{slot.key}".lstrip(".")
                    is_new = self.shapes.get(slot) != [part.shape for part in parts]
                    yield Ruined(name, part, kinds, is_new, slot in changed)

    def restore(self) -> None:
        """Undo what has made buffers non-finite since the last check."""
        spoilt = [slot for slot in self.replaced if any(map(kinds_in, slot.parts()))]
        # This mode may write to every kind of tensor.
        with torch.inference_mode():
            for _, tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
        for slot in spoilt:
            if slot not in self.exempt:
                buffer_slots(slot.module)[slot.key] = self.replaced[slot]
        self.accept()

    def accept(self) -> None:
        self.overwritten.clear()
        self.replaced.clear()
