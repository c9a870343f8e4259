"""Where an output keeps its values, and how keys and attributes stay in step.

A value is held twice: as a dict item, which C code reads directly, and as an instance attribute.
Only `assign`, the generated `__init__` and the batch calls' `OutputContainer` write either.

torch.compile traces these functions. It recognises `dict.method(output, ...)` only when it is
spelled out, so do not alias those calls.
"""

from typing import Any, NamedTuple


class FieldNames(NamedTuple):
    """The names that an output class declares, by how each gets its value. All are in order."""

    fields: tuple[str, ...]
    optional: tuple[str, ...]
    """Fields whose default is None. These are keys only while they hold something else."""
    derived: tuple[str, ...]
    """Fields with `init=False`."""
    arguments: tuple[str, ...]
    """What `__init__` takes by keyword: the other fields, and each `InitVar`."""
    positional: tuple[str, ...]
    """The arguments that are not keyword-only."""
    required: tuple[str, ...]
    """The arguments that have no default."""


def layout_of(output: Any) -> FieldNames:
    layout: FieldNames = type(output).__modelkit_layout__
    return layout


def assign(output: dict[str, Any], name: str, value: Any) -> None:
    """Set a declared field, adding or dropping its key as its value demands."""
    layout = layout_of(output)
    object.__setattr__(output, name, value)
    if value is None and name in layout.optional:
        dict.pop(output, name, None)
        return
    is_new = name not in output
    dict.__setitem__(output, name, value)
    if is_new:
        for later in layout.fields[layout.fields.index(name) + 1 :]:
            if later in output:
                dict.__setitem__(output, later, dict.pop(output, later))


def values_of(output: dict[str, Any]) -> dict[str, Any]:
    """Every field's value, including those that are left out of the keys."""
    return {name: getattr(output, name) for name in layout_of(output).fields}


def describe_unknown(output: Any, name: object) -> str:
    """The start of every error about a name that is not a field."""
    fields = ", ".join(layout_of(output).fields) or "none"
    return f"{type(output).__name__} has no field {name!r} (its fields: {fields})."
