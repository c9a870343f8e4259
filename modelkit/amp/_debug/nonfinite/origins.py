"""Where a non-finite value was first made or seen. An origin holds no tensor."""

import dataclasses
import enum
import os
import sys
import traceback
from typing import NamedTuple

import torch

from modelkit.amp._debug.nonfinite.values import Kinds
from modelkit.amp._debug.tracking import Running

_LIBRARIES = tuple(sys.modules[name].__path__[0] + os.sep for name in ("torch", "modelkit"))


class Cause(enum.Enum):
    COMPUTED = enum.auto()
    """An op made it from finite inputs, or made a NaN from a mask."""
    CONSTANT = enum.auto()
    """The code wrote it as a number."""
    DATA = enum.auto()
    """An input held it, or another tensor that was made out of sight."""
    STATE = enum.auto()
    """A weight or a buffer held it."""
    UNSEEN = enum.auto()
    """It lay in uninitialised memory, or a kernel from outside torch wrote it there."""


class Precision(NamedTuple):
    """How the dtype of an op caused its fault."""

    dtype: torch.dtype
    is_overflow: bool
    first_op: str
    """The first that needs more precision. Unless this is an overflow, it rounded a value away."""
    running: tuple[Running, ...]
    """The modules that hold all of the model's ops from that one on."""
    is_in_model: bool
    """False if all those ops ran outside the model's modules."""
    bfloat16_helps: bool
    has_autocast: bool


@dataclasses.dataclass(eq=False)
class Origin:
    cause: Cause
    op: str | None
    """None if no op has read the tensor that held it."""
    running: tuple[Running, ...]
    dtype: torch.dtype
    kinds: Kinds
    is_mask: bool = False
    """Whether it was put there on purpose, for all that can be told."""
    holder: str = ""
    """The tensor that held it already, as in "the input x"."""
    shape: tuple[int, ...] = ()
    largest_input: float | None = None
    mask: "Origin | None" = None
    """The mask from which the op made a NaN."""
    precision: Precision | None = None
    line: str | None = dataclasses.field(default_factory=lambda: _calling_line())
    was_absorbed: bool = False
    """Whether some op has made a finite result from it."""
    was_used: bool = False
    """For an overflow, whether some op's finite result depends on it."""
    was_ignored: bool = False
    """For an overflow, whether some op was given it and had no use for its values."""
    was_raised: bool = False

    @property
    def is_overflow(self) -> bool:
        return self.precision is not None and self.precision.is_overflow


def _calling_line() -> str | None:
    """The innermost line that is neither torch's nor ours. The traceback will no longer have it."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        # The dataclass's own __init__ has no file.
        if not path.startswith(_LIBRARIES) and frame.f_code is not Origin.__init__.__code__:
            return f"{path}:{line}"
    return None
