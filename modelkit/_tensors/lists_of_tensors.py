"""A list of tensors is read position by position. Speak up where it looks like a list of samples.

A detector's `[{"boxes": ...}, {"boxes": ...}]` has an item for each image. `hidden_states` has one
for each layer, and each of its tensors has a row for each sample. Only the lengths tell them apart.
"""

from typing import Any

from modelkit._tensors.fields import Field, Role, is_array, is_list
from modelkit._tensors.kinds.containers import Inside
from modelkit._tensors.layout import Layout
from modelkit._tensors.options import escaped

# The rows of tensors for single samples differ within so many batches, if they ever do.
_ENOUGH_BATCHES = 8


def question_lists_of_tensors(layout: Layout) -> None:
    lists = [
        field
        for field in layout.with_role(Role.BRANCH)
        if field.inside is Inside.DATA and is_list(field.values[0]) and _are_alike(field)
        if not layout.dims.covering(field.name)
    ]
    if not lists:
        return
    within = {leaf for field in lists for leaf in field.leaves()}
    others = [field for field in layout.with_role(Role.ROWS, Role.SAMPLES) if field not in within]
    others = others or [
        field
        for field in layout.with_role(Role.UNDECIDED)
        if field not in within and field.size and isinstance(field.values[0][0], str)
    ]
    suspects: list[Field] = []
    suspected: set[Field] = set()
    for field in lists:  # Each comes before the lists within it.
        if next(field.leaves(), None) not in suspected and _could_be_samples(field, others):
            suspects.append(field)
            suspected.update(field.leaves())
    if suspects and not others:
        # Beside a list of samples, an equally long list of images is one too.
        first, known = suspects[0], set(suspects)
        beside = [field for field in lists if field.depth == first.depth]
        suspects = [each for each in beside if each in known or _could_be_samples(each, [first])]
    for field in suspects:
        _speak_up(layout, field, suspects if len(suspects) <= 8 else [field], bool(others))


def _speak_up(layout: Layout, field: Field, together: list[Field], knows_size: bool) -> None:
    names = tuple(escaped(each.name) for each in together)
    advice = (
        f"If {field.name or 'it'} holds one item for each sample, pass per_sample="
        f"{names[0] if len(names) == 1 else names!r}. If it does not, pass "
        f"dims={{{escaped(field.name)!r}: 0}}."
    )
    layout.advice = layout.advice or advice
    if not layout.cuts and _is_uneven(field) and (knows_size or _holds_records(field)):
        raise ValueError(
            f"{field} holds items with different numbers of rows, which joining it position by "
            f"position would mix up. {advice}"
        )
    problem = f"{field} is read position by position, but its length could be the batch size."
    layout.doubt(field, f"{problem} {advice}")


def _could_be_samples(field: Field, others: list[Field]) -> bool:
    leaves = [leaf for leaf in field.leaves() if leaf.role in (Role.ROWS, Role.SCALAR)]
    if not leaves:
        return False
    if not others:
        shapes = {leaf.values[0].shape[1:] for leaf in leaves}
        return _holds_records(field) or (len(shapes) == 1 and _is_uneven(field))

    def is_batch_size(each: Field) -> bool:
        return any(o.size == each.size and o.lengths == each.lengths for o in others)

    if not any(other.size == field.size for other in others):
        return False
    has_a_row_for_each = all(leaf.role is Role.ROWS and is_batch_size(leaf) for leaf in leaves)
    return not has_a_row_for_each and is_batch_size(field)


def _is_uneven(field: Field) -> bool:
    """Whether the positions differ in how many rows their tensors have."""
    rows = {
        frozenset(
            tuple(getattr(value, "shape", ())[:1] for value in leaf.values[:_ENOUGH_BATCHES])
            for leaf in item.leaves()
            if leaf.role is Role.ROWS
        )
        for item in field.items.values()
    }
    return len(rows) > 1


def _are_alike(field: Field) -> bool:
    """Whether its items could be one kind of thing, as samples are and `[x, y]` mostly are not."""
    return len({_kind(item) for item in field.items.values()}) == 1


def _kind(item: Field) -> Any:
    value = item.values[0]
    if is_array(value):
        return value.dtype, value.ndim
    if item.role is Role.BRANCH and not is_list(value):
        within = {**item.items, **item.attributes}
        return type(value), frozenset((key, each.role) for key, each in within.items())
    return type(value)


def _holds_records(field: Field) -> bool:
    first = next(iter(field.items.values()))
    if first.role is not Role.BRANCH or first.container.is_batch:
        return False
    return not is_array(first.values[0]) and not is_list(first.values[0])
