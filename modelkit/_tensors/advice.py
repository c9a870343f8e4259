"""Write the errors for ambiguous or inconsistent batches, with the options that would fix them."""

from collections.abc import Iterator, Sequence
from typing import Any

from modelkit._tensors.fields import Field, Role, Sizes, has_rows, is_list
from modelkit._tensors.kinds.containers import Holds
from modelkit._tensors.lists import is_flat
from modelkit._tensors.options import escaped

_CONTAINERS = Role.FIELDS, Role.ITEMS_OR_FIELDS
_MOST_NAMES = 4


# These three write an option as it would be typed, together with what the call was already given.
def dims(field: Field, dim: int | None, constants: Sequence[str] = ()) -> str:
    added = {escaped(field.name): dim, **dict.fromkeys(map(escaped, constants))}
    return f"dims={field.scopes[0].dims.values | added!r}"


def per_sample(field: Field, *patterns: str) -> str:
    listed = (*field.scopes[0].per_sample.values, *(patterns or [escaped(field.name)]))
    return f"per_sample={listed[0] if len(listed) == 1 else listed!r}"


def pad(field: Field) -> str:
    name, given = escaped(field.name), field.scopes[0].pad.values
    others = "".join(f"{key!r}: {value!r}, " for key, value in given.items() if key != name)
    return f"pad={{{others}{name!r}: ...}}"


def refuse_by_name(field: Field) -> None:
    """Raise for a field whose name, in transformers, shows that its rows are not its samples."""
    key, ndim = field.name.rpartition(".")[2], getattr(field.values[0], "ndim", None)
    if key == "logits_per_text":
        texts = [name for name in field.keys_beside if str(name).startswith("text_")]
        option = dims(field, 1, [field.name.removesuffix(key) + name for name in texts])
        why = f"has a column for each image. If all batches have the same texts, pass {option}."
    elif (key, ndim) in (("position_ids", 3), ("audio_codes", 4)):
        why = f"has {ndim} dimensions. If the second counts the samples, pass {dims(field, 1)}."
    elif key.startswith("intermediate_") and field.is_in_output and ndim == 4:
        why = (
            f"may have a row for each layer, as in DETR. If so, pass {dims(field, 1)}. If it has a "
            f"row for each sample, pass {dims(field, 0)}."
        )
    elif key.startswith("cu_seq_lens_") or key == "overflow_to_sample_mapping":
        why = (
            "holds positions in its own batch, which mean nothing in another. To join them as "
            f"they are, pass {dims(field, 0)}."
        )
    else:
        return
    raise ValueError(f"{field} {why} Otherwise leave it out.")


def unknown_object(field: Field) -> ValueError:
    return ValueError(
        f"{field} is a {type(field.values[0]).__name__}, which may hold samples but cannot be cut "
        f"or joined. If it is the same for all samples, pass {dims(field, None)}. Otherwise put "
        "its contents into tensors, lists or a dict."
    )


def lists_of_several_lengths(field: Field, can_pad: bool) -> str:
    index = next(i for i, length in enumerate(field.lengths) if length != field.lengths[0])
    padding = f" If it has one for each step, pass {pad(field)} with a filler for missing steps."
    return (
        f"{field} has length {field.lengths[index]} in {field.label(index)}, but "
        f"{field.lengths[0]} in {field.label(0)}. If it has an item for each sample, pass "
        f"{per_sample(field)}.{padding * can_pad}"
    )


def two_readings(field: Field, sizes: frozenset[Sizes] | None) -> ValueError:
    """The error for a list that could hold samples, or fields that each hold all the samples."""
    below = [*field.descend(*_CONTAINERS)][1:]
    rows = [each for each in below if each.role in (Role.ROWS, Role.ITEMS) and any(each.lengths)]
    inner = f", and {rows[0].name!r} within it has {rows[0].lengths[0]}" if rows else ""
    text = (
        f"{field} can be read in more than one way: it has length {field.lengths[0]}{inner}. If it "
        f"has an item for each sample, pass {per_sample(field)}."
    )
    if len({each.lengths for each in rows}) <= 1:
        text += f" If each item has a row for each sample, pass {dims(field, 0)}."
    for dim in dimensions_that_fit(field, field.lengths):
        text += f" If each has the samples along dimension {dim}, pass {dims(field, dim)}."
    nested = [
        each
        for child in field.children
        for each in child.descend(Role.FIELDS)
        if each.role is Role.ITEMS_OR_FIELDS and (sizes is None or each.lengths in sizes)
    ]
    if nested:
        patterns = dict.fromkeys(_for_any_item(field, each) for each in nested[: 2 * _MOST_NAMES])
        text += f" If the lists within it hold the samples, pass {per_sample(field, *patterns)}."
    return ValueError(text)


def _for_any_item(outer: Field, inner: Field) -> str:
    """A pattern such as "views.*.boxes" for "views.0.boxes"."""
    if not outer.name:  # A pattern that starts with "*" could match the whole batch.
        return escaped(inner.name)
    _, dot, rest = inner.name[len(outer.name) + 1 :].partition(".")
    return f"{escaped(outer.name)}.*{dot}{escaped(rest)}"


