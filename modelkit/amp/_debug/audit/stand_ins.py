"""Real tensors that a forward pass may change without changing the ones that they stand for."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from modelkit._torch.autograd import no_torch_function
from modelkit._torch.retention import lazy_clone
from modelkit.amp._ops import is_ordinary, is_wrapper


class RealStandIns:
    """Runs a pass on the model's own device. `Simulation` has the same methods."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.clones: dict[UntypedStorage, weakref.ref[UntypedStorage]] = {}
        self.borrowed: list[tuple[UntypedStorage, weakref.ref[UntypedStorage]]] = []
        """Each of the user's storages that shares its data with a lazy clone, and that clone."""

    def running(self, on_unknown_autocast: object) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return torch.autocast(self.device, enabled=False)
        return torch.autocast(self.device, self.dtype)

    def input(self, tensor: Tensor) -> Tensor:
        """A leaf that the caller has to clone."""
        return tensor.detach().requires_grad_(tensor.requires_grad)

    def weight(self, tensor: Tensor) -> Tensor:
        """A leaf that costs no memory until it is written to. Views of one storage stay so."""
        if is_wrapper(type(tensor)) and isinstance(tensor, nn.Parameter):
            # Quantised or distributed weights have no lazy clone, and may fill the device.
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        with no_torch_function():
            if _is_plain_view(tensor):
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                new = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                new.set_(self._clone_storage(tensor), *layout)
                new.__class__ = type(tensor)
            else:
                new = tensor.detach().clone()
            return new.requires_grad_(tensor.requires_grad)

    def _clone_storage(self, tensor: Tensor) -> UntypedStorage:
        storage = tensor.untyped_storage()
        clone = self.clones[storage]() if storage in self.clones else None
        # NumPy may have a pointer into one that is not resizable, so its data must never move.
        if clone is None and storage.resizable() and storage.device.type in ("cpu", "cuda"):
            # Shared and pinned memory have no lazy clone.
            with contextlib.suppress(RuntimeError):
                clone = lazy_clone(tensor.detach()).untyped_storage()
                self.borrowed.append((storage, weakref.ref(clone)))
        if clone is None:
            clone = storage.clone()  # type: ignore[no-untyped-call]
        self.clones[storage] = weakref.ref(clone)
        return clone

    def end_pass(self) -> None:
        """Make each storage the sole owner of its data again, at the address that it had.

        Asking for a pointer ends the sharing. Whichever side asks first gets a copy, so a clone
        that is still alive goes first.
        """
        for storage, reference in self.borrowed:
            if (clone := reference()) is not None:
                clone.data_ptr()
            storage.data_ptr()
        self.borrowed.clear()
        self.clones.clear()

    def refusal(self, error: Exception, place: object, op: str) -> Exception | None:
        return None


def _is_plain_view(tensor: Tensor) -> bool:
    """Whether a dtype, a shape, strides and a storage say all about the tensor."""
    if not is_ordinary(tensor) or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.untyped_storage().device == tensor.device
