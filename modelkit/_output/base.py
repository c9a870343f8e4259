"""ModelOutput: the dict and attribute interface."""

import copyreg
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, overload

import torch
from torch import Tensor
from typing_extensions import Self, dataclass_transform

from modelkit._output.construction import restore
from modelkit._output.definition import OutputType
from modelkit._output.display import describe_fields, shown_fields
from modelkit._output.storage import assign, describe_unknown, layout_of, values_of
from modelkit._tensors.equality import same_value
from modelkit._tensors.map import map_tensors
from modelkit._tensors.move import device_of, move_and_cast


@dataclass_transform(field_specifiers=(dataclasses.field, dataclasses.Field))
class ModelOutput(dict[str, Any], metaclass=OutputType):
    """Base class for what a model returns: a dataclass that is also a real dict.

    Declare fields in a subclass, with no decorator. Build it from keywords, positional values, a
    mapping or pairs. A missing or unknown field is a `TypeError`. A lone positional mapping gives
    the fields, unless it is an output of the class that the first field is annotated with. Keywords
    add to a mapping and override it.

    **Batches.** The class keywords `per_sample`, `dims`, `pad` and `keep_dtype` are the options of
    `concatenate` and `move_to`, said once for every call. Subclasses inherit them.

    **Changing.** Attributes, items, `update`, `setdefault` and `|=` set attribute and key together.
    `del`, `pop` and `clear` reset a field whose default is None, and refuse any other. A refused
    change leaves the output as it was. `out[0]` is the first key's value, so positions shift when
    an optional field is None. Use `object.__setattr__` only in `__post_init__`: elsewhere it sets
    the attribute without the key.

    **Comparing.** `==` gives a bool. It compares tensors and arrays by shape and value, whatever
    their dtype or device, also inside lists, dicts and dataclasses. A tensor that holds NaN equals
    only itself, and so does a meta tensor. An output can equal a plain dict, but not an output of
    another class.

    **Declaring.** Libraries rebuild an output from its fields, or by assigning to a copy. So these
    are a `TypeError` at the class statement: `frozen=True`, slots, a custom `__init__` or
    `__setattr__`, an `InitVar` with no default, a property over a field, another dict class as a
    base, and a field named after a method other than `to`, `cpu` or `detach`. A `__post_init__`
    that changes a field each time it runs is a `TypeError` when the output is built from a mapping
    or pairs. To find that out, the first such call also tries it on copies of the values.

    A `field(init=False)` is a key too, and a mapping's value for it wins over `__post_init__`'s.
    FSDP's casting refuses such a field, and Lightning's casting leaves it as it is. An ABC may be a
    base, but Python enforces no abstract method on a dict.

    **Storing.** Copying, unpickling and pytree skip `__post_init__`. Loading raises if the class
    has lost a field, or gained one with no default. `torch.export.load` finds the class by its
    module and name, so import it first. Of several classes with one name, it takes the latest.

    **Compiling.** On torch 2.8, `fullgraph=True` raises for `|`, `|=`, `copy.copy` and building
    from a generator or a strict `zip`. On 2.7 it also does for `del`, `tree_map` and building from
    a mapping proxy. All of those work on 2.14.

    Examples:
        >>> import torch
        >>> class Out(ModelOutput):
        ...     sample: torch.Tensor
        ...     loss: torch.Tensor | None = None
        >>> x = torch.zeros(2, 3)
        >>> out = Out(sample=x)
        >>> out
        Out(sample=Tensor(shape=(2, 3), dtype=float32, device=cpu))
        >>> out.sample is out["sample"] is out[0]
        True

        A lone positional mapping, iterator or sequence of pairs is read as the fields:

        >>> out == Out(x) == Out({"sample": x}) == Out([("sample", x)])
        True

        A field whose default is None is a key only while it holds something else:

        >>> list(out)
        ['sample']
        >>> out.loss = x.sum()
        >>> list(out)
        ['sample', 'loss']
    """

    # Pickles then name modelkit.ModelOutput, so this file is free to move.
    __module__ = "modelkit"

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], /) -> Self:
        """Build an output from a mapping of fields: `cls(mapping)`, as type checkers accept it.

        Args:
            mapping: The fields' names and values.

        Returns:
            An output of this class.

        Raises:
            TypeError: `mapping` is no mapping, lacks a required field or has an unknown one.
        """
        if not isinstance(mapping, Mapping):
            raise TypeError(
                f"{cls.__name__}.from_dict takes a mapping, but got {type(mapping).__name__}. "
                f"For pairs or a field's value, call {cls.__name__}(...) itself."
            )
        return cls(mapping)

    def to_tuple(self) -> tuple[Any, ...]:
        """The values of the keys, in declaration order.

        Returns:
            A tuple, without the optional fields that are None.
        """
        return tuple(self.values())

    def to(
        self,
        device: torch.device | str | int | torch.dtype | Tensor | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Move the tensors to a device, cast the floating ones, or both.

        Fields that the class names in `keep_dtype` are moved, but not cast.

        Args:
            device: A device. As in `Module.to`, it may also be a dtype, or a tensor whose device
                and dtype are wanted.
            dtype: A floating dtype.
            non_blocking: As in `Tensor.to`.

        Returns:
            A new output of the same class.

        Raises:
            TypeError: The dtype is not a floating one, or two are given.

        Examples:
            >>> class Noised(ModelOutput, keep_dtype="time"):
            ...     sample: torch.Tensor
            ...     time: torch.Tensor
            >>> out = Noised(torch.ones(2), torch.tensor(999.5)).to("cpu", torch.bfloat16)
            >>> out.sample.dtype, out.time
            (torch.bfloat16, tensor(999.5000))
        """
        if isinstance(device, (torch.dtype, Tensor)):
            if isinstance(dtype, bool):  # As in `Module.to(dtype, non_blocking)`.
                non_blocking = dtype
            elif dtype is not None:
                raise TypeError(
                    "to() got two dtypes. Call to(device), to(dtype) or to(device, dtype)."
                )
            like = device
            device, dtype = (like.device, like.dtype) if isinstance(like, Tensor) else (None, like)
        place = None if device is None else device_of(device)
        return move_and_cast(self, place, dtype, (), non_blocking).copy()

    def cpu(self) -> Self:
        """Move the tensors to the CPU.

        Returns:
            A new output of the same class.
        """
        return ModelOutput.to(self, "cpu")

    def detach(self) -> Self:
        """Detach the tensors from the autograd graph.

        Returns:
            A new output of the same class, whose tensors share their memory with this one's.
        """
        return map_tensors(Tensor.detach, self).copy()

    @overload
    def __getitem__(self, key: str | int, /) -> Any: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[Any, ...]: ...
    def __getitem__(self, key: str | int | slice, /) -> Any:
        if isinstance(key, str):
            return dict.__getitem__(self, key)
        return self.to_tuple()[key]

    def __missing__(self, key: str, /) -> NoReturn:
        if key not in layout_of(self).optional:
            raise KeyError(describe_unknown(self, key))
        raise KeyError(
            f"{type(self).__name__}.{key} is not a key while it is None. "
            f"Read the attribute, or use .get({key!r})."
        )

    def __setitem__(self, key: str, value: Any, /) -> None:
        _check_key(self, key)
        assign(self, key, value)

    def __delitem__(self, key: str, /) -> None:
        self.pop(key)

    # A type checker that saw __setattr__ would accept an assignment to any name.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name in layout_of(self).fields:
                assign(self, name, value)
            elif isinstance(getattr(type(self), name, None), property):
                object.__setattr__(self, name, value)
            else:
                raise AttributeError(f"{describe_unknown(self, name)} {_DECLARE_IT}")

    def __delattr__(self, name: str) -> None:
        layout = layout_of(self)
        if name in layout.optional:
            assign(self, name, None)
        elif name in layout.fields:
            raise AttributeError(_describe_must_stay(self, name))
        else:
            object.__delattr__(self, name)

    def update(self, other: Any = (), /, **values: Any) -> None:
        """Set several fields. If a name is unknown, none is set."""
        changes = dict(other, **values)
        for key in changes:
            _check_key(self, key)
        for key, value in changes.items():
            assign(self, key, value)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """Set a field that is not a key yet, and return the field's value."""
        if key not in self:
            self[key] = default
        return self.get(key)

    def pop(self, key: str, /, *default: Any) -> Any:
        """Reset a field whose default is None, and return what it held."""
        if key not in self:
            return dict.pop(self, key, *default)
        _check_removable(self, key)
        value = self[key]
        assign(self, key, None)
        return value

    def popitem(self) -> tuple[str, Any]:
        """Pop the last key, and return it with its value."""
        if len(self) == 0:
            raise KeyError(f"{type(self).__name__} has no keys to pop.")
        key = list(self.keys())[-1]
        return key, self.pop(key)

    def clear(self) -> None:
        """Reset every field to None. If a key must stay, none is reset."""
        keys = list(self.keys())
        for key in keys:
            _check_removable(self, key)
        for key in keys:
            assign(self, key, None)

    @classmethod
    def fromkeys(cls, keys: Iterable[str], value: Any = None, /) -> Self:  # type: ignore[override]
        """Build an output in which the named fields all hold `value`."""
        return cls.from_dict(dict.fromkeys(keys, value))

    def copy(self) -> Self:
        """A shallow copy of the same type."""
        duplicate = dict.__new__(type(self))
        restore(duplicate, self)
        return duplicate

    def __copy__(self) -> Self:  # torch.compile does not follow __reduce__.
        return self.copy()

    def __or__(self, other: Mapping[str, Any], /) -> Self:  # type: ignore[override]
        if not isinstance(other, Mapping):
            return NotImplemented
        merged = self.copy()
        merged.update(other)
        return merged

    def __ior__(self, other: Any, /) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def __eq__(self, other: object, /) -> bool:
        return same_value(self, other) if isinstance(other, Mapping) else NotImplemented

    def __ne__(self, other: object, /) -> bool:  # Without this, dict's own would be used.
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __repr__(self) -> str:
        return describe_fields(self, shown_fields(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # This is the stored format. The values travel as state because torch's weights-only
        # unpickler refuses to set items on a dict subclass.
        return copyreg.__newobj__, (type(self),), values_of(self)  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any], /) -> None:
        restore(self, state)


_DECLARE_IT = "Declare it with an annotation, or use dict(output) for a dict that takes any key."


def _check_key(output: ModelOutput, key: object) -> None:
    # Raise no TypeError here: torch's collate and pin_memory catch it and return a plain dict.
    if isinstance(key, (int, slice)):
        raise KeyError(f"Set {type(output).__name__}'s fields by name, not by position ({key!r}).")
    if key not in layout_of(output).fields:
        raise KeyError(f"{describe_unknown(output, key)} {_DECLARE_IT}")


def _check_removable(output: ModelOutput, key: str) -> None:
    # Not a KeyError, which callers take to mean that the key is already gone.
    if key not in layout_of(output).optional:
        raise TypeError(_describe_must_stay(output, key))


def _describe_must_stay(output: ModelOutput, name: str) -> str:
    return (
        f"Cannot remove {name!r} from {type(output).__name__}: only a field whose default is None "
        "can leave the keys. Give it that default, or remove it from dict(output)."
    )
