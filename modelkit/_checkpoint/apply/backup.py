"""A snapshot of the modules that torch's loader may change, to compare with and to put back."""

import contextlib
import copy
from collections.abc import Collection, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.memory import is_dense, is_same, pieces, place_of
from modelkit._checkpoint.plan.loaders import lies_in, overrides
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.save import take_state
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters


class Backup:
    def __init__(self, target: Target, keys: Collection[str]) -> None:
        """Covers the modules that own `keys`, and all that the model's loading code may reach."""
        self._root, reach = target.state.root, target.loaders.reach
        owners = {key.rpartition(".")[0] for key in keys}
        modules = [m for path, m in target.state.modules if path in owners or lies_in(path, reach)]
        values = {n: v for n, v in target.values.items() if n in keys or lies_in(n, reach)}
        tensors = [tensor for module in modules for tensor in _tensors_of(module)]
        self._tensors = [
            (tensor, type(tensor), tensor.data, tensor.requires_grad)
            for tensor in tensors
            if is_dense(tensor) or is_lazy(tensor)
        ]
        self._wrappers = [
            (tensor, list(map(place_of, pieces(tensor))))
            for tensor in tensors
            if not (is_dense(tensor) or is_lazy(tensor))
        ]
        # A module's code may keep what it loads in a helper object.
        helpers = [v for module in modules for v in vars(module).values() if _is_helper(v)]
        self._contents = [
            (container, _items(container))
            for owner in (*modules, *helpers, *tensors)
            for container in (vars(owner), *vars(owner).values())
            if isinstance(container, (dict, list, set))
        ]
        self._extra_states = [
            (module, copied(module.get_extra_state()))
            for module in modules
            if overrides(module, "get_extra_state") and overrides(module, "set_extra_state")
        ]
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        """Where some data lies -> a view of it, and a copy in CPU memory."""
        for piece in (p.detach() for value in (*tensors, *values.values()) for p in pieces(value)):
            if _has_data(piece) and place_of(piece) not in self._copies:
                self._copies[place_of(piece)] = piece, piece.to("cpu", copy=True)
        self._values = {
            name: [self._copies.get(place_of(piece), (piece, piece))[1] for piece in parts]
            for name, value in values.items()
            if (parts := pieces(value))
        }
        self._others = {name: copied(v) for name, v in values.items() if name not in self._values}

    def is_unchanged(self, name: str, now: Any) -> bool:
        if name in self._others:
            return is_same(self._others[name], now)
        old, new = self._values[name], pieces(now)
        return len(old) == len(new) and all(map(is_same, new, old))

    def restore(self) -> None:
        """Put everything back, and raise if the state dict then differs all the same."""
        self._restore_objects()
        self._restore_tensors()
        now = take_state(self._root, loading=False).values
        # A lazy tensor has no values, and extra state need not be comparable.
        for name in (*self._values, *(n for n, v in self._others.items() if not is_lazy(v))):
            if not (is_extra_state(name) or self.is_unchanged(name, now.get(name))):
                raise RuntimeError(f"{name} could not be put back")

    def _restore_objects(self) -> None:
        for module, state in self._extra_states:
            # Extra state may lie outside the module's attributes, as in a generator. If setting it
            # fails here, it failed in the load too, so it is unchanged.
            with contextlib.suppress(Exception):
                if not is_same(module.get_extra_state(), state):
                    module.set_extra_state(state)
        for container, items in self._contents:
            now = _items(container)
            if len(now) != len(items) or any(a is not b for a, b in zip(now, items, strict=True)):
                _refill(container, items)

    def _restore_tensors(self) -> None:
        for tensor, cls, data, requires_grad in self._tensors:
            if type(tensor) is not cls or place_of(tensor.data) != place_of(data):
                # The load has resized it, or has given a lazy one its shape.
                tensor.data, tensor.__class__ = data, cls
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
        # The load hook of torch 2.7's FSDP2 moves an uneven shard into new memory.
        moved = [
            (piece.detach(), self._copies[place][1])
            for tensor, places in self._wrappers
            for piece, place in zip(pieces(tensor), places, strict=False)
            if place in self._copies and place_of(piece) != place and _has_data(piece)
            if piece.shape == self._copies[place][1].shape
        ]
        for piece, saved in (*self._copies.values(), *moved):
            # If writing to a tensor fails here, it failed in the load too, so it is unchanged.
            with contextlib.suppress(RuntimeError), torch.inference_mode():
                piece.copy_(saved)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    members = (*own_parameters(module), *own_buffers(module), *own_attributes(module))
    return [tensor for _, tensor in members if tensor is not None]


def _is_helper(value: object) -> bool:
    is_object = isinstance(getattr(value, "__dict__", None), dict)
    return is_object and not isinstance(value, (nn.Module, Tensor, ModuleType))


def _items(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:], strict=True):
            container[key] = value
    else:
        (container.extend if isinstance(container, list) else container.update)(items)


def copied(value: Any) -> Any:
    """Copy a value, so that the model's own code can change or keep the copy without harm."""
    if not isinstance(value, Tensor):
        # A quantised layer's tuple may hold tensors that deepcopy refuses.
        return tuple(map(copied, value)) if type(value) is tuple else copy.deepcopy(value)
    # torch cannot clone the weights of a quantised Embedding, which only ever get repacked.
    is_packed = value.is_quantized and value.qscheme() == torch.per_channel_affine_float_qparams
    return value if is_lazy(value) or is_packed else value.detach().clone()


def _has_data(piece: Tensor) -> bool:
    # FSDP frees a gathered weight by resizing its storage to 0, and the tensor keeps its shape.
    return not piece.is_meta and piece.numel() > 0 and piece.untyped_storage().nbytes() > 0
