"""Every wrapper that modelkit knows, made for real on the CPU. Most need a process group."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from modelkit import register_wrapper


def data_parallel(module):
    # Given a GPU, DataParallel would move the module to it. These tests place it themselves.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        return nn.DataParallel(module)


def fsdp1(module, **options):
    return FullyShardedDataParallel(
        module, device_id=torch.device("cpu"), **{"use_orig_params": True, **options}
    )


def fsdp2(module, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (1,)), **options)


def monai_checkpoint(module):
    from monai.networks.blocks.activation_checkpointing import ActivationCheckpointWrapper

    return ActivationCheckpointWrapper(module)


def fabric(module, **options):
    from lightning.fabric import Fabric

    # Fabric would otherwise take a compiled model apart and compile it again.
    return Fabric(accelerator="cpu", **options).setup_module(module, _reapply_compile=False)


class Registered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


register_wrapper(Registered, "inner")

WRAPPERS = {
    "dp": data_parallel,
    "ddp": DistributedDataParallel,
    "compile": functools.partial(torch.compile, backend="eager"),
    "fsdp1": fsdp1,
    "checkpoint": checkpointing.checkpoint_wrapper,
    "offload": checkpointing.offload_wrapper,
    "monai": monai_checkpoint,
    "fabric": fabric,
    "registered": Registered,
}
NESTINGS = [
    *WRAPPERS,
    "compile(ddp)",
    "ddp(compile)",
    "compile(dp)",
    "dp(compile(dp))",
    "compile(fsdp1(checkpoint))",
    "checkpoint(monai(compile))",
    "fabric(compile(ddp))",
    "registered(fabric(dp))",
]


def nest(nesting, module):
    for name in reversed(nesting.rstrip(")").split("(")):
        module = WRAPPERS[name](module)
    return module
