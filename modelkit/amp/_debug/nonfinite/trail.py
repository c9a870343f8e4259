"""Remember which tensors came from the model, and where the non-finite values in each were made.

All of it goes by storage, so that it holds for every view, and ends when the memory is freed.
"""

import dataclasses
import os
import sys
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from modelkit.amp._debug.nonfinite.replay import DtypeFault
from modelkit.amp._debug.tracking import Running
from modelkit.amp._debug.values import MINUS_INF, NAN, Kinds, dense_parts
from modelkit.amp._ops import tensors_in

_LIBRARIES = tuple(sys.modules[name].__path__[0] + os.sep for name in ("torch", "modelkit"))


def calling_line() -> str | None:
    """The innermost running line that is neither torch's nor ours, to show in the message."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return None


@dataclasses.dataclass(eq=False)
class Origin:
    """Where a non-finite value was first made or seen. It holds no tensor."""

    running: tuple[Running, ...]
    line: str | None
    kinds: Kinds
    subject: str
    """The op that made the value, or the tensor that held it already, as in "the input x"."""
    event: str
    """The rest of the sentence that begins with `subject`."""
    hint: str
    """What to check, if no dtype is to blame."""
    is_mask: bool = False
    """Whether it was put there on purpose, for all that can be told. Otherwise it is a fault."""
    is_computed: bool = False
    """False for data, a weight or a constant."""
    mask: "Origin | None" = None
    """The mask from which the op made this fault."""
    dtype_fault: DtypeFault | None = None
    has_autocast: bool = False
    was_absorbed: bool = False
    """Whether some op has made finite floats from it."""
    has_vanished: bool = False
    """Whether it is an overflow on which some op's finite result depends, as in `x / inf`."""
    was_raised: bool = False

    @property
    def casts_doubt(self) -> bool:
        """Whether a finite result may be wrong because of it."""
        # Softmax, exp and ReLU give the right result for minus infinity.
        has_vanished = self.has_vanished and self.kinds != MINUS_INF
        was_only_compared = self.kinds == NAN and bool(self.running) and not self.was_absorbed
        return (has_vanished or was_only_compared) and not self.was_raised


class Trail:
    def __init__(self) -> None:
        self.followed: weakref.WeakSet[Any] = weakref.WeakSet()
        """What the model computed, and what was computed from that."""
        self.unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
        """What `torch.empty` and its kin returned."""
        self.origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self.results: weakref.WeakSet[Any] = weakref.WeakSet()
        """The faulty tensors that may be a loss: scalars, and what was made outside the model."""
        self.unread: dict[weakref.ref[Any], Origin] = {}
        """The faulty tensors made outside the model that no op has read, even once freed."""
        self.faults: dict[object, Origin] = {}
        """The latest fault from each place in the code."""

    def of(self, tensor: Tensor) -> Origin | None:
        return self.origins.get(tensor.untyped_storage())

    def concerns(self, arguments: Iterable[Any]) -> bool:
        """Whether any tensor among an op's arguments has held a non-finite value."""
        return bool(self.origins) and any(map(self.of, dense_parts(tensors_in(*arguments))))

    def add(self, tensor: Tensor, origin: Origin, *, is_in_model: bool, is_result: bool) -> None:
        """`is_result` is false for data, and for what an op returns only for backward's sake."""
        self.origins[storage := tensor.untyped_storage()] = origin
        if is_result and not origin.is_mask:
            self.add_fault(origin)
            if not (is_in_model and tensor.dim()):
                self.results.add(storage)
            if not is_in_model:
                self.unread[weakref.ref(storage)] = origin

    def add_fault(self, origin: Origin) -> None:
        self.faults[
            str(origin.running[-1]) if origin.running else None, origin.line, origin.subject
        ] = origin

    def mark_read(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """Note that an op has read these tensors, and give the origins that they have."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        for storage in storages:
            self.unread.pop(weakref.ref(storage), None)
        return [self.origins[storage] for storage in storages if storage in self.origins]

    def unhandled_fault(self, storages: Iterable[Any]) -> Origin | None:
        """A fault that no op has read, or that is in `storages` and has led to nothing finite."""
        held = [self.origins[storage] for storage in list(storages) if storage in self.origins]
        faults = [*self.unread.values(), *(o for o in held if not (o.was_absorbed or o.is_mask))]
        return next((origin for origin in faults if not origin.was_raised), None)
