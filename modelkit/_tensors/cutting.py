"""Take samples out of a batch: in parts of one size, or by their rows."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from modelkit._tensors.fields import Field, Role, is_array, with_items
from modelkit._tensors.reading import Reading, read
from modelkit._tensors.scopes import Scope

T = TypeVar("T")


def batch_size(
    data: object,
    *,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
) -> int:
    """Count the samples in a batch. All its fields have to agree.

    Args:
        data: An output, a dict, a tuple or whatever else `map_tensors` reaches.
        per_sample: As in `split`.
        dims: As in `split`.

    Returns:
        The number of samples.

    Raises:
        ValueError: As in `split`.

    Examples:
        >>> import torch
        >>> batch_size({"loss": torch.tensor(0.5), "x": torch.ones(3, 8), "file": ["a", "b", "c"]})
        3
    """
    return _read_one(data, per_sample, dims)[1]


def split(
    data: T,
    size: int,
    *,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
) -> list[T]:
    """Cut a batch into parts of its own type, whose tensors and arrays are slices.

    Lists of samples are cut too. Scalars and constants go to every part.

    A `PackedSequence`, a set, a sparse or nested tensor, a static or quantised cache and the result
    of a beam search are refused.

    Args:
        data: An output, a dict, a tuple or whatever else `map_tensors` reaches.
        size: The number of samples in each part. The last part may have fewer.
        per_sample: Names or globs of the lists that hold one item for each sample. A scalar that is
            named without a wildcard is repeated for each sample.
        dims: For a name or a glob, the dimension that counts the samples, or None for a constant.
            In a list of tensors that it names, each tensor is cut.

    Returns:
        The parts, in order.

    Raises:
        ValueError: The fields disagree on the number of samples or none gives it, a list can be
            read in two ways, a field cannot be cut, a pattern matches no field, or `size` is not
            positive. The message names the field and the options that help.
        TypeError: `size` is no integer.

    Examples:
        >>> import torch
        >>> first, last = split({"x": torch.arange(3), "file": ["a", "b", "c"], "step": 7}, 2)
        >>> last
        {'x': tensor([2]), 'file': ['c'], 'step': 7}
    """
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(f"size must be an int, but got {type(size).__name__}. Call split(data, 4).")
    if size < 1:
        raise ValueError(f"size is the number of samples in a part, so at least 1, but got {size}.")
    reading, total = _read_one(data, per_sample, dims)
    counted = reading.with_role(Role.ROWS, Role.ITEMS)
    pieces = {field: _pieces(field, size, total) for field in counted}

    def part(index: int) -> Any:
        return reading.build(lambda f: pieces[f][index] if f in pieces else f.values[0])

    # A batch without samples gives one empty part, which keeps its fields for `concatenate`.
    return [part(index) for index in range(len(range(0, max(total, 1), size)))]


def take(
    data: T,
    rows: Any,
    *,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
) -> T:
    """Pick samples from every field of a batch, file names and metadata too.

    The fields are read as `split` reads them. Tensors and arrays are copied, and gradients flow.

    Args:
        data: An output, a dict, a tuple or whatever else `map_tensors` reaches.
        rows: A slice, indices, which may be negative or repeat, or a boolean mask with an entry for
            each sample. Indices and masks may be lists, ranges, tensors or arrays.
        per_sample: As in `split`.
        dims: As in `split`.

    Returns:
        A batch of the same type with those samples, in the order of `rows`. It may be empty.

    Raises:
        IndexError: An index is out of range.
        ValueError: `rows` does not have one dimension, a mask is not as long as the batch, or
            `split` would refuse `data`.
        TypeError: `rows` holds neither integers nor booleans.

    Examples:
        >>> import torch
        >>> epoch = {"loss": torch.tensor([0.1, 0.9, 0.5]), "file": ["a", "b", "c"]}
        >>> take(epoch, epoch["loss"].topk(2).indices)
        {'loss': tensor([0.9000, 0.5000]), 'file': ['b', 'c']}
        >>> take(epoch, epoch["loss"] < 0.2)["file"]
        ['a']
    """
    reading, total = _read_one(data, per_sample, dims)
    indices = _indices(range(total)[rows] if isinstance(rows, slice) else rows, total)
    result: T = reading.build(lambda field: pick(field, field.values[0], indices))
    return result


def pick(field: Field, value: Any, indices: Tensor) -> Any:
    """Some of the samples in a field's value, or all of a value that holds none."""
    if field.role is Role.ITEMS and len(value):
        items = list(value)
        return with_items(value, [items[index] for index in indices.tolist()])
    if field.role is not Role.ROWS:
        return value
    if isinstance(value, Tensor):
        _refuse_nested(field, value)
        return value.index_select(field.dim, indices.to(value.device))
    return value[(slice(None),) * field.dim + (indices.numpy() if is_array(value) else indices,)]


