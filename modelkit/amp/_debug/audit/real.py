"""Run a pass on the model's own device, with stand-ins that cost no memory until written to."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from modelkit._torch.autograd import no_torch_function
from modelkit._torch.retention import lazy_clone
from modelkit.amp._debug.values import has_data
from modelkit.amp._ops import is_wrapper


class RealDevice:
    """Runs a pass on the model's own device. `SimulatedGpu` has the same methods."""

    def __init__(self, type: str, dtype: torch.dtype) -> None:
        self.type, self.dtype = type, dtype
        self.clones: dict[UntypedStorage, weakref.ref[UntypedStorage]] = {}
        """Each of the user's storages -> its clone in this pass."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_half = self.dtype != torch.float32
        with torch.autocast(self.type, self.dtype if is_half else None, is_half):
            yield

    def input(self, tensor: Tensor) -> Tensor:
        """Return a leaf that shares the input's memory. The caller must clone it before use."""
        return tensor.detach().requires_grad_(tensor.requires_grad)

    def weight(self, tensor: Tensor) -> Tensor:
        """A leaf with the same values. Views of one storage stay views of one storage."""
        if is_wrapper(type(tensor)) and isinstance(tensor, nn.Parameter):
            # Quantised or distributed weights have no lazy clone, and may fill the device.
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        with no_torch_function():
            if has_data(tensor) and not (
                tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
            ):
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                new = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                new.set_(self._clone_storage(tensor), *layout)
            else:
                new = tensor.detach().clone()
            if not is_wrapper(type(tensor)):
                new.__class__ = type(tensor)
            return new.requires_grad_(tensor.requires_grad)

    def _clone_storage(self, tensor: Tensor) -> UntypedStorage:
        storage = tensor.untyped_storage()
        clone: Any = self.clones[storage]() if storage in self.clones else None
        # NumPy may have a pointer into one that is not resizable, so its data must never move.
        if clone is None and storage.resizable() and storage.device.type in ("cpu", "cuda"):
            # Shared and pinned memory have no lazy clone.
            with contextlib.suppress(RuntimeError):
                clone = lazy_clone(tensor.detach()).untyped_storage()
        if clone is None:
            clone = storage.clone()  # type: ignore[no-untyped-call]
        self.clones[storage] = weakref.ref(clone)
        return clone  # type: ignore[no-any-return]

    def end_pass(self) -> None:
        """End the copy-on-write sharing, so that each of the user's storages keeps its address.

        Calling `data_ptr()` ends the sharing, and the storage that calls it first is moved to a new
        copy. So it is called first on the clone, if that is still alive.
        """
        for storage, reference in self.clones.items():
            if (clone := reference()) is not None:
                clone.data_ptr()
            storage.data_ptr()
        self.clones.clear()
