"""torch's weights-only unpickler, with storages and an allowlist of the caller's own.

`torch.load` offers neither. It reads the storages itself, and has one allowlist for all threads.
"""

import importlib.util
import inspect
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch
from torch import UntypedStorage, _weights_only_unpickler


def unpickle(
    stream: IO[bytes],
    storage_for: Callable[[str, int], UntypedStorage],
    allowed: Mapping[str, Any] | None = None,
) -> Any:
    """Read one pickle that `torch.save` wrote.

    `storage_for` gets a storage's key and its size in bytes. `allowed` has classes and functions by
    their full names, and takes the place of those that the user has marked as safe.
    """

    def persistent_load(saved: Any) -> Any:
        _, kind, key, _device, length, *view = saved
        dtype = torch.uint8 if kind is UntypedStorage else kind.dtype
        storage = storage_for(key, length * dtype.itemsize)
        # Before torch 0.4, a storage could be a view of another.
        if view and view[0] is not None:
            _, start, length = view[0]
            storage = storage[start * dtype.itemsize : (start + length) * dtype.itemsize]
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]

    module: Any = _weights_only_unpickler
    if allowed is not None:
        # A second instance of the module has an allowlist that no other reader sees.
        spec, module = module.__spec__, importlib.util.module_from_spec(module.__spec__)
        spec.loader.exec_module(module)
        module._add_safe_globals([(value, name) for name, value in allowed.items()])
    unpickler = module.Unpickler(stream, encoding="utf-8")
    unpickler.persistent_load = persistent_load
    # A tensor from a device such as XLA's has no storage in the file, and is moved by this setting.
    this_thread = torch.serialization._serialization_tls
    before, this_thread.map_location = this_thread.map_location, "cpu"
    try:
        return unpickler.load()
    finally:
        this_thread.map_location = before


def validate_sparse_tensors() -> None:
    """Check the indices of the sparse tensors that were unpickled, once they have their data."""
    validate: Any = torch._utils._validate_loaded_sparse_tensors
    # Newer versions of torch check nothing unless they are told that the file is not trusted.
    validate(**{"weights_only": True} if inspect.signature(validate).parameters else {})
