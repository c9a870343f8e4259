"""Find the buffers that have turned non-finite, and give them their earlier values back."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from modelkit._checkpoint.apply.backup import Backup
from modelkit._modules.walk import own_buffers, walk
from modelkit._torch.modules import buffer_slots
from modelkit.amp._debug.nonfinite.values import checkable_parts, kinds_in


class Ruined(NamedTuple):
    module: nn.Module
    key: str
    tensor: Tensor
    is_new: bool
    """Whether there was no buffer of this name and shape before."""


class Buffers:
    """The buffers of `root` and its descendants, as they are now."""

    def __init__(self, root: nn.Module, *, back_up: bool) -> None:
        self.modules = [module for _, module in walk(root)]
        self.before = dict(self._current())
        self.exempt = {slot for slot, buffer in self.before.items() if _nonfinite_parts(buffer)}
        values = {str(index): buffer for index, buffer in enumerate(self.before.values())}
        self.backup = Backup([], [], values) if back_up and values else None

    def _current(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        for module in self.modules:
            for key, buffer in own_buffers(module):
                if buffer is not None and checkable_parts([buffer]):
                    yield (module, key), buffer

    def ruined(self) -> Iterator[Ruined]:
        for slot, buffer in self._current():
            for part in _nonfinite_parts(buffer) if slot not in self.exempt else ():
                is_new = slot not in self.before or self.before[slot].shape != buffer.shape
                yield Ruined(*slot, part, is_new)

    def restore(self) -> None:
        """If any is ruined, put all back, so that statistics and their counts still agree."""
        if self.backup is not None and any(self.ruined()):
            self.backup.restore()
            for (module, key), buffer in self.before.items():
                buffer_slots(module)[key] = buffer


def _nonfinite_parts(buffer: Tensor) -> list[Tensor]:
    return [part for part in checkable_parts([buffer]) if kinds_in(part)]
