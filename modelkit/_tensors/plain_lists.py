"""Where the samples lie in a list or tuple of plain values: along the level as long as the batch.

For a batch of two samples:

    ["a.png", "b.png"]                            the list itself
    [("q0", "q1"), ("a0", "a1"), ("b0", "b1")]    each tuple, as default_collate nests strings
    [0.5, 0.5, 0.5]                               no level, so it is a constant

The lengths can fit two readings. Two levels may be as long as the batch. And numbers may be as many
as the samples by chance, since a collation would have made a tensor of them. Such a field gets a
warning, and the reading that programs have relied on since the first release of these calls.
"""

from collections.abc import Iterator
from typing import Any

from modelkit._modules.patterns import PatternSet
from modelkit._tensors.fields import Field, Role, first_difference, is_array, is_list, is_number
from modelkit._tensors.kinds.containers import Inside
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.layout import Layout
from modelkit._tensors.levels import (
    Column,
    Fits,
    first_lists,
    innermost,
    is_collated,
    is_like_a_shape,
    lies_below,
    lies_here,
    parts,
)
from modelkit._tensors.options import escaped
from modelkit._tensors.walk import leaves, name_below


def decide_plain_lists(layout: Layout) -> None:
    """Give a role to each field that is undecided."""
    if fields := layout.with_role(Role.UNDECIDED):
        reader = _Reader(layout, fields)
        for field in fields:
            reader.decide(field, reader.has_only_tuples)


class _Reader:
    def __init__(self, layout: Layout, fields: list[Field]) -> None:
        self.layout = layout
        self.counted = layout.with_role(Role.ROWS, Role.SAMPLES)
        self.has_only_tuples = False
        """Whether nothing gives the batch size but tuples that would otherwise be constants."""
        self.sizes = None if self.counted else self._sizes_from_lists(fields)

    def fits(self, lengths: list[int]) -> bool:
        return lengths == self.sizes or any(
            field.size == lengths[0] and field.lengths == lengths for field in self.counted
        )

    def decide(self, field: Field, is_no_constant: bool) -> None:
        first = field.values[0]
        here, below = self.fits(field.lengths), lies_below(field.values, self.fits)
        if any(map(self.layout.holds_arrays, field.values)):
            below = True
            self._question_records(field, here)
        elif here and below:
            here = self._choose_a_level(field)
        elif (here or below) and not is_no_constant and _could_be_a_constant(first, here):
            is_no_constant = first_difference(field.values) is not None
            if not is_no_constant and not self._question_numbers(field, here):
                field.role = Role.CONSTANT
                return

        if here:
            field.role = Role.SAMPLES
        elif below or (isinstance(first, tuple) and any(map(open_container, first))):
            self.layout.open(field, field.inside)
            for each in list(field.leaves()):
                if each.role is Role.UNDECIDED:
                    self.decide(each, is_no_constant)
        else:
            field.role = Role.CONSTANT

    def _choose_a_level(self, field: Field) -> bool:
        """Whether the samples are the items of a list that has two levels as long as the batch."""
        first, collated = field.values[0], all(map(is_collated, field.values))
        if field.inside is Inside.METADATA:
            return not collated
        outer = not isinstance(first, tuple) and not (collated and _holds_only_tuples(first))
        # Without a tensor, a list of lists of ids is a tokenizer's or a dataset's batch.
        if self.counted or collated or not outer:
            self._question_levels(field, outer, self.fits)
        return outer

    def _question_levels(self, field: Field, outer: bool, inner: Fits) -> None:
        reading = "its items" if outer else "the items of the lists within it"
        self.layout.doubt(
            field,
            f"{field} has two levels that could be the samples, and {reading} are taken for them. "
            f"Pass per_sample={_inner_patterns(field, inner)!r} if each of its items holds all "
            f"samples, as from a DataLoader, or per_sample={escaped(field.name)!r} if each is one.",
        )

    def _question_numbers(self, field: Field, here: bool) -> bool:
        """Warn of numbers that may be a constant. Return whether they are taken for samples."""
        are_samples = here and not isinstance(field.values[0], tuple)
        if self.counted or not are_samples:
            name = escaped(field.name)
            self.layout.doubt(
                field,
                f"{field if here else f'Each list in {field}'} has as many items as the batch has "
                f"samples, and is taken for {'those' if are_samples else 'a constant'}. Pass "
                f"dims={{{name!r}: None}} if it is a constant, or "
                f"per_sample={name if here else _inner_patterns(field, self.fits)!r} if it is not.",
            )
        return are_samples

    def _question_records(self, field: Field, here: bool) -> None:
        """A list of attrs, pydantic or pytree records is taken for samples if its length fits."""
        first, name = field.values[0], escaped(field.name)
        rows = {leaf.shape[:1] for _, leaf in leaves(first) if is_array(leaf)}
        if here and (rows == {(len(first),)} if self.counted else len(rows) == 1):
            self.layout.doubt(
                field,
                f"The items of {field.name or 'the data'} are taken for samples, but each could "
                f"be a batch. Pass dims={{{name!r}: 0}} if so, or per_sample={name!r} if not.",
            )

    def _sizes_from_lists(self, fields: list[Field]) -> list[int] | None:
        """The batch sizes if no tensor has them: the lengths that every list has at some level."""
        lists = [pair for field in fields for pair in _outer_lists(field.name, field.values)]
        lists = [pair for pair in lists if any(map(len, pair[1]))] or lists
        if not lists:
            self.has_only_tuples = True
            lists = [(field.name, field.values) for field in fields if self._is_no_constant(field)]
        columns = [column for _, column in lists]
        found = _shared_lengths(columns)
        if not found:  # Some are constants then, which those that change cannot be.
            columns = [column for column in columns if first_difference(column) is not None]
            found = _shared_lengths(columns)
            if lists and not columns:
                self._report_disagreement(fields[0], lists)
        if len(found) > 1 and all(is_collated(value) for column in columns for value in column):
            strings = (c for _, c in first_lists(columns[0]) if not any(map(open_container, c[0])))
            inner = list(map(len, next(strings, ())))
            if inner in found[1:] and all(lies_below(each, inner.__eq__) for each in columns):
                outer = not all(_holds_only_tuples(column[0]) for column in columns)
                for field in fields:
                    self._question_levels(field, outer, inner.__eq__)
                return found[0] if outer else inner
        return found[0] if found else None

    def _is_no_constant(self, field: Field) -> bool:
        if self.layout.cuts:  # Something has to hold the samples.
            return field.depth == 0 or not is_like_a_shape(field.values[0])
        return first_difference(field.values) is not None

    def _report_disagreement(self, field: Field, lists: list[tuple[str, Column]]) -> None:
        by_size: dict[int, list[str]] = {}
        for name, column in lists:
            by_size.setdefault(len(column[0]), []).append(name)
        sizes = "; ".join(f"{size} in {', '.join(names[:8])}" for size, names in by_size.items())
        problem = (
            f"The fields disagree on the batch size: {sizes}. Name the lists that hold one item "
            "for each sample in per_sample=, or the constants in dims=."
        )
        if self.layout.cuts:
            raise ValueError(problem)
        self.layout.doubt(field, f"{problem} Until then, all are taken for constants.")


