"""One of two gloo ranks. It runs every scenario and saves what it saw, for test_distributed."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from modelkit import load_state_dict, state_dict
from tests.samples import Net, Out, Pair, Rich, batch
from tests.wrapping import fsdp1


class Stage(Net):
    def forward(self, inputs):
        return super().forward(inputs.sample)


class Model(nn.Module):
    """Outputs go into a submodule and come out of it, as well as out of the root."""

    def __init__(self):
        super().__init__()
        self.stage = Stage()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        out = self.stage(Out(inputs.sample * self.gain))
        return Pair(out.sample.clone(), out.hidden, loss=out.loss)


class PartlyUsed(Model):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(2))


def train(model, x):
    """Three steps, since a static graph treats the first one apart."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        out = model(Out(x))
        out.loss.mean().backward()
        optimizer.step()
    gradients = [p.grad for p in model.parameters()]
    return out, [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.stage, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


SCENARIOS = {
    "ddp": (Model, DistributedDataParallel),
    "ddp static_graph": (PartlyUsed, lambda m: DistributedDataParallel(m, static_graph=True)),
    "ddp find_unused_parameters": (
        PartlyUsed,
        lambda m: DistributedDataParallel(m, find_unused_parameters=True),
    ),
    "fsdp2": (Model, shard),
    "fsdp2 float64": (
        Model,
        lambda m: shard(m, mp_policy=MixedPrecisionPolicy(torch.float64, None, torch.float32)),
    ),
}


def to_gather(x):
    return Rich(x, Out(x + 1), extras={"a": x * 2}, scale=x[:, 0].clone())


def reload_fsdp1(x):
    """Each rank holds half of the weights, loads all of them and gives all of them back."""
    model = Model()
    model.stage = fsdp1(model.stage)
    model = fsdp1(model)
    load_state_dict(model, shifted_weights())
    return model(Out(x)).sample, state_dict(model)


def shifted_weights():
    return {key: value + 1 for key, value in Model().state_dict().items()}


def main(folder):
    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    x = batch().chunk(2)[rank]
    results = {name: train(wrap(make()), x) for name, (make, wrap) in SCENARIOS.items()}
    results["gather"] = Accelerator(cpu=True).gather(to_gather(x))
    results["checkpoint"] = reload_fsdp1(x)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