def _read_one(data: object, per_sample: Any, dims: Any) -> tuple[Reading, int]:
    """The reading of a batch, and its number of samples."""
    reading = read([data], Scope("", per_sample, dims), cuts=True)
    if reading.sizes is None and not reading.with_role(Role.ITEMS):
        raise ValueError(
            f"{type(data).__name__} holds nothing with a batch dimension, so it has no samples. "
            "Pass a whole batch."
        )
    return reading, reading.sizes[0] if reading.sizes else 0


def _pieces(field: Field, size: int, total: int) -> Sequence[Any]:
    value = field.values[0]
    starts = range(0, max(total, 1), size)
    if field.role is Role.ITEMS:
        items, empty = list(value), with_items(value, [])
        return [with_items(empty, items[start : start + size]) for start in starts]
    if not isinstance(value, Tensor):
        return [value[(slice(None),) * field.dim + (slice(i, i + size),)] for i in starts]
    _refuse_nested(field, value)
    try:
        return _slices(value, field.dim, size)
    except RuntimeError as error:
        raise ValueError(
            f"{field} has layout {value.layout}, which torch cannot cut into views."
        ) from error


def _refuse_nested(field: Field, tensor: Tensor) -> None:
    if tensor.is_nested:
        raise ValueError(
            f"{field} is a nested tensor, which cannot be cut by sample. Pass the list of its "
            "samples, as list(tensor.unbind()) gives it."
        )


def _slices(tensor: Tensor, dim: int, size: int) -> list[Tensor]:
    """What `Tensor.split` gives, as views that may be changed in place.

    The backward pass of each slice allocates a gradient as large as the tensor that it was cut
    from. So a tensor that requires grad is halved recursively, which keeps most of those small.
    """
    rows = tensor.shape[dim]
    if rows <= 2 * size or not tensor.requires_grad:
        return [tensor.narrow(dim, i, min(size, rows - i)) for i in range(0, max(rows, 1), size)]
    half = rows // size // 2 * size
    halves = tensor.narrow(dim, 0, half), tensor.narrow(dim, half, rows - half)
    return [piece for each in halves for piece in _slices(each, dim, size)]


def _plain(value: Any) -> Any:
    """Python's own numbers in the place of torch's or NumPy's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _indices(rows: Any, total: int) -> Tensor:
    """`rows` as a tensor on the CPU, of indices from 0 to `total`."""
    try:
        listed = [*map(_plain, rows)] if isinstance(rows, (list, tuple)) else _plain(rows)
        given = torch.as_tensor(listed, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        given = torch.tensor(0.0)
    # torch reads a tensor of bytes as a mask, and NumPy as indices.
    is_wrong = given.is_floating_point() or getattr(rows, "dtype", None) is torch.uint8
    if (is_wrong and given.shape != (0,)) or given.is_complex():
        found = getattr(rows, "dtype", type(rows).__name__)
        raise TypeError(
            f"rows must be integers or booleans, but got {found}. Pass for example [0, 2], "
            "slice(10) or labels == 1."
        )
    if given.ndim != 1:
        raise ValueError(
            f"rows must have one dimension, but its shape is {tuple(given.shape)}. For one sample, "
            "pass a list of one index."
        )
    if given.dtype is torch.bool:
        if len(given) != total:
            raise ValueError(f"The mask has {len(given)} entries, but there are {total} samples.")
        return given.nonzero()[:, 0]
    given = given.long()
    if len(outside := given[(given < -total) | (given >= total)]):
        raise IndexError(f"Row {outside[0].item()} is out of range for {total} samples.")
    return given.where(given >= 0, given + total)
