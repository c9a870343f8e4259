"""Send each rank's data to all ranks: first the sizes, and then each rank's message.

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


def exchange(data: Any, group: Any) -> dict[int, Any]:
    """Each rank's `data` under its global rank. The tensors are detached copies."""
    if dist.get_rank(group) < 0:
        raise ValueError("This process is not in the group. Call gather on its members alone.")
    group = dist.group.WORLD if group is None else group
    packer, failed = _Packer(), False
    try:
        message = packer.pack(data, group)
    except Exception as error:
        packer, failed = _Packer(packer.devices), True
        message = packer.pack(f"{type(error).__name__}: {error}", group)
    local = zlib.crc32(" ".join(sorted(packer.local)).encode())
    header = _Header(len(message), packer.file.tell(), failed, local)
    ranks = dist.get_process_group_ranks(group)
    headers = dict(zip(ranks, _all_headers(header, message.device, group), strict=True))

    # An all_gather would pad each message to the longest, and hold all of them twice.
    messages = {
        rank: message if rank == dist.get_rank() else message.new_empty(each.size)
        for rank, each in headers.items()
    }
    del message
    pending: list[Any] = [dist.broadcast(messages[r], r, group, async_op=True) for r in ranks]
    while pending:
        pending.pop().wait()  # Each holds its message, which is to be freed once it is unpacked.

    def unpack(rank: int) -> Any:
        return _unpack(messages.pop(rank), headers[rank].pickled, packer)

    for rank, each in headers.items():
        if each.failed:
            raise ValueError(f"The data of rank {rank} cannot be sent. {unpack(rank)}")
    if len({each.local for each in headers.values()}) > 1:
        raise ValueError(
            "The data of some ranks has a class or a function that cannot be imported, so the "
            "others cannot rebuild it. Define it at the top level of a module."
        )
    return {rank: unpack(rank) for rank in ranks}


class _Header(NamedTuple):
    size: int
    pickled: int
    """How much of the message is the pickle."""
    failed: int
    local: int
    """A checksum of the names in `_Packer.local`."""


def _all_headers(header: _Header, device: torch.device, group: Any) -> list[_Header]:
    own = torch.tensor(header, device=device)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group)
    return [_Header(*each.tolist()) for each in everyone]


def backend_device(group: Any, devices: dict[str, torch.device]) -> torch.device:
    """The CPU if the backend serves it. Else the group's device, the data's, or the current one."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return group.bound_device_id or devices.get(kinds[0]) or torch.device(kinds[0])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Packer(pickle.Pickler):
    def __init__(self, devices: dict[str, torch.device] | None = None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[tuple[int, Tensor]] = []
        self.end = 0
        self.devices = devices or {}
        """For a type of device, the one that this rank uses. Other ranks' tensors come there."""
        self.local: dict[str, Any] = {}
        """Classes and functions that cannot be imported, by name.

        Only the name is sent, and the receiving rank uses its own object of that name.
        """

    def pack(self, data: Any, group: Any) -> Tensor:
        self.dump(data)
        device = backend_device(group, self.devices)
        for usual in device, group.bound_device_id or device:
            self.devices.setdefault(usual.type, usual)
        pickled = torch.frombuffer(self.file.getbuffer(), dtype=torch.uint8)
        start = _aligned(len(pickled))
        message = torch.empty(start + self.end, dtype=torch.uint8, device=device)
        message[: len(pickled)] = pickled
        for offset, tensor in self.tensors:
            _view(message, start + offset, tensor.dtype, tensor.shape).copy_(tensor)
        return message

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, torch.device):  # A cache's layer notes where its tensors are.
            return _Receiver.device, (value.type,)
        # Ordinary pickling would lose the transform that an inverse transform inverts, and the
        # extra attributes of a tokenizer's batch. So send the attributes directly.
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
            return _Receiver.own, (name,)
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
        self.devices.setdefault(plain.device.type, plain.device)
        return _Receiver.tensor, (offset, plain.dtype, tuple(plain.shape), plain.device.type)


def _unpack(message: Tensor, pickled: int, packer: _Packer) -> Any:
    text = bytearray(pickled)
    torch.frombuffer(text, dtype=torch.uint8).copy_(message[:pickled])
    unpickler = _Unpickler(io.BytesIO(text))
    unpickler.receiver = _Receiver(message[_aligned(pickled) :], packer)
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    receiver: "_Receiver"

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_Receiver."):
            return getattr(self.receiver, name.partition(".")[2])
        return super().find_class(module, name)


class _Receiver(NamedTuple):
    """Makes, on this rank, the things that the pickle only refers to."""

    tensors: Tensor
    packer: _Packer

    def tensor(self, offset: int, dtype: torch.dtype, shape: Any, device: str) -> Tensor:
        # A view would keep the whole message alive, and torch.save refuses views of several dtypes.
        view = _view(self.tensors, offset, dtype, shape)
        return view.to(self.device(device), copy=True)

    def device(self, kind: str) -> torch.device:
        return self.packer.devices.get(kind) or torch.device(kind)

    def own(self, name: str) -> Any:
        return self.packer.local[name]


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
