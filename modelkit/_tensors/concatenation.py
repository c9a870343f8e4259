"""Join the batches of an epoch into one."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from numbers import Real
from operator import is_
from typing import Any, TypeVar

from modelkit._modules.classes import is_a
from modelkit._output.equality import same_value
from modelkit._tensors.arrays import join_arrays
from modelkit._tensors.fields import (
    Field,
    Inside,
    Role,
    is_array,
    is_list,
    shown,
    with_items,
)
from modelkit._tensors.layout import Layout

T = TypeVar("T")


def concatenate(
    batches: Iterable[T], *, pad: float | None = None, per_sample: str | Iterable[str] = ()
) -> T:
    """Join batches into one value of the first batch's type.

    Tensors and NumPy arrays are joined on their first dimension, and a scalar one becomes a value
    for each batch. A list of plain values with one for each sample is joined too. Any other value
    must be the same in all batches.

    Args:
        batches: Any iterable of outputs, dicts, tuples or whatever else `map_tensors` reaches.
        pad: What to fill the end of the other dimensions with, where their sizes differ.
        per_sample: Names or globs of the lists that hold one item for each sample. Without this, a
            list of tensors is joined position by position.

    Returns:
        One batch with all the samples. Gradients flow through it.

    Raises:
        ValueError: There are no batches, a field differs between them in a way that cannot be
            joined, or a pattern matches no list. The message has the field's path.
        TypeError: `batches` is a single batch or no iterable, or `pad` is no number.

    Examples:
        >>> import torch
        >>> a = {"ids": torch.tensor([[1, 2]]), "loss": torch.tensor(0.5), "file": ["a"]}
        >>> b = {"ids": torch.tensor([[3]]), "loss": torch.tensor(1.5), "file": ["b"]}
        >>> concatenate([a, b], pad=0)
        {'ids': tensor([[1, 2],
                [3, 0]]), 'loss': tensor([0.5000, 1.5000]), 'file': ['a', 'b']}
    """
    if isinstance(batches, (Mapping, str, bytes)) or is_array(batches):
        raise TypeError(
            f"batches must be an iterable of batches, but got one {type(batches).__name__}. "
            "Pass a list of them, as in concatenate([first, second])."
        )
    if pad is not None and not isinstance(pad, Real):
        raise TypeError(f"pad must be a number, but got {type(pad).__name__}. Pass pad=-100.")
    collected = list(batches)
    if not collected:
        raise ValueError(
            "There are no batches to concatenate. If they come from a generator, check that it "
            "has not been used up."
        )
    layout = Layout(collected, per_sample)
    result: T = layout.build(_Joiner(layout, pad).join)
    return result


class _Joiner:
    def __init__(self, layout: Layout, pad: float | None) -> None:
        self.layout, self.pad = layout, pad
        self.counted = layout.with_role(Role.ROWS, Role.SAMPLES)

    def join(self, field: Field) -> Any:
        if field.role in (Role.ROWS, Role.SCALAR):
            return join_arrays(field, self.pad)
        if field.role is Role.SAMPLES or (
            field.role is Role.PLAIN_LIST and self._has_one_item_for_each_sample(field)
        ):
            return with_items(field.values[0], list(chain.from_iterable(field.values)))
        index = _first_difference(field.values)
        if index is not None:
            raise ValueError(self._describe_difference(field, index))
        return field.values[0]

    def _has_one_item_for_each_sample(self, field: Field) -> bool:
        if self._is_handed_to_every_batch(field):
            return False
        if self.counted:
            return any(other.lengths == field.lengths for other in self.counted)
        return field.lengths == self._sizes_from_plain_lists

    def _is_handed_to_every_batch(self, field: Field) -> bool:
        """Whether batches with samples of their own hold the very same list, as `split`'s do."""
        is_shared = field.inside is Inside.DATA and _is_one_object(field.values)
        return is_shared and not self._is_one_batch_repeated

    @cached_property
    def _is_one_batch_repeated(self) -> bool:
        return _is_one_object(self.layout.batches) or all(
            _is_one_object(field.values) for field in self.layout.fields
        )

    @cached_property
    def _sizes_from_plain_lists(self) -> list[int] | None:
        """The batch sizes if no tensor has them: the lengths that the changing lists agree on."""
        lists = self.layout.with_role(Role.PLAIN_LIST)
        changing = [field for field in lists if _first_difference(field.values) is not None]
        if not changing and not self.layout.with_role(Role.SCALAR):
            changing = [field for field in lists if not self._is_handed_to_every_batch(field)]
        candidates = {tuple(field.lengths) for field in changing}
        return list(candidates.pop()) if len(candidates) == 1 else None

    def _describe_difference(self, field: Field, index: int) -> str:
        first, other = field.values[0], field.values[index]
        name = shown(field.name)
        if is_a(first, "transformers", "Cache"):
            return (
                f"{name} is a {type(first).__name__} that differs between batch 0 and batch "
                f"{index}, and caches cannot be joined. Call the model with use_cache=False."
            )
        problem = (
            f"{name} is {reprlib.repr(other)} in batch {index}, but {reprlib.repr(first)} in "
            "batch 0."
        )
        if field.role is Role.PLAIN_LIST and field.inside is Inside.DATA:
            return (
                f"{problem} Its length is not the batch size, so it must be equal in all batches. "
                f"To join it all the same, pass per_sample={field.name!r}."
            )
        is_tuple = is_list(first) and field.inside is Inside.DATA
        if is_tuple and any(each.lengths == field.lengths for each in self.counted):
            return (
                f"{problem} If it holds one item for each sample, pass per_sample={field.name!r}."
            )
        if isinstance(first, Real) and field.inside is Inside.DATA:
            return f"{problem} To get one value for each batch, store torch.tensor(value) there."
        return f"{problem} It cannot be joined, so it must be equal in all batches or left out."


def _is_one_object(values: Sequence[Any]) -> bool:
    return all(map(is_, values, repeat(values[0])))


def _first_difference(values: Sequence[Any]) -> int | None:
    if _is_one_object(values):
        return None
    return next((i for i, value in enumerate(values) if not _equal(value, values[0])), None)


def _equal(a: Any, b: Any) -> bool:
    if is_a(a, "omegaconf"):  # Its own comparison does not resolve values, which may raise.
        return bool(a == b)
    both_nan = isinstance(a, Real) and isinstance(b, Real) and a != a and b != b
    return both_nan or same_value(a, b)
