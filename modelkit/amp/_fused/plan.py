"""Which kernels run for a shape, on which grid and with which tiles."""

import functools
from typing import NamedTuple

import torch

TILE = 4096
"""Elements in a tile. A reduction holds up to three float32 tiles of sums, so it uses TILE / 2."""
PROGRAMS = 1056
"""Programs in a reduction: eight for each multiprocessor of an H100 or H200."""
SMALL_GROUP, SMALL_TENSOR = 2**15, 2**22
"""Up to these numbers of elements, one kernel does the work of three."""
_GRID_LIMIT = 65535
"""CUDA's, for a grid's second and third dimension."""


class Launch(NamedTuple):
    grid: tuple[int, ...]
    sizes: tuple[int, ...]
    """The kernel's last arguments: the sizes of the tensor and of a tile."""


class LaunchPlan(NamedTuple):
    whole: Launch | None
    """For a small tensor: one kernel that does the work of the next three."""
    sums: Launch
    finish: Launch
    apply: Launch
    """This one also rebuilds an output for recompute, at any size."""
    splits: int
    """Into how many parts `sums` divides the positions."""


def fits(shape: torch.Size, groups: int) -> bool:
    """Whether a launch can cover the shape. Positions are counted in 32 bits, and offsets in 64."""
    samples, channels, positions = shape[0], shape[1], shape[2:].numel()
    if not (0 < samples <= _GRID_LIMIT and 0 < channels <= _GRID_LIMIT and positions <= 2**30):
        return False
    # torch refuses some norms of a single value, and a program holds a group's channels at once.
    return channels % groups == 0 and channels // groups <= 1024 and positions > 1


@functools.lru_cache(maxsize=4096)
def plan_for(shape: torch.Size, groups: int, is_last: bool) -> LaunchPlan:
    """Choose the grid and tile of each kernel for `shape`. `is_last` means channels-last memory.

    Triton compiles a kernel again for each tile size, so sizes come from a few fixed choices.
    """
    samples, channels, positions = shape[0], shape[1], shape[2:].numel()
    sizes = positions, channels
    if not is_last:
        width = next((width for width in (64, 8) if positions * width <= TILE), 1)
    elif channels % 16 == 0:
        # The widest that divides the channels, so that no lane is masked.
        width = min(64, channels & -channels)
    else:
        width = min(64, _power_of_2(channels))
    height, columns = TILE // width, _blocks(channels, width)
    apply = Launch((_blocks(positions, height), columns, samples), (*sizes, is_last, height, width))

    height //= 2
    span = _blocks(_blocks(positions, height), max(1, PROGRAMS // (columns * samples)))
    splits = _blocks(positions, span * height)
    sums = Launch((splits, columns, samples), (*sizes, span, is_last, height, width))

    group = channels // groups
    # These programs do so little that idle lanes cost less than compiling for each width would.
    width = 1 if group == 1 else max(64, _power_of_2(group))
    finish = Launch((groups, samples), (*sizes, group, splits, min(128, TILE // width), width))

    whole = None
    # A GPU fetches 16 elements at a time. With channels last, a program uses only its group's.
    fetched = shape.numel() * (_blocks(16, group) if is_last else 1)
    if group * positions <= SMALL_GROUP and fetched <= SMALL_TENSOR:
        width = _power_of_2(group)
        height = TILE // 2 // width
        span = _blocks(positions, height)
        whole = Launch((groups, samples), (*sizes, group, span, is_last, height, width))
    return LaunchPlan(whole, sums, finish, apply, splits)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
