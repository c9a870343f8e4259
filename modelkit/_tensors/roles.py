"""Give one field its role: from the options, then from its container, then from its type.

Values never count, and lengths only later, in `reading.py`.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from modelkit._tensors import advice, lists
from modelkit._tensors.alignment import Mismatch, check_alike, check_dimensions, open_side_by_side
from modelkit._tensors.fields import (
    Field,
    Role,
    has_rows,
    holds_an_array,
    is_array,
    is_list,
    is_number,
    is_plain,
    may_hold_samples,
)
from modelkit._tensors.kinds.containers import Holds
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.options import is_glob
from modelkit._tensors.padding import can_lengthen, lengthened
from modelkit._tensors.scopes import (
    Instruction,
    Scope,
    filler,
    instruction,
    is_named_in_pad,
    may_name_a_part,
    names_an_item,
)
from modelkit._tensors.walk import name_below


def assign_role(field: Field, cuts: bool) -> None:
    """Set its role, and its children if it has any. A `ValueError` means that it is refused."""
    told = _instruction_for(field)
    check_alike(field)
    first = field.values[0]
    field.named_by = told.pattern if told and told.is_per_sample else None
    if field.holds is Holds.CONSTANT:
        return
    if told is not None and not told.is_per_sample and told.dim is None:
        _open_if_a_part_may_be_named(field, told.pattern)
        return
    if first is not None and not (told and (told.is_exact or told.dim)):
        advice.refuse_by_name(field)
    if has_rows(first):
        field.role = _role_of_array(field, told)
    elif is_list(first):
        field.lengths = tuple(map(len, field.values))
        field.role = _role_of_list(field, told)
    else:
        field.role = _role_of_plain_value(field) if is_plain(first) else Role.FIELDS
    if field.role in (Role.FIELDS, Role.ITEMS_OR_FIELDS):
        _open(field, cuts)


def _instruction_for(field: Field) -> Instruction | None:
    if not any(scope.patterns for scope in field.scopes):
        return None
    first, is_users = field.values[0], field.holds in (None, Holds.SAMPLES)
    is_scalar = has_rows(first) and any(getattr(each, "ndim", 1) == 0 for each in field.values)
    told = instruction(field.scopes, field.name, is_users and (is_scalar or not has_rows(first)))
    if told is None or told.dim is None:
        return told
    # The layout of a MetaTensor's metadata, or of a container's own list of samples, is fixed by
    # its library. So a dimension in dims= applies to it only if the pattern matches that very
    # field.
    is_overruled = field.holds is Holds.METADATA or (
        field.holds is Holds.SAMPLES and is_list(first)
    )
    return None if is_overruled and not told.is_exact else told


def _open_if_a_part_may_be_named(field: Field, pattern: str) -> None:
    """`pattern` makes the field a constant, but a more specific one may say otherwise of a part."""
    first = field.values[0]
    if is_list(first):
        field.lengths = tuple(map(len, field.values))
        is_opened = names_an_item(field.scopes, field.name)
    else:
        is_container = not (is_plain(first) or has_rows(first))
        is_opened = is_container and may_name_a_part(field.scopes, field.name, pattern)
    if is_opened and field.holds is None:
        field.role = Role.FIELDS
        _open(field, None)


def _role_of_array(field: Field, told: Instruction | None) -> Role:
    first = field.values[0]
    if field.named_by is not None and all(value.ndim <= 1 for value in field.values):
        return Role.SCALAR  # Some batches may have a vector, if squeeze() made the scalar.
    if first.ndim == 0:
        check_dimensions(field)
        return Role.SCALAR if is_array(first) and field.holds is None else Role.CONSTANT
    if told is not None and told.dim is not None:
        if not -first.ndim <= told.dim < first.ndim:
            raise ValueError(
                f"dims= gives {field} dimension {told.dim}, but it has only {first.ndim}. "
                "Give it a dimension of its own in dims=."
            )
        field.dim, field.rows_are_not_samples = int(told.dim) % first.ndim, True
    if type(first) is not Tensor and isinstance(first, Tensor) and open_container(first):
        if field.dim and hasattr(first, "meta"):
            raise ValueError(
                f"{field} is a MetaTensor, whose metadata follows only its first dimension. "
                "Drop the metadata with .as_tensor()."
            )
        return Role.FIELDS
    try:
        if getattr(first, "is_nested", False) is True:  # It may have no shape.
            field.lengths = tuple(value.size(field.dim) for value in field.values)
        else:
            shapes = map(attrgetter("shape"), field.values)
            field.lengths = tuple(map(itemgetter(field.dim), shapes))
    except IndexError:
        check_dimensions(field)
        raise
    return Role.ROWS


def _role_of_list(field: Field, told: Instruction | None) -> Role:
    if field.holds is Holds.STATE:
        return Role.CONSTANT if lists.is_flat(field) else Role.FIELDS
    if told is None and field.holds is Holds.SAMPLES:
        return Role.ITEMS
    is_named = told is not None and told.is_per_sample
    if told and is_named and field.depth == 0 and is_glob(told.pattern):
        is_named = not lists.is_pair_of_lists(field.values[0])
    if is_named:
        return Role.ITEMS
    if told is None and not names_an_item(field.scopes, field.name):
        return lists.role_by_types(field)
    if told is not None and lists.is_flat(field) and not names_an_item(field.scopes, field.name):
        field.rows_are_not_samples |= told.is_exact and told.dim == 0
        return Role.ITEMS
    return Role.FIELDS


def _role_of_plain_value(field: Field) -> Role:
    first = field.values[0]
    is_named_text = field.named_by is not None and isinstance(first, (str, bool))
    if field.holds is None and (is_number(first) or is_named_text):
        return Role.SCALAR
    if may_hold_samples(first) if field.holds is None else holds_an_array(first):
        raise advice.unknown_object(field)
    return Role.CONSTANT


def _open(field: Field, cuts: bool | None) -> None:
    """Make a field of each value in it. `cuts` is None for a constant, which needs no adapting."""
    first = field.values[0]
    values = _of_one_length(field) if is_list(first) else field.values
    container, columns = open_side_by_side(str(field), values, cuts)
    field.container = container
    scopes = field.scopes
    if container.declared:
        scopes = *scopes, Scope.declared(field.name, container.declared)
    is_in_output = container.is_output or (field.is_in_output and isinstance(first, tuple))
    inherited = None if field.holds is Holds.SAMPLES else field.holds
    keys = [key for key, column in columns if column[0] is not None]
    field.children = [
        Field(
            name_below(field.name, key),
            column,
            scopes,
            field.label,
            field.depth + 1,
            holds=None if cuts is None else container.holds(key, column[0]) or inherited,
            keys_beside=keys,
            is_in_output=is_in_output,
            rows_are_not_samples=field.rows_are_not_samples or container.rows_are_not_samples(key),
        )
        for key, column in columns
    ]


def _of_one_length(field: Field) -> Sequence[Any]:
    """The lists of all batches, made as long as the longest if `pad=` names them."""
    if len(set(field.lengths)) == 1:
        return field.values
    value, can_pad = filler(field.scopes, field.name), can_lengthen(field)
    if value is None or not can_pad or not is_named_in_pad(field.scopes, field.name):
        raise Mismatch(advice.lists_of_several_lengths(field, can_pad))
    told = instruction(field.scopes, field.name, False)
    return lengthened(field, value, (told and told.dim) or 0)
