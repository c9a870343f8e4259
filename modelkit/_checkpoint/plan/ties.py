"""The keys of a model that share memory: as one tied weight, or as overlapping views."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.memory import as_bytes, is_dtensor, is_same, pieces, place_of, storage_key


def aliases(values: Mapping[str, Any]) -> list[list[str]]:
    """The keys, grouped by the weight that they name."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key, value in values.items():
        groups[(not is_extra_state(key) and place_of(value)) or key].append(key)
    return list(groups.values())


class Overlap:
    """Different views of one stretch of memory, such as a weight and its transpose.

    Strided views can interleave without sharing a byte, so writes are tried on a scratch buffer.
    """

    def __init__(self, views: list[tuple[str, int, Tensor]]) -> None:
        self.views = views
        """A key, the index of a piece of its value, and that piece."""
        self.keys = list(dict.fromkeys(key for key, _, _ in views))
        spans = [_span(view) for _, _, view in views]
        self._start = min(start for start, _ in spans)
        self._size = max(end for _, end in spans) - self._start

    def disagree(self, new: Mapping[str, Any]) -> bool:
        """Whether the `new` values of some keys disagree on the memory that they share."""
        scratch = self._scratch()
        writes = []
        for key, index, view in self.views:
            if index < len(parts := pieces(new.get(key))) and parts[index].numel() == view.numel():
                value = parts[index].detach().to("cpu", view.dtype).reshape(view.shape)
                writes.append((self._bytes(scratch, view), as_bytes(value)))
        for target, value in writes:
            target.copy_(value)
        return not all(is_same(target, value) for target, value in writes)

    def also_changed_by(self, written: set[str]) -> Iterator[tuple[str, bool]]:
        """The other keys that writing these keys changes, and whether it sets all their values."""
        scratch = self._scratch()
        for key, _, view in self.views:
            if key in written:
                self._bytes(scratch, view).fill_(1)
        for key, _, view in self.views:
            if key not in written and (marks := self._bytes(scratch, view)).any():
                yield key, bool(marks.all())

    def _scratch(self) -> Tensor:
        return torch.zeros(self._size, dtype=torch.uint8, device="cpu")

    def _bytes(self, scratch: Tensor, view: Tensor) -> Tensor:
        size = view.element_size()
        strides = [stride * size for stride in view.stride()]
        return scratch.as_strided((*view.shape, size), (*strides, 1), _span(view)[0] - self._start)


def overlaps(values: Mapping[str, Any]) -> list[Overlap]:
    """Group the weights whose byte ranges overlap. `values` has each tied weight only once."""
    by_memory: dict[Hashable, list[tuple[str, int, Tensor]]] = defaultdict(list)
    for key, value in values.items():
        # A DTensor's piece is only this rank's part of the value.
        if is_dtensor(value) or is_extra_state(key):
            continue
        for index, piece in enumerate(pieces(value)):
            if piece.numel():
                by_memory[storage_key(piece)].append((key, index, piece))
    found = []
    for views in by_memory.values():
        runs: list[list[tuple[str, int, Tensor]]] = []
        reach = 0
        for view in sorted(views, key=lambda view: _span(view[2])) if len(views) > 1 else []:
            start, end = _span(view[2])
            if start >= reach:
                runs.append([])
            runs[-1].append(view)
            reach = max(reach, end)
        found += [Overlap(run) for run in runs if len({key for key, _, _ in run}) > 1]
    return found


def _span(view: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a view uses, and the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    start = int(view.storage_offset())
    return start * view.element_size(), (start + last + 1) * view.element_size()
