"""Audit sharded models in two processes, whose batches differ so much that their advice does."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from modelkit import amp
from tests.amp.models import Block, Net, batch, run
from tests.precision import cuda_rules
from tests.wrapping import fsdp1


class Ballasted(Net):
    def forward(self, x, ballast):
        return super().forward(x) + ballast.sin().sum()


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for unit in *model.blocks, model:
        fully_shard(unit, mesh=mesh)
    return model


SHARDINGS = {
    "FSDP2": fsdp2,
    "FSDP1": lambda model: fsdp1(model, auto_wrap_policy=ModuleWrapPolicy([Block])),
    "FSDP1, flat": lambda model: fsdp1(model, use_orig_params=False),
}


def gradients_after(shard, args, *, audit):
    torch.manual_seed(0)
    model = shard(Ballasted())
    report = amp.audit(model, args, dtype=torch.bfloat16) if audit else None
    run(model, *args).float().square().mean().backward()
    found = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return report, [getattr(grad, "to_local", grad.clone)() for grad in found]


def main(folder):
    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    args = batch(), torch.zeros(1_000_000 if rank else 1, requires_grad=True)
    with cuda_rules():
        results = {"whole": amp.audit(Ballasted(), args, dtype=torch.bfloat16)}
        for name, shard in SHARDINGS.items():
            results[name] = [gradients_after(shard, args, audit=audit) for audit in (True, False)]
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
