"""Cut a batch into smaller ones."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar

from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.fields import Field, Inside, Role, shown, with_items
from modelkit._tensors.layout import Layout

T = TypeVar("T")


def split(data: T, size: int, *, per_sample: str | Iterable[str] = ()) -> list[T]:
    """Cut a batch into parts of its own type, whose tensors and arrays are views.

    A list of plain values with one for each sample is cut too. Scalars and constants go to every
    part.

    Args:
        data: An output, a dict, a tuple or whatever else `map_tensors` reaches.
        size: The number of samples in each part. The last part may have fewer.
        per_sample: Names or globs of the lists that hold one item for each sample. Without this,
            each tensor in a list is cut.

    Returns:
        The parts, in order.

    Raises:
        ValueError: Fields disagree on the batch size or none gives one, `size` is not positive,
            or a pattern matches no list.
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
    layout = Layout([data], per_sample)
    for field in layout.with_role(Role.CONSTANT):
        _check_can_be_shared(field)
    total = _batch_size(layout)
    # A batch without samples gives one empty part, which keeps its fields for `concatenate`.
    starts = range(0, max(total, 1), size)
    pieces = {
        id(field): _cut(field, starts)
        for field in layout.with_role(Role.ROWS, Role.SAMPLES, Role.PLAIN_LIST)
        if field.lengths == [total]
    }

    def part(index: int) -> Any:
        return layout.build(lambda f: pieces[id(f)][index] if id(f) in pieces else f.values[0])

    return [part(index) for index in range(len(starts))]


def _batch_size(layout: Layout) -> int:
    counted = layout.with_role(Role.ROWS, Role.SAMPLES)
    fields = counted or layout.with_role(Role.PLAIN_LIST)
    if not fields:
        raise ValueError(
            f"{type(layout.batches[0]).__name__} holds nothing with a batch dimension, so it "
            "cannot be split. Pass a whole batch."
        )
    by_size: dict[int, list[Field]] = {}
    for field in fields:
        by_size.setdefault(field.lengths[0], []).append(field)
    if len(by_size) > 1:
        sizes = "; ".join(f"{size} in {_listed(group)}" for size, group in by_size.items())
        advice = (
            "Give every tensor the samples as its first dimension. If a list holds one tensor for "
            "each sample, name it in per_sample=."
            if counted
            else "Name the lists that hold one item for each sample in per_sample=."
        )
        raise ValueError(f"The fields disagree on the batch size: {sizes}. {advice}")
    return fields[0].lengths[0]


def _listed(fields: list[Field]) -> str:
    """Their names, without the many of a `MetaTensor`'s metadata if there are others."""
    fields = [field for field in fields if field.inside is not Inside.METADATA] or fields
    more = f" and {len(fields) - 8} more" if len(fields) > 8 else ""
    return ", ".join(shown(field.name) for field in fields[:8]) + more


def _check_can_be_shared(field: Field) -> None:
    value = field.values[0]
    if is_a(value, "transformers", "Cache"):
        raise ValueError(
            f"{shown(field.name)} is a {type(value).__name__}, which holds the whole batch and "
            "cannot be split. Leave it out, or call the model that made it with use_cache=False."
        )


def _cut(field: Field, starts: range) -> Sequence[Any]:
    value, size = field.values[0], starts.step
    if isinstance(value, Tensor):
        try:
            # Unlike slices, these parts have one backward step, which fills one gradient.
            return value.split(size)  # type: ignore[no-untyped-call, no-any-return]
        except RuntimeError as error:
            raise ValueError(
                f"{shown(field.name)} has layout {value.layout}, which torch cannot cut into views."
            ) from error
    if field.role is Role.ROWS:
        return [value[start : start + size] for start in starts]
    items = list(value)
    empty = with_items(value, [])
    return [with_items(empty, items[start : start + size]) for start in starts]
