"""Read batches: give every field its role, from its type, the options and the batch size."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from modelkit._modules.patterns import PatternSet
from modelkit._tensors.alignment import check_alike
from modelkit._tensors.fields import Field, Role, is_array, is_number
from modelkit._tensors.layout import USERS, Layout
from modelkit._tensors.lists_of_tensors import question_lists_of_tensors
from modelkit._tensors.options import escaped, is_glob
from modelkit._tensors.own_to import contents, has_own_to
from modelkit._tensors.plain_lists import decide_plain_lists


def read(
    batches: Sequence[Any],
    per_sample: Any,
    dims: Any,
    *,
    cuts: bool,
    label: Callable[[int], str] = "batch {}".format,
    ids: str | None = None,
) -> Layout:
    """`cuts` tells if samples are to be taken out. `ids` is `gather`'s `index`."""
    layout = Layout(batches, per_sample, dims, cuts=cuts, label=label, ids=ids)
    named = [field for field in layout.with_role(Role.SAMPLES) if field.inside in USERS]
    scalars = _named_scalars(layout, named) if layout.per_sample.values else []
    if cuts or len(batches) > 1:
        question_lists_of_tensors(layout)
    decide_plain_lists(layout)
    if named and not cuts:
        _check_named_lists(layout, named)
    if scalars:
        _repeat(layout, scalars, named)
    layout.per_sample.check_all_used("list or scalar", batches[0])
    layout.dims.check_all_used("field", batches[0])
    if cuts:
        _question_whole_objects(layout)
    return layout


def _named_scalars(layout: Layout, named: list[Field]) -> list[Field]:
    """Those to repeat. A pattern that covers a list leaves the scalars beside that list alone."""
    patterns = [pattern for pattern in layout.per_sample.values if not is_glob(pattern)]
    index = PatternSet(patterns)
    of_lists = {pattern for field in named for pattern in index.covering(field.name)}
    index = PatternSet(pattern for pattern in patterns if pattern not in of_lists)
    scalars = []
    for field in layout.with_role(Role.ROWS, Role.SCALAR, Role.CONSTANT):
        first = field.values[0]
        is_plain = field.name in index.patterns and (is_number(first) or isinstance(first, str))
        # A vector may be a scalar that an earlier call repeated, or be squeezed in some batches.
        is_scalar = field.role is not Role.CONSTANT and first.ndim <= 1
        if field.inside in USERS and (is_plain or is_scalar):
            layout.per_sample.names.append(field.name)
            if found := [*map(str, index.covering(field.name))]:
                check_alike(field)
                layout.per_sample.used.update(found)
                scalars.append(field)
                if not is_plain and any(value.ndim == 0 for value in field.values):
                    field.role = Role.SCALAR
    return scalars


def _repeat(layout: Layout, scalars: list[Field], named: list[Field]) -> None:
    others = [field for field in layout.with_role(Role.ROWS, Role.SAMPLES) if field not in scalars]
    others = named or others or [field for field in scalars if field.role is Role.ROWS]
    sizes = {tuple(field.lengths) for field in others}
    if len(sizes) != 1:
        problem = "the other fields disagree on" if sizes else "no other field gives"
        raise ValueError(
            f"{scalars[0]} cannot be repeated for each sample, because {problem} the batch size. "
            "Add a list with one item for each sample, and name it in per_sample= too."
        )
    for field in scalars:
        role = Role.SAMPLES if field.role is Role.CONSTANT else Role.ROWS
        field.become(role, list(map(_repeated, field.values, others[0].lengths)))
        if mismatch := _wrong_length(field, others[0]):
            raise ValueError(mismatch)


def _repeated(value: Any, count: int) -> Any:
    if not is_array(value):
        return [value] * count
    if value.ndim:
        return value
    # A loss that is a MetaTensor has the metadata of its whole batch, which says nothing about it.
    return (value.as_subclass(Tensor) if isinstance(value, Tensor) else value).repeat(count)


def _check_named_lists(layout: Layout, named: list[Field]) -> None:
    named = [field for field in named if field.name not in layout.dims.values]
    others = layout.with_role(Role.ROWS) or named[:1]
    for field in named:
        if any(other.lengths == field.lengths for other in others):
            continue
        if _is_regular(field.lengths) and not any(_is_regular(each.lengths) for each in others):
            continue  # The tensors' rows are boxes or nodes, and only the list counts the samples.
        problem = _wrong_length(field, others[0])
        if any(map(layout.holds_arrays, field.values)):
            raise ValueError(problem)
        # A list of words or counts may be meant to be joined whatever its length.
        layout.doubts[field.name] = (
            f"{problem} It is joined all the same. If that is meant, pass "
            f"dims={{{escaped(field.name)!r}: 0}} in place of per_sample=."
        )


def _wrong_length(field: Field, other: Field) -> str | None:
    for index, (length, size) in enumerate(zip(field.lengths, other.lengths, strict=True)):
        if length != size:
            return (
                f"per_sample= names {field.name}, which has {length} items in "
                f"{field.label(index)}, but {other.name} has {size} samples."
            )
    return None


def _is_regular(sizes: list[int]) -> bool:
    """Whether a `DataLoader` could give batches of these sizes: only the last one is smaller."""
    return set(sizes[:-1]) <= {sizes[0]} and sizes[-1] <= sizes[0]


def _question_whole_objects(layout: Layout) -> None:
    for field in layout.with_role(Role.CONSTANT):
        value = field.values[0]
        within = contents(value) if has_own_to(value) else ()
        if any(isinstance(leaf, Tensor) and leaf.ndim for _, leaf in within):
            layout.doubt(
                field,
                f"{field} is a {type(value).__name__}, whose tensors cannot be cut by sample, so "
                "it is passed on whole. If it is a constant, pass "
                f"dims={{{escaped(field.name)!r}: None}}.",
            )
