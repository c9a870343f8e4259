"""Join one field's tensors or NumPy arrays, and say exactly what stands in the way."""

import math
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.fields import Field, Inside, Role, is_array, shown
from modelkit._tensors.metatensors import is_meta_tensor
from modelkit._tensors.walk import leaves


def join_arrays(field: Field, pad: float | None) -> Any:
    """Join on the first dimension, or stack scalars."""
    values = field.values
    if not is_array(values[0]):  # A part of a TensorDict, which implements torch.cat.
        _require_same(field, "dtypes or devices", _dtypes_and_devices, "")
        return torch.cat(list(values))
    _check_dtype(field)
    if field.role is Role.SCALAR and any(map(is_meta_tensor, _one_of_each_type(values))):
        # A loss inherits the metadata of a batch's samples, which says nothing about it.
        values = [value.as_subclass(Tensor) for value in values]
    # Reading every shape and device takes longer than joining small tensors. So join first, and
    # compare the inputs only if that fails or the result looks wrong. A result on the CPU cannot
    # have had an input on another device.
    try:
        joined = _join(values, field.role)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        _check_device(field)
        _require_same(field, "number of dimensions", attrgetter("ndim"), "")
        if not getattr(values[0], "is_nested", False) and len({v.shape[1:] for v in values}) > 1:
            return _join(_padded(field, pad), field.role)
        raise ValueError(f"{shown(field.name)} cannot be joined: {error}") from error
    if isinstance(joined, Tensor) and not joined.is_cpu:
        _check_device(field)
    return joined


def _one_of_each_type(values: Sequence[Any]) -> Any:
    return dict(zip(map(type, values), values, strict=True)).values()


def _join(values: Sequence[Any], role: Role) -> Any:
    if isinstance(values[0], Tensor):
        return (torch.stack if role is Role.SCALAR else torch.cat)(list(values))
    # Whoever made the array has imported NumPy. Its plain functions would drop a mask.
    numpy = sys.modules["numpy"]
    if any(is_a(value, "numpy", "MaskedArray") for value in _one_of_each_type(values)):
        numpy = numpy.ma
    return (numpy.stack if role is Role.SCALAR else numpy.concatenate)(values)


def _check_dtype(field: Field) -> None:
    dtypes = [value.dtype for value in field.values]
    if dtypes.count(dtypes[0]) < len(dtypes) and field.inside is not Inside.METADATA:
        _require_same(field, "dtype", _dtype, " Cast the batches to one dtype.")


def _check_device(field: Field) -> None:
    if isinstance(field.values[0], Tensor):
        advice = " Move each batch to one device, as with move_to(batch, device)."
        _require_same(field, "device", attrgetter("device"), advice)


def _dtype(value: Any) -> Any:
    # The dtype of a NumPy array of strings includes the length of the longest.
    kind = getattr(value.dtype, "kind", None)
    return {"U": "str", "S": "bytes"}.get(kind or "", value.dtype)


def _dtypes_and_devices(value: Any) -> list[str]:
    tensors = ((keys[-1], leaf) for keys, leaf in leaves(value) if isinstance(leaf, Tensor))
    return sorted({f"{key}: {tensor.dtype} on {tensor.device}" for key, tensor in tensors})


def _require_same(field: Field, what: str, read: Callable[[Any], Any], advice: str) -> None:
    expected = read(field.values[0])
    for index, value in enumerate(field.values):
        if read(value) != expected:
            raise ValueError(
                f"{shown(field.name)} differs in its {what}: {read(value)} in batch {index}, but "
                f"{expected} in batch 0.{advice}"
            ) from None


def _padded(field: Field, pad: float | None) -> list[Any]:
    """Each value, filled up at the end of every dimension but the first."""
    values = field.values
    if pad is None or field.inside is Inside.METADATA:
        advice = " Pass pad=-100, or another value, to fill up the shorter ones."
        advice = "" if field.inside is Inside.METADATA else advice
        _require_same(
            field, "shape after the first dimension", lambda v: tuple(v.shape[1:]), advice
        )
    assert pad is not None
    if not _can_hold(values[0], pad):
        raise ValueError(
            f"{shown(field.name)} is {values[0].dtype}, which cannot hold pad={pad!r}. Pass a "
            "value that it can hold, or concatenate this field on its own."
        ) from None
    target = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
    return [_pad(value, target, pad) for value in values]


def _pad(value: Any, target: list[int], filler: float) -> Any:
    missing = [full - size for full, size in zip(target, value.shape[1:], strict=True)]
    if not any(missing):
        return value
    if isinstance(value, Tensor):
        # torch's own pad takes the filler as a float, which rounds a large integer.
        for dim, gap in enumerate(missing, 1):
            if gap:
                shape = (*value.shape[:dim], gap, *value.shape[dim + 1 :])
                value = torch.cat([value, value.new_full(shape, filler)], dim)
        return value
    numpy, widths = sys.modules["numpy"], [(0, gap) for gap in (0, *missing)]
    padded = numpy.pad(value, widths, constant_values=filler)
    if is_a(value, "numpy", "MaskedArray"):
        return numpy.ma.array(padded, mask=numpy.pad(numpy.ma.getmaskarray(value), widths))
    return padded


def _can_hold(like: Any, filler: float) -> bool:
    """Whether the filler survives the cast: -100 would be True as a bool, and 156 as a uint8."""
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
