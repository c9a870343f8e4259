"""Copies of a model's weights, to put back if a load fails and to tell what it has changed."""

import contextlib
import copy
import mmap
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._checkpoint.match.bare import is_extra_state
from modelkit._checkpoint.memory import is_dense, is_same, pieces, place_of
from modelkit._modules.walk import walk
from modelkit._torch.modules import (
    buffer_slots,
    parameter_slots,
)


class Backup:
    """Of the `values` of a state dict and, given `root`, of all else that its modules hold.

    A model's own loading code may replace a parameter, or change what it does not save.
    """

    def __init__(self, values: Mapping[str, Any], root: nn.Module | None = None) -> None:
        self._slots: list[tuple[Any, str, Any, Tensor | None]] = [
            (slots, name, tensor, tensor.data if tensor is not None and is_dense(tensor) else None)
            for _, module in walk(root)
            for slots in (parameter_slots(module), buffer_slots(module))
            for name, tensor in slots.items()
        ]
        held = {name: [] if is_extra_state(name) else pieces(v) for name, v in values.items()}
        live = [piece.detach() for slot in self._slots for piece in pieces(slot[2])]
        live += [piece for parts in held.values() for piece in parts]
        self._live = {place_of(piece): piece for piece in live if _has_data(piece)}
        self._copies = dict(zip(self._live, _copies_of(self._live.values()), strict=True))
        self._values = values
        self._pieces = {
            name: [self._copies.get(place_of(piece), piece) for piece in parts]
            for name, parts in held.items()
        }
        self._others = {name: copied(v) for name, v in values.items() if not held[name]}

    def value(self, name: str) -> Any:
        """What the state dict had under `name`, for the model's own code to load."""
        if name in self._others:
            return copied(self._others[name])
        value = self._values[name]
        # A tensor that wraps others, such as a DTensor, needs no copy: `restore` has already put
        # back the tensors inside it.
        return self._pieces[name][0].clone() if is_dense(value) else value

    def is_unchanged(self, name: str, now: Any) -> bool:
        if name in self._others:
            return is_same(self._others[name], now)
        old, new = self._pieces[name], pieces(now)
        has_data = not any(piece.is_meta for piece in old)
        return has_data and len(old) == len(new) and all(map(is_same, new, old))

    def restore(self) -> None:
        with torch.no_grad():
            for slots, name, tensor, data in self._slots:
                if name not in slots or slots[name] is not tensor:
                    slots[name] = tensor
                if data is not None and place_of(tensor) != place_of(data):
                    tensor.data = data
        for place, piece in self._live.items():
            # If writing to a tensor fails here, it failed in the load too, so it is unchanged.
            with contextlib.suppress(RuntimeError), torch.inference_mode():
                piece.copy_(self._copies[place])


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


def _copies_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies in CPU memory, in one block that Linux is asked to back with huge pages.

    With a block for each tensor, page faults take five times as long as the copying.
    """
    tensors = list(tensors)
    sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
    if not tensors:
        return []
    memory = mmap.mmap(-1, sum(sizes), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    blocks = torch.frombuffer(memory, dtype=torch.uint8).split_with_sizes(sizes)
    with torch.no_grad():
        return [
            block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            for block, tensor in zip(blocks, tensors, strict=True)
        ]
