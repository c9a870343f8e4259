"""Run DataParallel's real scatter, replicate and gather: on one GPU, or on a CPU with stubs."""

import importlib
from types import SimpleNamespace

import torch
from torch import nn

_replicate = importlib.import_module("torch.nn.parallel.replicate")
_scatter_gather = importlib.import_module("torch.nn.parallel.scatter_gather")


def stub_device_copies(monkeypatch):
    """Replace the three functions that copy tensors between GPUs, and nothing else."""

    def scatter(devices, sizes, dim, tensor):
        return tensor.chunk(len(devices), dim)

    def gather(device, dim, *tensors):
        return torch.cat(tensors, dim)

    def broadcast(tensors, devices, detach=False):
        return [[t.detach().clone() if detach else t.clone() for t in tensors] for _ in devices]

    monkeypatch.setattr(_scatter_gather, "Scatter", SimpleNamespace(apply=scatter))
    monkeypatch.setattr(_scatter_gather, "Gather", SimpleNamespace(apply=gather))
    monkeypatch.setattr(_replicate, "_broadcast_coalesced_reshape", broadcast)


def run_replicated(model, *args, device):
    """What `nn.DataParallel(model, [0, 0])(*args)` does."""
    if device.type == "cuda":
        return nn.DataParallel(model, [0, 0])(*args)
    inputs = nn.parallel.scatter(args, [0, 0])
    replicas = nn.parallel.replicate(model, [0, 0])
    outputs = [replica(*part) for replica, part in zip(replicas, inputs, strict=True)]
    return nn.parallel.gather(outputs, 0)