def _could_be_a_constant(items: Any, here: bool) -> bool:
    if isinstance(items, tuple):
        return here and is_like_a_shape(items)
    if here:  # A list of flags is a result, such as diffusers' nsfw_content_detected.
        return len(items) > 0 and all(is_number(item) and type(item) is not bool for item in items)
    return any(is_number(leaf) for _, leaf in leaves(items))


def _holds_only_tuples(items: Any) -> bool:
    return all(type(item) is tuple for item in items)


def _outer_lists(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """The outermost lists, and flat tuples, but for those that look like a constant shape."""
    first, within = column[0], parts(column)
    is_row_of_fields = isinstance(first, tuple) and any(map(open_container, first))
    if not is_list(first) or (is_row_of_fields and len(set(map(len, column))) == 1):
        for key, part in within:
            yield from _outer_lists(name_below(name, key), part)
    elif not is_like_a_shape(first) or first_difference(column) is not None:
        yield name, column


def _shared_lengths(columns: list[Column]) -> list[list[int]]:
    """The lengths that each of them has, itself or in the strings that a collation has nested."""
    found: list[list[int]] = []
    for _, column in first_lists(columns[0]) if columns else ():
        lengths = list(map(len, column))
        if lengths not in found and all(_has_level(each, lengths.__eq__) for each in columns):
            found.append(lengths)
    return found


def _has_level(column: Column, fits: Fits) -> bool:
    return lies_here(column, fits) or (all(map(is_collated, column)) and lies_below(column, fits))


def _inner_patterns(field: Field, fits: Fits) -> str | tuple[str, ...]:
    """What names the innermost lists that fit: globs if they match nothing further out."""
    paths, start = innermost(field.values, fits), escaped(field.name)
    names = [name_below(field.name, keys) for keys in paths]
    patterns: dict[str, None] = {}
    for keys in paths:
        steps = ["[0-9]*" if type(key) is int else escaped(name_below("", key)) for key in keys]
        pattern = name_below(start, tuple(steps))
        patterns[pattern.replace(".[0-9]*", ".*")] = None
    outer = {name.rpartition(".")[0] for name in names}
    is_exact = not any(map(PatternSet(patterns).covering, outer))
    chosen = tuple(patterns if is_exact else map(escaped, names))
    return chosen[0] if len(chosen) == 1 else chosen
