"""Join one field's tensors or NumPy arrays, and say exactly what stands in the way."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors import advice
from modelkit._tensors.alignment import check_dimensions
from modelkit._tensors.fields import Field, Role, is_array, one_of_each_type
from modelkit._tensors.kinds.containers import Holds
from modelkit._tensors.kinds.metatensors import is_meta_tensor
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.padding import padded
from modelkit._tensors.reading import Reading
from modelkit._tensors.scopes import filler
from modelkit._tensors.walk import leaves


def join_arrays(field: Field, reading: Reading) -> Any:
    """Join on the batch dimension, or stack scalars."""
    first = field.values[0]
    if not is_array(first):  # A part of a TensorDict, which implements torch.cat.
        _require_same(field, "dtypes or devices", _dtypes_and_devices, "")
        return torch.cat(list(field.values), field.dim)
    # torch and NumPy would promote dtypes without a word.
    if field.holds is not Holds.METADATA:
        read = attrgetter("dtype") if isinstance(first, Tensor) else _numpy_dtype
        _require_same(field, "dtype", read, " Cast the batches to one dtype.")
    try:
        joined = _join(field.values, field)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        _check_device(field)
        check_dimensions(field)
        if getattr(first, "is_nested", False) or not _uneven_dimensions(field):
            raise ValueError(f"{field} cannot be joined: {error}") from error
        joined = _join(_padded_or_refused(field, reading), field)
    # Tensors on different devices make torch raise, or else give a result that is not on the CPU.
    if not getattr(joined, "is_cpu", True):
        _check_device(field)
    return joined


def _check_device(field: Field) -> None:
    if isinstance(field.values[0], Tensor):
        fix = " Move each batch to one device, as with move_to(batch, device)."
        _require_same(field, "device", attrgetter("device"), fix)


def _padded_or_refused(field: Field, reading: Reading) -> list[Any]:
    value = None if field.holds is Holds.METADATA else filler(field.scopes, field.name)
    if value is None:
        what, fix = "shape without the batch dimension", _shape_advice(field, reading)
        _require_same(field, what, _shape_of_a_sample(field), fix)
    assert value is not None
    return padded(field, value)


def _join(values: Any, field: Field) -> Any:
    is_scalar = field.role is Role.SCALAR
    if isinstance(values[0], Tensor):
        if is_scalar and any(map(is_meta_tensor, one_of_each_type(values))):
            # A loss inherits the metadata of a batch's samples, which says nothing about it.
            values = [value.as_subclass(Tensor) for value in values]
        return torch.stack(values) if is_scalar else torch.cat(values, field.dim)
    # Whoever made the array has imported NumPy. Its plain functions would drop a mask.
    numpy = sys.modules["numpy"]
    if any(is_a(value, "numpy", "MaskedArray") for value in one_of_each_type(values)):
        numpy = numpy.ma
    return numpy.stack(values) if is_scalar else numpy.concatenate(values, field.dim)


def _require_same(field: Field, what: str, read: Callable[[Any], Any], fix: str) -> None:
    found = list(map(read, field.values))
    if found.count(found[0]) < len(found):
        index = next(i for i, each in enumerate(found) if each != found[0])
        raise ValueError(
            f"{field} differs in its {what}: {found[index]} in {field.label(index)}, but "
            f"{found[0]} in {field.label(0)}.{fix}"
        ) from None


def _numpy_dtype(value: Any) -> Any:
    # The dtype of an array of strings includes the length of the longest.
    return {"U": "str", "S": "bytes"}.get(value.dtype.kind, value.dtype)


def _dtypes_and_devices(value: Any) -> list[str]:
    pairs = (pair for pair in leaves(value, open_container) if isinstance(pair[1], Tensor))
    return sorted({f"{keys[-1]}: {x.dtype} on {x.device}" for keys, x in pairs})


def _shape_of_a_sample(field: Field) -> Callable[[Any], tuple[int, ...]]:
    return lambda value: (*value.shape[: field.dim], *value.shape[field.dim + 1 :])


def _uneven_dimensions(field: Field) -> list[int]:
    """Those in which the batches differ, other than the one that counts the samples."""
    columns = zip(*(value.shape for value in field.values), strict=True)
    return [dim for dim, sizes in enumerate(columns) if dim != field.dim and len(set(sizes)) > 1]


def _shape_advice(field: Field, reading: Reading) -> str:
    if field.holds is Holds.METADATA:
        return " Remove it from the metadata."
    text = f" To fill up the shorter ones, pass {advice.pad(field)} with a filler that suits it."
    dim, *more = _uneven_dimensions(field)
    sizes = tuple(value.shape[dim] for value in field.values)
    others = reading.with_role(Role.ROWS, Role.ITEMS)
    is_agreed = all(each.fits(sizes) or advice.dimensions_that_fit(each, sizes) for each in others)
    if dim and not more and len(set(field.lengths)) == 1 and is_agreed:
        text += f" If dimension {dim} counts the samples, pass {advice.dims(field, dim)}."
    return text
