"""Turning a class statement into an output class, or refusing one that cannot work."""

import copy
import dataclasses
import inspect
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from typing import Any

from modelkit._output.collation import register_collation
from modelkit._output.construction import has_default, make_init
from modelkit._output.pytree import register_pytree
from modelkit._output.storage import FieldNames
from modelkit._tensors.options import declare_options

# Methods of every output whose names a field may take. Nothing in modelkit calls them.
_HIDEABLE_METHODS = "to", "cpu", "detach"


class OutputType(ABCMeta):
    """Makes each class a dataclass, and lets a user put `@dataclass` on it all the same.

    That decorator's options change what `__init__` must do, but it runs after the class exists,
    where `__init_subclass__` cannot see it. `dataclass()` starts by setting `__dataclass_params__`
    on the class and later sets `__dataclass_fields__`, so this metaclass's `__setattr__` can act
    before and after it reads the fields.

    The base is ABCMeta so that an output class can also inherit from an ABC.
    """

    def __new__(
        mcs,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        /,
        *,
        kw_only: bool = False,
        frozen: bool = False,
        slots: bool = False,
        per_sample: str | Iterable[str] = (),
        dims: Mapping[str, int | None] | None = None,
        pad: float | Mapping[str, float] | None = None,
        keep_dtype: str | Iterable[str] = (),
        **kwargs: Any,
    ) -> Any:
        if frozen:
            raise _frozen_error(name)
        if slots or namespace.get("__slots__"):
            raise TypeError(
                f"{name} cannot have slots: an output keeps its values in a dict. "
                "Remove slots=True or __slots__."
            )
        if "__init__" in namespace:
            raise TypeError(
                f"{name} cannot define __init__: libraries rebuild an output through the "
                "generated one. Move the code to __post_init__ or to a classmethod."
            )
        # Untouched copies, which _before_dataclass puts back.
        declared = {
            key: copy.copy(value)
            for key, value in namespace.items()
            if isinstance(value, dataclasses.Field) or key == "__match_args__"
        }
        cls: Any = super().__new__(
            mcs, name, bases, {**namespace, "__modelkit_declared__": declared}, **kwargs
        )
        _check_bases(cls)
        dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)
        declare_options(cls, per_sample, dims, pad, keep_dtype)
        is_model_output_itself = bases == (dict,)
        if is_model_output_itself:
            register_collation(cls)
        else:
            register_pytree(cls)
        return cls

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "__dataclass_params__":
            _before_dataclass(cls, value)
        super().__setattr__(name, value)
        if name == "__dataclass_fields__":
            _after_dataclass(cls)


def _frozen_error(name: str) -> TypeError:
    return TypeError(
        f"{name} cannot be frozen: collate, pin_memory and Lightning rebuild an output by "
        "assigning to a copy. Remove frozen=True."
    )


def _before_dataclass(cls: Any, params: Any) -> None:
    if params.frozen:
        raise _frozen_error(cls.__name__)
    # dataclass() changes the field(...) objects and replaces them with their defaults. Put back
    # copies of those that the class body declared, so that a second run sees what the first saw.
    if "__match_args__" in vars(cls):
        del cls.__match_args__
    for name, value in cls.__modelkit_declared__.items():
        setattr(cls, name, copy.copy(value))
    # The decorator's __repr__ and __eq__ would print and compare whole tensors. It writes them only
    # if the class's own __dict__ has none, so copy the inherited ones there.
    if params.repr:
        cls.__repr__ = cls.__repr__
    if params.eq:
        cls.__eq__ = cls.__eq__


def _after_dataclass(cls: Any) -> None:
    fields = dataclasses.fields(cls)
    # An InitVar has no public mark that tells it from a ClassVar.
    init_var = dataclasses._FIELD_INITVAR  # type: ignore[attr-defined]
    arguments = [
        field
        for field in cls.__dataclass_fields__.values()
        if field._field_type is init_var or (field in fields and field.init)
    ]
    for field in (*fields, *arguments):
        if field.name in _HIDEABLE_METHODS:
            _hide_method(cls, field)
    for field in fields:
        _check_field(cls, field)
    for field in arguments:
        if field not in fields and not has_default(field):
            raise TypeError(
                f"{cls.__name__} cannot require the InitVar {field.name!r}: libraries rebuild an "
                "output from its fields alone. Give it a default, or make it a field."
            )
    layout = FieldNames(
        fields=tuple(field.name for field in fields),
        optional=tuple(field.name for field in fields if field.default is None),
        derived=tuple(field.name for field in fields if not field.init),
        arguments=tuple(field.name for field in arguments),
        positional=tuple(field.name for field in arguments if not field.kw_only),
        required=tuple(field.name for field in arguments if not has_default(field)),
    )
    cls.__modelkit_layout__ = layout
    cls.__init__ = make_init(cls, layout)


def _hide_method(cls: type, field: dataclasses.Field[Any]) -> None:
    """Make the class look as if it had not inherited the method that `field` is named after."""
    method = getattr(_root(cls), field.name)
    if field.default is method:  # dataclass() takes any class attribute for the default.
        field.default = dataclasses.MISSING
    if getattr(cls, field.name, None) is method:
        # Lightning calls `output.to(device)` if the class has a callable of that name. The
        # default may be MISSING, which a subclass's dataclass() also takes for no default.
        setattr(cls, field.name, field.default)


def _root(cls: type) -> type:
    """The base class `ModelOutput`. Importing it here would be circular."""
    return [base for base in cls.__mro__ if isinstance(base, OutputType)][-1]


def _check_bases(cls: type) -> None:
    root = _root(cls)
    if cls.__setattr__ is not root.__setattr__:
        raise TypeError(
            f"{cls.__name__} cannot override __setattr__: the constructor and the dict methods "
            "would bypass it. Check or convert the values in __post_init__."
        )
    for base in cls.__mro__:
        if isinstance(base, OutputType) or base is dict:
            continue
        if issubclass(base, dict):
            raise TypeError(
                f"{cls.__name__} cannot also inherit from {base.__name__}, another kind of dict. "
                "Drop that base and declare the fields here."
            )
        if dataclasses.is_dataclass(base) and cls.__mro__.index(base) < cls.__mro__.index(root):
            raise TypeError(
                f"{cls.__name__} would take == and repr from the dataclass {base.__name__}. "
                f"List {base.__name__} last among the bases."
            )


def _check_field(cls: type, field: dataclasses.Field[Any]) -> None:
    name = field.name
    if hasattr(_root(cls), name) and name not in _HIDEABLE_METHODS:
        raise TypeError(
            f"{cls.__name__} cannot have a field called {name!r}: it would hide the {name} "
            f"attribute that every output has. Rename it, for example to {name + '_'!r}."
        )
    attribute = getattr(cls, name, field.default)
    if inspect.isdatadescriptor(attribute):
        raise TypeError(
            f"{cls.__name__}.{name} cannot be both a field and a property: its key would not "
            "follow the property. Rename one of them."
        )
    if field.default is None and attribute is not None:
        raise TypeError(
            f"{cls.__name__} has a class attribute that hides the field {name!r}. To change the "
            f"default, declare the field again with its annotation: `{name}: ... = value`."
        )