def sizes_disagree(root: Field, cuts: bool) -> ValueError:
    """The error for fields with different numbers of samples. Either side may be the odd one."""
    certain = [*root.descend(Role.FIELDS)]
    counted = [each for each in certain if each.role is not Role.FIELDS and each.sizes]
    groups: dict[Sizes, list[Field]] = {}
    for each in counted:
        groups.setdefault(each.lengths, []).append(each)
    # In the first batch they may agree by chance.
    differing = (i for i, column in enumerate(zip(*groups, strict=True)) if len(set(column)) > 1)
    index = next(differing, 0)
    found = "; ".join(
        f"{sizes[index]} in {_listed(group)}" for sizes, group in [*groups.items()][:_MOST_NAMES]
    )
    where = f" in {root.label(index)}" if len(root.values) > 1 else ""
    lines = [f"The fields disagree on the number of samples{where}: {found}."]

    found_odd = [(sizes, _misfits(root, sizes)) for sizes in [*groups][:_MOST_NAMES]]
    likeliest = dict(sorted(found_odd, key=lambda pair: len(pair[1]))[:2])
    if is_list(root.values[0]):
        likeliest.setdefault(root.lengths, [root])
    for sizes, odd in likeliest.items():
        remedies = {each: "; ".join(_remedies(each, sizes, cuts)) for each in odd[:_MOST_NAMES]}
        heading = f"If there are {sizes[index]}:"
        if all(remedies.values()) and heading not in lines:
            lines.append(heading)
            lines += [f"  {each}: {text}." for each, text in remedies.items()]
    return ValueError("\n".join(lines))


def _misfits(root: Field, sizes: Sizes) -> list[Field]:
    """List the fields to blame if the batch sizes are `sizes`.

    These are the outermost fields in which nothing has that many samples, and the lists that were
    read as fields but have that many items.
    """
    found: dict[Field, list[Field]] = {}
    for field in reversed([*root.descend(Role.FIELDS)]):
        children = field.children if field.role is Role.FIELDS else ()
        counted = [child for child in children if child.sizes is not None]
        is_whole = field is not root and all(found[child] == [child] for child in counted)
        if field.fits(sizes):
            found[field] = []
        elif is_whole:
            found[field] = [field]
        else:
            itself = [field] if field.lengths == sizes else []
            found[field] = itself + [each for child in counted for each in found[child]]
    return found[root]


def _remedies(field: Field, sizes: Sizes, cuts: bool) -> Iterator[str]:
    is_a_list = is_list(field.values[0])
    if is_a_list and field.lengths == sizes:
        yield f"pass {per_sample(field)} if it has an item for each sample"
    if not field.name:
        return
    for dim in dimensions_that_fit(field, sizes):
        yield f"pass {dims(field, dim)} if dimension {dim} counts the samples"
    yield f"pass {dims(field, None)} if it is the same for all samples"
    if field.role is Role.ITEMS and not is_flat(field) and field.named_by is None:
        yield f"pass {dims(field, 0)} if its items are fields"
    elif not cuts and field.named_by is None and is_a_list and field.role is Role.FIELDS:
        yield f"pass {dims(field, 0)} if its items are fields, to join each whatever its length"
    elif not cuts and field.named_by is None:
        yield f"pass {dims(field, 0)} to join it whatever its length"
    if cuts and field.role in (Role.ROWS, Role.ITEMS) and _may_be_joined_scalars(field, sizes):
        name = escaped(field.name)
        yield f"if it is a scalar that concatenate joined, name {name!r} in its per_sample"


def _may_be_joined_scalars(field: Field, sizes: Sizes) -> bool:
    first = field.values[0]
    if field.holds is not None or field.lengths > sizes:
        return False
    return first.ndim == 1 if has_rows(first) else all(type(x) in (int, float) for x in first)


def dimensions_that_fit(field: Field, sizes: Sizes) -> list[int]:
    """The dimensions, other than the first, in which all its tensors have these lengths."""
    arrays = [each.values for each in field.descend(*_CONTAINERS) if each.role is Role.ROWS]
    return [
        dim
        for dim in range(1, min((values[0].ndim for values in arrays), default=0))
        if all(_lengths(values, dim) == sizes for values in arrays)
    ]


def _lengths(values: Sequence[Any], dim: int) -> Sizes | None:
    is_unknown = getattr(values[0], "is_nested", False) or any(dim >= x.ndim for x in values)
    return None if is_unknown else tuple(value.shape[dim] for value in values)


def _listed(fields: list[Field]) -> str:
    """List the fields' names for an error. Leave out `MetaTensor` metadata if others remain."""
    fields = [each for each in fields if each.holds in (None, Holds.STATE)] or fields
    more = f" and {len(fields) - _MOST_NAMES} more" if len(fields) > _MOST_NAMES else ""
    return ", ".join(map(str, fields[:_MOST_NAMES])) + more
