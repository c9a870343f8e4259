"""Send each rank's data to all ranks in two collectives: one for the sizes, one for the bytes.

A message is a pickle of the data without its tensors, followed by the bytes of each tensor. A rank
that cannot pack its data sends the reason in its place, so that no rank is left waiting.
"""

import io
import pickle
import sys
import zlib
from collections import UserDict
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributions import Transform

from modelkit._tensors.kinds.distributions import TransformContainer

# Bytes can be viewed as another dtype only from a multiple of its size.
_ALIGNMENT = 16


def exchange(data: Any, group: Any) -> list[Any]:
    """Each rank's `data`, detached, in the order of the ranks."""
    if dist.get_rank(group) < 0:
        raise ValueError("This process is not in the group. Call gather on its members alone.")
    device = _backend_device(group)
    packer, failed = _Packer(), False
    try:
        pickled, message = packer.pack(data, device)
    except Exception as error:
        failed = True
        pickled, message = _Packer().pack(f"{type(error).__name__}: {error}", device)
    local = zlib.crc32(" ".join(sorted(packer.local)).encode())
    header = torch.tensor(_Header(len(message), pickled, failed, local), device=device)
    headers = [_Header(*each.tolist()) for each in _all_gather(header, group)]
    messages = _all_gather(message.resize_(max(each.size for each in headers)), group)

    def unpack(rank: int) -> Any:
        return _Unpacker(messages[rank], headers[rank].pickled, packer.local).load()

    for rank, each in enumerate(headers):
        if each.failed:
            raise ValueError(f"The data of rank {rank} cannot be sent. {unpack(rank)}")
    if len({each.local for each in headers}) > 1:
        raise ValueError(
            "The data of some ranks has a class or a function that cannot be imported, so the "
            "others cannot rebuild it. Define it at the top level of a module."
        )
    return [unpack(rank) for rank in range(len(headers))]


class _Header(NamedTuple):
    size: int
    pickled: int
    """How much of the message is the pickle."""
    failed: int
    local: int
    """A checksum of the names in `_Packer.local`."""


def _backend_device(group: Any) -> torch.device:
    """The CPU if the backend serves it, or else this rank's accelerator."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def _all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    everyone = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, tensor, group)
    return everyone


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Packer(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[tuple[int, Tensor]] = []
        self.end = 0
        self.local: dict[str, Any] = {}
        """Classes and functions that cannot be imported. Each rank takes its own of that name."""

    def pack(self, data: Any, device: torch.device) -> tuple[int, Tensor]:
        """The length of the pickle, and the message."""
        self.dump(data)
        pickled = torch.frombuffer(self.file.getbuffer(), dtype=torch.uint8)
        start = _aligned(len(pickled))
        message = torch.empty(start + self.end, dtype=torch.uint8, device=device)
        message[: len(pickled)] = pickled
        for offset, tensor in self.tensors:
            _view(message, start + offset, tensor.dtype, tensor.shape).copy_(tensor)
        return len(pickled), message

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        # Their own pickles lose what an inverse transform inverts, or a tokenizer batch's extras.
        if isinstance(value, (Transform, UserDict)):
            state = (
                TransformContainer(value).attributes
                if isinstance(value, Transform)
                else vars(value)
            )
            return _blank, (type(value),), state, None, None, _fill
        if isinstance(value, MappingProxyType):
            return _proxy, (dict(value),)
        if isinstance(value, (type, FunctionType)) and not _is_importable(value):
            name = f"{value.__module__}.{value.__qualname__}"
            if self.local.setdefault(name, value) is not value:
                raise TypeError(f"It has two objects called {name}, which cannot be imported.")
            return _Unpacker.own, (name,)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or is_wrapper:
            raise TypeError(f"It has a {type(tensor).__name__} that is no plain dense tensor.")
        plain = tensor.detach()
        if type(tensor) not in (Tensor, nn.Parameter):
            arguments = plain.as_subclass(Tensor), type(tensor)
            return _as_subclass, arguments, vars(tensor), None, None, _fill
        offset, self.end = self.end, self.end + _aligned(plain.nbytes)
        self.tensors.append((offset, plain))
        return _Unpacker.tensor, (offset, plain.dtype, tuple(plain.shape), plain.device.type)


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: Tensor, pickled: int, local: dict[str, Any]) -> None:
        text = bytearray(pickled)
        torch.frombuffer(text, dtype=torch.uint8).copy_(message[:pickled])
        super().__init__(io.BytesIO(text))
        self.message, self.start, self.local = message, _aligned(pickled), local

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_Unpacker."):
            return getattr(self, name.partition(".")[2])
        return super().find_class(module, name)

    def tensor(self, offset: int, dtype: torch.dtype, shape: Any, device: str) -> Tensor:
        return _view(self.message, self.start + offset, dtype, shape).to(device)

    def own(self, name: str) -> Any:
        return self.local[name]


def _view(message: Tensor, start: int, dtype: torch.dtype, shape: Any) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return message[start : start + size].view(dtype).view(shape)


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"


def _blank(cls: type) -> Any:
    return object.__new__(cls)


def _fill(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _proxy(items: dict[Any, Any]) -> MappingProxyType[Any, Any]:
    return MappingProxyType(items)


def _as_subclass(tensor: Tensor, cls: Any) -> Any:
    return tensor.as_subclass(cls)
