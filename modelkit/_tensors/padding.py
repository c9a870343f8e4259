"""Fill up tensors, or tuples of them, that are shorter in some batches than in others."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors import advice
from modelkit._tensors.fields import Field, with_items
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.map import map_tensors
from modelkit._tensors.walk import leaves, tensor_leaves


def padded(field: Field, filler: float) -> list[Any]:
    """Each value, filled up at the end of every dimension but the batch's."""
    _check_filler(field, field.values[0], filler)
    target = [max(sizes) for sizes in zip(*(value.shape for value in field.values), strict=True)]
    return [_pad(value, target, field.dim, filler) for value in field.values]


def can_lengthen(field: Field) -> bool:
    """Whether its tuples hold nothing but tensors, and show how many rows each batch has."""
    found = [leaves(items, open_container) for items in field.values]
    return all(pairs and all(isinstance(leaf, Tensor) for _, leaf in pairs) for pairs in found)


def lengthened(field: Field, filler: float, dim: int) -> list[Any]:
    """Each tuple, with tensors full of `filler` for the items that only longer tuples have."""
    longest = list(max(field.values, key=len))

    def lengthen(items: Any) -> Any:
        def blank(like: Tensor) -> Tensor:
            _check_filler(field, like, filler)
            shape = list(like.shape)
            if shape and own:
                shape[dim] = own[0].shape[dim]
            return like.new_full(shape, filler)

        own = [tensor for tensor in tensor_leaves(items, open_container) if tensor.ndim]
        return with_items(items, [*items, *map_tensors(blank, longest[len(items) :])])

    return list(map(lengthen, field.values))


def _check_filler(field: Field, like: Any, filler: float) -> None:
    if not _can_hold(like, filler):
        raise ValueError(
            f"{field} is {like.dtype}, which cannot hold the filler {filler!r}. Give it one of its "
            f"own with {advice.pad(field)}."
        ) from None


def _pad(value: Any, target: list[int], batch_dim: int, filler: float) -> Any:
    missing = [full - size for full, size in zip(target, value.shape, strict=True)]
    missing[batch_dim] = 0
    if not any(missing):
        return value
    if isinstance(value, Tensor):
        # torch's own pad takes the filler as a float, which rounds a large integer.
        for dim, gap in enumerate(missing):
            if gap:
                shape = (*value.shape[:dim], gap, *value.shape[dim + 1 :])
                value = torch.cat([value, value.new_full(shape, filler)], dim)
        return value
    numpy, widths = sys.modules["numpy"], [(0, gap) for gap in missing]
    padded = numpy.pad(value, widths, constant_values=filler)
    if is_a(value, "numpy", "MaskedArray"):
        return numpy.ma.array(padded, mask=numpy.pad(numpy.ma.getmaskarray(value), widths))
    return padded


def _can_hold(like: Any, filler: float) -> bool:
    """Whether the dtype has room for the filler: -100 would be True as a bool, and 156 as a uint8.

    A floating dtype may round it, as it does any number.
    """
    dtype, library = like.dtype, torch if isinstance(like, Tensor) else sys.modules["numpy"]
    if library is torch:
        is_float = dtype.is_floating_point or dtype.is_complex
        kind = "f" if is_float else "b" if dtype is torch.bool else "i"
    else:
        kind = dtype.kind
    if kind in "fc":
        return not math.isfinite(filler) or abs(filler) <= float(library.finfo(dtype).max)
    if kind in "iu":
        limits = library.iinfo(dtype)
        return bool(limits.min <= filler <= limits.max and filler == int(filler))
    return kind == "O" or (kind == "b" and filler in (0, 1))
