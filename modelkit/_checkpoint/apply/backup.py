"""What a model held before its own loading code ran, to put back and to tell what has changed."""

import contextlib
import copy
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.memory import is_dense, is_same, pieces, place_of, tensors_in
from modelkit._checkpoint.plan.loaders import overrides
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters


class Backup:
    def __init__(
        self, modules: list[nn.Module], with_code: list[nn.Module], values: Mapping[str, Any]
    ) -> None:
        """Notes the attributes of all `modules`. Copies `values`, and `with_code`'s tensors."""
        tensors = [tensor for module in modules for tensor in tensors_of(module)]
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
        helpers = [v for module in with_code for v in vars(module).values() if _is_helper(v)]
        self._contents = [
            (container, _items(container))
            for owner in (*modules, *helpers, *tensors)
            for container in (vars(owner), *vars(owner).values())
            if isinstance(container, (dict, list, set))
        ]
        self._extra_states = [
            (module, copied(module.get_extra_state()))
            for module in with_code
            if overrides(module, "get_extra_state") and overrides(module, "set_extra_state")
        ]
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.add([*map(tensors_of, with_code), [*values.values()]])
        self._values = {
            name: [self._copies.get(place_of(piece), (piece, piece))[1] for piece in parts]
            for name, value in values.items()
            if (parts := pieces(value))
        }
        self._others = {name: copied(v) for name, v in values.items() if name not in self._values}

    def add(self, value: Any) -> None:
        """Copy the data of the tensors in `value` to CPU memory."""
        for piece in (piece.detach() for tensor in tensors_in(value) for piece in pieces(tensor)):
            if _has_data(piece) and place_of(piece) not in self._copies:
                self._copies[place_of(piece)] = piece, piece.to("cpu", copy=True)

    def is_unchanged(self, name: str, now: Any) -> bool:
        if name in self._others:
            return is_same(self._others[name], now)
        old, new = self._values[name], pieces(now)
        return len(old) == len(new) and all(map(is_same, new, old))

    def changed(self, state: Mapping[str, Any]) -> list[str]:
        """The copied values that differ in `state`. Extra state need not be comparable."""
        names = [*self._values, *(name for name, v in self._others.items() if not is_lazy(v))]
        return [n for n in names if not (is_extra_state(n) or self.is_unchanged(n, state.get(n)))]

    def restore(self) -> None:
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


def tensors_of(module: nn.Module) -> list[Tensor]:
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
    """A value that the model's own code may change or keep."""
    if not isinstance(value, Tensor):
        # A quantised layer's tuple may hold tensors that deepcopy refuses.
        return tuple(map(copied, value)) if type(value) is tuple else copy.deepcopy(value)
    # torch cannot clone the weights of a quantised Embedding, which only ever get repacked.
    is_packed = value.is_quantized and value.qscheme() == torch.per_channel_affine_float_qparams
    return value if is_lazy(value) or is_packed else value.detach().clone()


def _has_data(piece: Tensor) -> bool:
    # FSDP frees a gathered weight by resizing its storage to 0, and the tensor keeps its shape.
    return not piece.is_meta and piece.numel() > 0 and piece.untyped_storage().nbytes() > 0
