"""Remember which tensors came from the model, and which hold non-finite values from where.

All of it goes by storage, so that it holds for every view, and ends when the memory is freed.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from modelkit.amp._debug.nonfinite.origins import Origin
from modelkit.amp._debug.nonfinite.values import MINUS_INF, Kinds, dense_parts, kinds_in
from modelkit.amp._ops import tensors_in


@dataclasses.dataclass(eq=False)
class Finding:
    """The non-finite values in one tensor."""

    origin: Origin
    kinds: Kinds
    dtype: torch.dtype
    shape: torch.Size
    is_verbatim: bool = False
    """Whether they were written as constants, and have only been moved about since."""
    is_in_model: bool = True
    is_followed: bool = True
    """False for data or a target, until an op has taken it together with the model's results."""
    is_by_product: bool = False
    """Whether an op returned them beside its result, as it does what backward will need."""
    parents: list["Finding"] = dataclasses.field(default_factory=list)
    was_absorbed: bool = False
    """Whether an op has made a finite result from them, directly or through others."""

    @property
    def is_harmless(self) -> bool:
        """Whether they are the masked or padded entries of an array. A scalar has no such."""
        if self.is_verbatim:
            return len(self.shape) > 0
        return self.origin.is_mask and self.kinds == MINUS_INF and self.shape.numel() > 1

    @property
    def is_suspect(self) -> bool:
        """Whether they may yet be an error, if nothing more becomes of them."""
        is_settled = self.was_absorbed or self.origin.was_raised
        is_number = self.is_verbatim and not self.shape
        is_excused = is_settled or is_number or self.is_harmless or self.is_by_product
        return self.is_followed and not is_excused

    def seen_in(self, tensor: Tensor, kinds: Kinds) -> "Finding":
        """The same finding for a view of its tensor."""
        return dataclasses.replace(self, kinds=kinds, shape=tensor.shape)


class Trail:
    def __init__(self) -> None:
        self.followed: weakref.WeakSet[Any] = weakref.WeakSet()
        """What the model computed, and what was computed from that."""
        self.unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
        """What `torch.empty` and its kin returned."""
        self.findings: weakref.WeakKeyDictionary[Any, Finding] = weakref.WeakKeyDictionary()
        self.unread: dict[Finding, None] = {}
        """Those outside the model that no op has read. They count even once they are freed."""
        self.faults: dict[object, Origin] = {}
        """The latest fault from each place in the code."""

    def of(self, tensor: Tensor) -> Finding | None:
        return self.findings.get(tensor.untyped_storage())

    def concerns(self, arguments: Iterable[Any]) -> bool:
        """Whether any tensor among an op's arguments has a finding."""
        return bool(self.findings) and any(map(self.of, dense_parts(tensors_in(*arguments))))

    def add(self, tensor: Tensor, finding: Finding) -> None:
        self.findings[tensor.untyped_storage()] = finding
        if not finding.is_in_model and finding.is_suspect:
            self.unread[finding] = None
        if finding.is_followed:
            self.note_faults([finding])

    def note_faults(self, findings: list[Finding]) -> None:
        for finding in findings:
            if not ((origin := finding.origin).is_mask or finding.is_by_product):
                self.faults[origin.line, origin.op, origin.holder] = origin

    def read(self, tensors: Iterable[Tensor]) -> list[Finding]:
        """The findings for these arguments of an op, whose results now have to answer for them."""
        found = [finding for tensor in tensors if (finding := self.of(tensor)) is not None]
        for finding in found:
            self.unread.pop(finding, None)
        return found

    def absorb(self, findings: list[Finding]) -> None:
        """Note that these led to a finite result, and so did all that they were made from."""
        pending = list(findings)
        while pending:
            finding = pending.pop()
            finding.was_absorbed = finding.origin.was_absorbed = True
            pending += finding.parents
            finding.parents = []

    def loose_ends(self) -> Iterator[Finding]:
        """The non-finite values that have led to nothing finite, and have raised no error yet."""
        living = [(finding, storage) for storage, finding in list(self.findings.items())]
        for finding, storage in [*((finding, None) for finding in list(self.unread)), *living]:
            if finding.is_suspect and (storage is None or _still_holds(storage, finding.dtype)):
                yield finding


def _still_holds(storage: torch.UntypedStorage, dtype: torch.dtype) -> bool:
    """Writes to views may have replaced the non-finite values one by one."""
    whole = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    return bool(kinds_in(whole))
