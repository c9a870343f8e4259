"""Join the batches of an epoch into one."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import chain
from numbers import Real
from typing import Any, TypeVar

from modelkit._tensors.arrays import join_arrays
from modelkit._tensors.fields import Field, Role, first_difference, is_array, is_list, with_items
from modelkit._tensors.layout import USERS, Layout
from modelkit._tensors.options import Option, escaped
from modelkit._tensors.reading import read

T = TypeVar("T")


def concatenate(
    batches: Iterable[T],
    *,
    pad: float | Mapping[str, float] | None = None,
    per_sample: str | Iterable[str] = (),
    dims: Mapping[str, int | None] | None = None,
) -> T:
    """Join batches into one value of the first batch's type.

    Tensors and NumPy arrays are joined on their batch dimension, and a scalar one becomes a value
    for each batch. A list of plain values with one for each sample is joined too, unless all
    batches hold the very same list. Any other value must be the same in all batches. Where the
    lengths of a list fit two readings, a warning names the option that settles it.

    A joined `MetaTensor` has the metadata keys that all batches have, and scalar ones become a
    plain tensor. A `PackedSequence`, a set of tensors, a jagged tensor, a static or quantised cache
    and caches of different lengths are refused.

    Args:
        batches: Any iterable of outputs, dicts, tuples or whatever else `map_tensors` reaches.
        pad: What to fill the end of the other dimensions with, where their sizes differ: a number,
            or one for each name or glob. It does not lengthen a tuple, such as `generate`'s scores.
        per_sample: Names or globs of the lists that hold one item for each sample. Without this, a
            list of tensors is joined position by position. A scalar that is named without a
            wildcard is repeated for each sample of its batch. A number then becomes a list.
        dims: For a name or a glob, the dimension that counts the samples, or None for a constant.
            A list of plain values that is given 0 by name is joined whatever its length.

    Returns:
        One batch with all the samples. Gradients flow through it.

    Raises:
        ValueError: There are no batches, a field differs between them in a way that cannot be
            joined, or a pattern matches no field. The message has the field's path.
        TypeError: `batches` is a single batch or no iterable, or a filler is no number.

    Examples:
        >>> import torch
        >>> a = {"ids": torch.tensor([[1, 2]]), "loss": torch.tensor(0.5), "file": ["a"]}
        >>> b = {"ids": torch.tensor([[3]]), "loss": torch.tensor(1.5), "file": ["b"]}
        >>> concatenate([a, b], pad=0)
        {'ids': tensor([[1, 2],
                [3, 0]]), 'loss': tensor([0.5000, 1.5000]), 'file': ['a', 'b']}
    """
    if not isinstance(batches, list) and (
        isinstance(batches, (Mapping, str, bytes)) or is_array(batches)
    ):
        raise TypeError(
            f"batches must be an iterable of batches, but got one {type(batches).__name__}. "
            "Pass a list of them, as in concatenate([first, second])."
        )
    joiner = Joiner(pad)
    collected = list(batches)
    if not collected:
        raise ValueError(
            "There are no batches to concatenate. If they come from a generator, check that it "
            "has not been used up."
        )
    layout = read(collected, per_sample, dims, cuts=False)
    joiner.check_patterns(layout)
    result: T = layout.build(joiner.join)
    if len(collected) > 1:
        layout.warn()
    return result


class Joiner:
    def __init__(self, pad: Any) -> None:
        self.is_by_field = isinstance(pad, Mapping)
        self.fillers = Option.with_values(
            "pad",
            pad if self.is_by_field or pad is None else {"": pad},
            '{"labels": -100}',
            "a number, or a dict of numbers",
            lambda filler: isinstance(filler, Real),
        )

    def check_patterns(self, layout: Layout) -> None:
        if self.is_by_field:
            for field in layout.fields:
                if field.role in (Role.ROWS, Role.SCALAR) or field.values[0] is None:
                    self.fillers.covering(field.name)
            self.fillers.check_all_used("tensor", layout.batches[0])

    def join(self, field: Field) -> Any:
        if field.role in (Role.ROWS, Role.SCALAR):
            return join_arrays(field, self.fillers, self.is_by_field)
        if field.role is Role.SAMPLES:
            return with_items(field.values[0], list(chain.from_iterable(field.values)))
        index = first_difference(field.values)
        if index is not None:
            raise ValueError(_describe_difference(field, index))
        return field.values[0]


def _describe_difference(field: Field, index: int) -> str:
    first, other, name = field.values[0], field.values[index], escaped(field.name)
    problem = (
        f"{field} is {reprlib.repr(other)} in {field.label(index)}, but {reprlib.repr(first)} in "
        f"{field.label(0)}."
    )
    if field.inside in USERS and is_list(first):
        return (
            f"{problem} Its length is not the batch size, so it must be equal in all batches. "
            f"To join it all the same, pass dims={{{name!r}: 0}}."
        )
    if field.inside in USERS and isinstance(first, Real):
        return f"{problem} To get one value for each batch, store torch.tensor(value) there."
    return f"{problem} It cannot be joined, so it must be equal in all batches or left out."
