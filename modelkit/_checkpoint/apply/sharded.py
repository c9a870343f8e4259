"""Load whole tensors into a model of DTensors, as FSDP2 makes, with one outcome on every rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from modelkit._checkpoint.memory import is_dtensor
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.fsdp import is_sharded
from modelkit._modules.walk import own_parameters, walk


class Ranks:
    """The processes that hold shards of a model. With no shards, that is this one alone."""

    def __init__(self, root: nn.Module) -> None:
        tensors: list[Any] = []
        for _, module in walk(root):
            # After a forward pass, FSDP2 may still show the gathered weights.
            if is_sharded(module) and hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]
            tensors += [tensor for _, tensor in own_parameters(module) if is_dtensor(tensor)]
        meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors)
        self.groups = [group for mesh in meshes for group in mesh.get_all_groups()]

    def gather(self, value: object) -> list[Any]:
        """Each rank's value, in the order of the ranks."""
        values = {dist.get_rank(): value} if self.groups else {0: value}
        # Going along each dimension of a mesh in turn reaches all of it.
        for group in self.groups:
            parts: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(parts, values, group)
            values = {rank: value for part in parts for rank, value in part.items()}
        return [values[rank] for rank in sorted(values)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it raises on all. Otherwise the others would hang."""
        try:
            yield
        except Exception as error:
            self._share(error)
            raise
        self._share(None)

    def _share(self, error: Exception | None) -> None:
        own = error and (type(error).__name__, str(error), getattr(error, "report", None))
        outcomes = self.gather(own)
        if any(outcome != outcomes[0] for outcome in outcomes):
            kind, message, report = next(filter(None, outcomes))
            raise CheckpointError(
                f"Nothing was loaded on any rank, since one of them had a {kind}: {message}", report
            ) from error


def own_shard(whole: Any, like: Any) -> Any:
    """This rank's part of a tensor, if `like` is sharded. It takes no communication."""
    if not (is_dtensor(like) and isinstance(whole, Tensor)):
        return whole
    # Importing this takes a second, which only a sharded model should cost.
    from torch.distributed.tensor import distribute_tensor

    part = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    # A copy lets go of the whole tensor. Under CPUOffloadPolicy it also leaves the GPU.
    return part.to(like.device, copy=True)
