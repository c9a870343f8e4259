"""Find the buffers that have become non-finite, and give them their earlier values back."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from modelkit._modules.walk import own_buffers, walk
from modelkit._torch.modules import buffer_slots
from modelkit.amp._debug.values import checkable_parts, dense_parts, has_data, kinds_in

Slot = tuple[nn.Module, str]


class Buffers:
    """The floating buffers and the counters in `root`, as they are now."""

    def __init__(self, root: nn.Module, *, back_up: bool) -> None:
        self.modules = [module for _, module in walk(root)]
        self.before = dict(self._current())
        self.exempt = {slot for slot, buffer in self.before.items() if _nonfinite_parts(buffer)}
        parts = list(filter(has_data, dense_parts(self.before.values()))) if back_up else []
        self.backups = [(part, part.data, part.clone()) for part in parts]

    def _current(self) -> Iterator[tuple[Slot, Tensor]]:
        for module in self.modules:
            for key, buffer in own_buffers(module):
                if buffer is not None and (checkable_parts([buffer]) or not buffer.dim()):
                    yield (module, key), buffer

    def corrupted(self) -> dict[Slot, Tensor]:
        """Those that hold a non-finite value and held none before."""
        current = [(slot, buffer) for slot, buffer in self._current() if slot not in self.exempt]
        return {slot: part for slot, buffer in current for part in _nonfinite_parts(buffer)}

    def is_new(self, slot: Slot, buffer: Tensor) -> bool:
        return slot not in self.before or self.before[slot].shape != buffer.shape

    def restore(self) -> None:
        """If any is corrupted, put all back, so that statistics and their counts still agree."""
        if self.backups and self.corrupted():
            with torch.inference_mode():
                for buffer, memory, values in self.backups:
                    if not memory.equal(values):
                        memory.copy_(values)
                    buffer.data = memory
            for (module, key), buffer in self.before.items():
                buffer_slots(module)[key] = buffer


def _nonfinite_parts(buffer: Tensor) -> list[Tensor]:
    return [part for part in checkable_parts([buffer]) if kinds_in(part)]
