"""Apply a function to the tensors in nested containers, and keep everything else as it is."""

import dataclasses
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from modelkit._modules.placement import module_device
from modelkit._output.base import ModelOutput
from modelkit._output.storage import values_of

T = TypeVar("T")

_SEQUENCES = (list, tuple, deque, set, frozenset)


def map_tensors(fn: Callable[[Tensor], Any], data: T) -> T:
    """Return `data` with each tensor replaced by `fn(tensor)`, and each container's type kept.

    `data` is not changed. Whatever holds no tensor is passed on as the same object.

    >>> map_tensors(torch.neg, {"x": (torch.ones(1), "label")})
    {'x': (tensor([-1.]), 'label')}
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, but got {type(fn).__name__}. Call map_tensors(fn, data)."
        )
    result: T = _Mapper(fn).visit(data)
    return result


def find_tensors(data: object) -> list[Tensor]:
    """The tensors that `map_tensors` reaches, in its order."""
    found: list[Tensor] = []
    map_tensors(found.append, data)
    return found


def move_to(
    data: T,
    target: nn.Module | torch.device | str | int,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> T:
    """Return `data` with its tensors on a device, or on the device that a module computes on.

    Nothing is cast unless `dtype` is given, and then only floating tensors.

    >>> batch = {"image": torch.ones(1), "step": torch.tensor([750])}
    >>> move_to(batch, nn.Linear(1, 1), dtype=torch.bfloat16)
    {'image': tensor([1.], dtype=torch.bfloat16), 'step': tensor([750])}
    """
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ):
        raise TypeError(
            f"dtype must be a floating torch.dtype, but got {dtype!r}. Pass one such as "
            "module_dtype(model), or use map_tensors for any other cast."
        )
    if isinstance(data, nn.Module):
        raise TypeError(
            f"data is a module ({type(data).__name__}), which move_to does not move. "
            "Call move_to(batch, model), or model.to(device)."
        )
    device = _device_of(target)

    def move(tensor: Tensor) -> Tensor:
        # A real dtype would drop the imaginary part.
        casts = dtype is not None and (
            tensor.is_floating_point() or (tensor.is_complex() and dtype.is_complex)
        )
        return tensor.to(device, dtype if casts else None, non_blocking)

    return map_tensors(move, data)


def _device_of(target: object) -> torch.device:
    if isinstance(target, nn.Module):
        device = module_device(target, default=None)
        if device is None:
            raise ValueError(
                f"{type(target).__name__} holds no tensor, so it has no device. "
                "Pass a device as the target."
            )
        return device
    if isinstance(target, (torch.device, str, int)):
        return torch.device(target)
    raise TypeError(
        f"target must be a module or a device, but got {type(target).__name__}. "
        "Call move_to(data, target), and pass a dtype by keyword."
    )


class _Mapper:
    """Sees a container as its built-in contents plus its attributes, and rebuilds it from those.

    No constructor runs: their signatures differ, and a `__post_init__` would do its work twice.
    """

    def __init__(self, fn: Callable[[Tensor], Any]) -> None:
        self.fn = fn
        self.count = 0
        self.ancestors: list[object] = []

    def visit(self, data: Any) -> Any:
        if isinstance(data, Tensor):
            self.count += 1
            return self.fn(data)
        if not _is_container(data):
            return data
        if not torch.compiler.is_compiling() and any(data is outer for outer in self.ancestors):
            raise ValueError(
                f"A {type(data).__name__} in the data contains itself, so it cannot be rebuilt. "
                "Remove that reference, or pass only the part that holds the tensors."
            )
        self.ancestors.append(data)
        result = self._visit_container(data)
        self.ancestors.pop()
        return result

    def _visit_container(self, data: Any) -> Any:
        count = self.count
        if isinstance(data, ModelOutput):
            output = data.copy()
            output.update({name: self.visit(value) for name, value in values_of(data).items()})
            return data if self.count == count else output
        contents: Any = None
        if isinstance(data, PackedSequence):
            # Its batch sizes are bookkeeping that must stay on the CPU.
            contents = [item if index == 1 else self.visit(item) for index, item in enumerate(data)]
        elif isinstance(data, dict):
            base: Any = OrderedDict if isinstance(data, OrderedDict) else dict
            contents = {key: self.visit(value) for key, value in base.items(data)}
        elif isinstance(data, _SEQUENCES):
            contents = [self.visit(item) for item in data]
        attributes = {}
        for name, value in _attributes(data).items():
            # Other libraries' outputs hold each value twice, as an item and as an attribute.
            is_item = isinstance(data, dict) and name in contents and dict.get(data, name) is value
            attributes[name] = contents[name] if is_item else self.visit(value)
        if self.count != count:
            return _rebuild(data, contents, attributes)
        if isinstance(data, Mapping) and contents is None:
            return self._visit_opaque(data)
        return data

    def _visit_opaque(self, data: Any) -> Any:
        """A mapping that may keep its values out of sight, as a read-only proxy does."""
        count = self.count
        contents = {key: self.visit(value) for key, value in data.items()}
        if self.count == count:
            return data
        try:
            return type(data)(contents)
        except Exception as error:
            raise TypeError(
                f"Cannot rebuild a {type(data).__name__}: its tensors are not among its "
                "attributes, and it cannot be built from a dict. Pass dict(mapping) instead."
            ) from error


def _is_container(data: object) -> bool:
    if isinstance(data, (type, nn.Module)):
        return False
    known = (*_SEQUENCES, Mapping, UserList, SimpleNamespace)
    return isinstance(data, known) or dataclasses.is_dataclass(type(data))


def _attributes(data: Any) -> dict[str, Any]:
    cls = type(data)
    if cls in (dict, list, tuple) or (hasattr(cls, "_fields") and not cls.__dictoffset__):
        return {}
    if cls is OrderedDict and torch.compiler.is_compiling():
        # The compiler cannot read its attributes. Only a state dict is known to have any.
        return {}
    found = dict(data.__dict__) if cls.__dictoffset__ else {}
    for base in cls.__mro__:
        if "__slots__" in base.__dict__:
            for name, member in base.__dict__.items():
                if isinstance(member, MemberDescriptorType) and hasattr(data, name):
                    found[name] = getattr(data, name)
    return found


def _rebuild(data: Any, contents: Any, attributes: dict[str, Any]) -> Any:
    cls = type(data)
    if cls in (dict, *_SEQUENCES) and cls is not deque:
        return cls(contents)
    new: Any
    if isinstance(data, tuple):
        # torch's own return types, such as that of max, are written in C.
        new = cls(contents) if hasattr(cls, "n_fields") else tuple.__new__(cls, contents)
    elif isinstance(data, frozenset):
        new = frozenset.__new__(cls, contents)
    elif isinstance(data, dict):
        base: Any = OrderedDict if isinstance(data, OrderedDict) else dict
        # Under torch.compile, OrderedDict.__new__ ignores a subclass.
        new = OrderedDict() if cls is OrderedDict else dict.__new__(cls)
        for key, value in contents.items():
            base.__setitem__(new, key, value)
        if isinstance(data, defaultdict):
            new.default_factory = data.default_factory
        if attributes and cls.__dictoffset__ and data.__dict__ is data:
            attributes = {"__dict__": new}
    elif isinstance(data, deque):
        new = deque.__new__(cls)
        deque.__init__(new, contents, data.maxlen)
    elif isinstance(data, (list, set)):
        base = list if isinstance(data, list) else set
        new = base.__new__(cls)
        base.__init__(new, contents)
    else:
        new = (SimpleNamespace if isinstance(data, SimpleNamespace) else object).__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new
