"""Objects that move themselves with a `.to(device)` of their own, such as mmengine's records."""

import copy
import inspect
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelkit._modules.classes import is_a, is_defined_in
from modelkit._tensors.kinds.containers import Container, attributes_of
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.walk import Keys, Walk, leaves

# The containers of these packages are walked, and their own `to` is not called. The walk has the
# same effect, and moves a tensor that occurs twice only once.
_WALKED = "modelkit", "torch", "torch_geometric", "torchvision", "tensordict", "transformers"
# The class whose `to` is running. That method may well call move_to(self, device).
_moving: ContextVar[type | None] = ContextVar("moving", default=None)


def has_own_to(value: Any) -> bool:
    return _has_to(value) and open_unless_it_moves_itself(value) is None


def open_unless_it_moves_itself(value: Any) -> Container | None:
    container = open_container(value)
    method = getattr(type(value), "to", None)
    if container is None or method is None or torch.compiler.is_compiling():
        return container
    is_walked = is_defined_in(method, *_WALKED)
    return container if is_walked or _moving.get() is type(value) or not _has_to(value) else None


def has_method_to(value: Any) -> bool:
    """The part of `has_own_to` that the compiler can trace."""
    if not callable(getattr(type(value), "to", None)):
        return False
    return not (isinstance(value, (nn.Module, Tensor, type)) or is_a(value, "tensordict"))


def _has_to(value: Any) -> bool:
    return has_method_to(value) and _accepts(value.to, None)


def contents(value: Any) -> list[tuple[Keys, Any]]:
    """List the leaves inside an object that has its own `to`, each with the keys that lead to it.

    For mmengine's records, the keys are the public names of the fields.
    """
    seen: set[int] = set()

    def open_once(part: Any) -> Container | None:
        container = open_container(part)
        if container is None and id(part) not in seen and has_own_to(part):
            seen.add(id(part))
            container = Container(part)
            if is_a(part, "mmengine", "BaseDataElement"):
                container.attributes = part.to_dict()
        return container

    return leaves(value, open_once)


def move_a_copy(
    value: Any,
    device: torch.device | None,
    dtypes: dict[int, torch.dtype | None],
    non_blocking: bool,
) -> Any:
    """Copy `value` without copying its tensors, call the copy's own `to`, and return the result.

    `dtypes` maps the id of each tensor that is to be cast to its new dtype. If `device` is None,
    `to` is still called, but the tensors are only cast and not moved.
    """
    casting = _Casting(dtypes, moves=device is not None)
    is_cast = device is None or any(dtypes.values())
    device = device or torch.device("cpu")
    duplicate = _Copier().copy_of(value)
    passes_on = non_blocking and _accepts(duplicate.to, device, non_blocking=True)
    token = _moving.set(type(value))
    try:
        # The methods disagree on what a second argument means, and some would cast integers too.
        with casting if is_cast else nullcontext():
            moved = duplicate.to(device, non_blocking=True) if passes_on else duplicate.to(device)
    except (TypeError, ValueError, AttributeError):
        if any(isinstance(leaf, Tensor) for _, leaf in contents(value)):
            raise
        return value  # Its `to` is about something else, such as a unit of measurement.
    finally:
        _moving.reset(token)
    return duplicate if moved is None else moved


class _Casting(TorchFunctionMode):
    """Casts some tensors just before they are moved. Afterwards they may not be filled yet."""

    def __init__(self, dtypes: dict[int, torch.dtype | None], moves: bool) -> None:
        super().__init__()
        self.dtypes, self.moves = dtypes, moves

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.to, Tensor.cuda, Tensor.cpu):
            if dtype := self.dtypes.get(id(args[0])):
                args = args[0].to(dtype), *args[1:]
            if not self.moves:
                return args[0]
        return func(*args, **(kwargs or {}))


def _accepts(method: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A method that is written in C has no signature.
        return not kwargs
    return True


class _Copier(Walk):
    """Copies an object with the containers in it, which `to` may write to, but not its tensors."""

    def __init__(self) -> None:
        super().__init__(open_container)
        self.copies: dict[int, Any] = {}

    def copy_of(self, value: Any) -> Any:
        if (container := open_container(value)) is not None:
            return container.rebuild(*self.visit((container.items, container.attributes)))
        if id(value) not in self.copies:
            duplicate = self.copies[id(value)] = copy.copy(value)
            if not hasattr(value, "__copy__"):
                for name, part in self.visit(attributes_of(duplicate)).items():
                    object.__setattr__(duplicate, name, part)
        return self.copies[id(value)]

    def on_tensor(self, tensor: Tensor) -> Tensor:
        self.replaced += 1  # So that records and caches are rebuilt too.
        return tensor

    def on_other(self, value: Any) -> Any:
        if not has_own_to(value):
            return value
        self.reached += 1
        self.replaced += 1
        return self.copy_of(value)
