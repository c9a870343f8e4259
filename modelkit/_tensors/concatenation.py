"""Join the batches of an epoch into one."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, TypeVar

from modelkit._tensors import advice
from modelkit._tensors.arrays import join_arrays
from modelkit._tensors.equality import same_data
from modelkit._tensors.fields import Field, Role, has_rows, is_array, with_items
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.reading import Reading, read
from modelkit._tensors.scopes import Scope

T = TypeVar("T")


def concatenate(
    batches: Iterable[T],
    *,
    pad: float | Mapping[str, float] | None = None,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
) -> T:
    """Join batches into one value of the first batch's type.

    Tensors and NumPy arrays are joined by rows, and lists of samples by items. A scalar tensor or a
    number becomes one value for each batch. Any other value must be equal in all batches. Within a
    batch, all fields must have the same number of samples.

    A joined `MetaTensor` has the metadata keys that all batches have, and scalar ones become a
    plain tensor. A `PackedSequence`, a set, a jagged tensor, a static or quantised cache and caches
    of different lengths are refused.

    Args:
        batches: Any iterable of outputs, dicts, tuples or whatever else `map_tensors` reaches.
        pad: What to fill the end of the other dimensions with, where their sizes differ: a number
            for each name or glob, or one for all fields. A tuple of tensors that it names, such
            as `generate`'s scores, is made as long as the longest.
        per_sample: Names or globs of the lists that hold one item for each sample. A scalar that is
            named without a wildcard is repeated for each sample of its batch.
        dims: For a name or a glob, the dimension that counts the samples, or None for a constant.
            What it names is joined whatever its length, and a list of tensors position by position.

    Returns:
        One batch with all the samples. Gradients flow through it.

    Raises:
        ValueError: There are no batches, their fields disagree on the number of samples, a list can
            be read in two ways, a field cannot be joined, or a pattern matches no field. The
            message names the field and the options that help.
        TypeError: `batches` is a single batch or no iterable, or a filler is no number.

    Examples:
        >>> import torch
        >>> a = {"ids": torch.tensor([[1, 2]]), "loss": torch.tensor(0.5), "file": ["a"]}
        >>> b = {"ids": torch.tensor([[3]]), "loss": torch.tensor(1.5), "file": ["b"]}
        >>> concatenate([a, b], pad={"ids": 0})
        {'ids': tensor([[1, 2],
                [3, 0]]), 'loss': tensor([0.5000, 1.5000]), 'file': ['a', 'b']}
    """
    if isinstance(batches, (Mapping, str, bytes)) or is_array(batches):
        raise TypeError(
            f"batches must be an iterable of batches, but got one {type(batches).__name__}. "
            "Pass a list of them, as in concatenate([first, second])."
        )
    options = Scope("", per_sample, dims, pad)
    collected = list(batches)
    if not collected:
        raise ValueError(
            "There are no batches to concatenate. If they come from a generator, check that it "
            "has not been used up."
        )
    reading = read(collected, options, cuts=False)
    result: T = reading.build(lambda field: join(field, reading))
    return result


def join(field: Field, reading: Reading) -> Any:
    """The values that a field has in all batches, as one."""
    first = field.values[0]
    if field.role is Role.ITEMS:
        return with_items(first, list(chain.from_iterable(field.values)))
    if field.role is not Role.CONSTANT:
        return join_arrays(field, reading) if has_rows(first) else list(field.values)
    for index, value in enumerate(field.values):
        if value is not first and not same_data(value, first, open_container):
            is_repeatable = isinstance(first, (str, bool)) and field.holds is None
            repeat = f" To repeat it for each sample, pass {advice.per_sample(field)}."
            raise ValueError(
                f"{field} is {reprlib.repr(value)} in {field.label(index)}, but "
                f"{reprlib.repr(first)} in {field.label(0)}. It is read as a constant, so make it "
                f"equal in all batches or leave it out.{repeat * is_repeatable}"
            )
    return first
