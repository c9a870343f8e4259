"""Join one field's tensors or NumPy arrays, and say exactly what stands in the way."""

import math
import sys
from collections.abc import Callable
from operator import attrgetter, countOf
from typing import Any

import torch
from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.alignment import check_alike, check_dimensions
from modelkit._tensors.fields import Field, Role, is_array
from modelkit._tensors.kinds.containers import Inside
from modelkit._tensors.kinds.metatensors import is_meta_tensor
from modelkit._tensors.options import Option, escaped
from modelkit._tensors.walk import leaves


def join_arrays(field: Field, fillers: Option, is_by_field: bool) -> Any:
    """Join on the batch dimension, or stack scalars. `is_by_field` tells if `pad` was a dict."""
    values = field.values
    if not is_array(values[0]):  # A part of a TensorDict, which implements torch.cat.
        _require_same(field, "dtypes or devices", _dtypes_and_devices, "")
        return torch.cat(list(values), field.dim)
    _check_dtype(field)
    if field.role is Role.SCALAR and any(map(is_meta_tensor, _one_of_each_type(values))):
        # A loss inherits the metadata of a batch's samples, which says nothing about it.
        values = [value.as_subclass(Tensor) for value in values]
    # Reading every type, shape and device takes longer than joining small tensors. So join first,
    # and compare the inputs only if that fails or the result looks wrong. A result on the CPU
    # cannot have had an input on another device.
    try:
        joined = _join(values, field)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        check_alike(field)
        _check_device(field)
        check_dimensions(field)
        is_nested = getattr(values[0], "is_nested", False)
        if not is_nested and len({_other_sizes(value, field.dim) for value in values}) > 1:
            return _join(_padded(field, fillers, is_by_field), field)
        raise ValueError(f"{field} cannot be joined: {error}") from error
    if type(joined) is not type(values[0]):
        check_alike(field)
    if isinstance(joined, Tensor) and not joined.is_cpu:
        _check_device(field)
    return joined


def _join(values: Any, field: Field) -> Any:
    is_scalar = field.role is Role.SCALAR
    if isinstance(values[0], Tensor):
        return torch.stack(values) if is_scalar else torch.cat(values, field.dim)
    # Whoever made the array has imported NumPy. Its plain functions would drop a mask.
    numpy = sys.modules["numpy"]
    if any(is_a(value, "numpy", "MaskedArray") for value in _one_of_each_type(values)):
        numpy = numpy.ma
    return numpy.stack(values) if is_scalar else numpy.concatenate(values, field.dim)


def _one_of_each_type(values: Any) -> Any:
    return dict(zip(map(type, values), values, strict=True)).values()


def _check_dtype(field: Field) -> None:
    """This reads each value, because torch and NumPy would promote them without a word."""
    try:
        is_same = countOf(map(_read_dtype, field.values), field.values[0].dtype) == len(
            field.values
        )
    except AttributeError:
        is_same = False
    if not is_same:
        check_alike(field)
        if field.inside is not Inside.METADATA:
            _require_same(field, "dtype", _dtype, " Cast the batches to one dtype.")


_read_dtype = attrgetter("dtype")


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
                f"{field} differs in its {what}: {read(value)} in {field.label(index)}, but "
                f"{expected} in {field.label(0)}.{advice}"
            ) from None


def _other_sizes(value: Any, dim: int) -> tuple[int, ...]:
    return (*value.shape[:dim], *value.shape[dim + 1 :])


def _padded(field: Field, fillers: Option, is_by_field: bool) -> list[Any]:
    """Each value, filled up at the end of every dimension but the batch's."""
    values, dim = field.values, field.dim
    pad = None if field.inside is Inside.METADATA else fillers.get(field.name)
    if pad is None:
        usage = f"Add {escaped(field.name)!r}: 0 to pad=" if is_by_field else "Pass pad=-100"
        advice = f" {usage}, or another value, to fill up the shorter ones."
        advice = "" if field.inside is Inside.METADATA else advice
        what = "shape without the batch dimension"
        _require_same(field, what, lambda value: _other_sizes(value, dim), advice)
    assert pad is not None
    if not _can_hold(values[0], pad):
        own = {**fillers.values, escaped(field.name): 0}
        raise ValueError(
            f"{field} is {values[0].dtype}, which cannot hold pad={pad!r}. Give it a filler of its "
            f"own, as in pad={own!r}."
        ) from None
    target = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    return [_pad(value, target, dim, pad) for value in values]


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
