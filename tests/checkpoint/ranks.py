"""Run by each of two processes. Saves what each case gave, for test_two_ranks.py to judge."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from modelkit import load_state_dict, state_dict

TOKENS = torch.tensor([0, 1, 4])


def net(seed):
    """Two ranks cannot share its sizes evenly, and one rank has nothing of the last bias."""
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model = nn.Sequential(nn.Embedding(5, 3), body, nn.Linear(3, 5), nn.Linear(5, 1))
    model[2].weight = model[0].weight
    body[1].running_mean.fill_(seed)
    return model.eval()


def sharded(device="cpu", shape=(2,), wrap=lambda module: module, **options):
    with torch.device(device):
        model = net(2)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    model[1] = fully_shard(wrap(model[1]), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def outcome(model, source, **options):
    """The error or the report, and what the model then computes."""
    try:
        result = load_state_dict(model, source, **options)
    except Exception as error:
        result = type(error).__name__, str(error)
    return result, model(TOKENS).detach()


def cases(rank, folder):
    source = net(1).state_dict()
    yield "file", outcome(sharded(), folder / "full.pt")
    yield "meta", outcome(sharded("meta"), folder / "full.pt")
    yield "hybrid", outcome(sharded(shape=(2, 1)), source)
    yield "checkpointed", outcome(sharded(wrap=checkpoint_wrapper), source)
    (model := sharded())(TOKENS)
    yield "after a forward pass", outcome(model, source)
    yield "shards", outcome(sharded("meta"), folder / "shards")
    offloaded = sharded("meta", offload_policy=CPUOffloadPolicy(pin_memory=False))
    yield "offloaded", outcome(offloaded, source)
    (model := sharded("meta"))[1][0].register_load_state_dict_post_hook(lambda *_: None)
    yield "hooked", outcome(model, source)
    yield "renamed", outcome(sharded(), {f"net.{k}": v for k, v in source.items()}, select="net")

    lacking = {key: value for key, value in source.items() if key != "3.bias"}
    yield "missing everywhere", outcome(sharded(), lacking)
    yield "missing on one rank", outcome(sharded(), lacking if rank else source)
    yield "lenient on different keys", outcome(sharded(), lacking if rank else source, strict=False)
    yield "no file on one rank", outcome(sharded(), folder / ("none.pt" if rank else "full.pt"))
    yield "overflow", outcome(sharded(), source | {"3.bias": torch.tensor([1e300], dtype=float)})
    (model := sharded())[3].register_load_state_dict_post_hook(lambda *_: 1 / rank and None)
    yield "failing on one rank", outcome(model, source)
    (model := sharded()).register_load_state_dict_pre_hook(lambda _, s, *rest: s.pop("3.bias"))
    yield "dropped", outcome(model, source)


def tensor_parallel():
    import deepspeed
    import transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    source = {key: value.clone() for key, value in state_dict(model).items()}
    engine = deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=torch.float32)
    messages = []
    for call in state_dict, lambda part: load_state_dict(part, source, strict=False):
        for part in engine, engine.module:
            try:
                call(part)
            except RuntimeError as error:
                messages.append(str(error))
    return model.state_dict()["model.layers.0.mlp.up_proj.weight"].shape, messages


def main(folder):
    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    results = dict(cases(rank, folder))
    results["tensor parallel"] = tensor_parallel()
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
