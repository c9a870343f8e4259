"""Time and memory of `load_state_dict`, beside reading the files and calling torch's."""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from torch import nn

from modelkit import load_state_dict

ROUNDS = 9


def network(device: str = "cpu") -> nn.Module:
    """One GiB of float32 weights."""
    layers = (nn.Linear(2048, 2048, bias=False, device=device) for _ in range(64))
    return nn.Sequential(*layers)


def with_torch(model: nn.Module, folder: Path) -> None:
    state = {}
    for path in folder.glob("*.safetensors"):
        state |= safetensors.torch.load_file(path)
    model.load_state_dict(state)


def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(seconds(first) / seconds(second) for _ in range(ROUNDS))


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak(load: Callable[..., object], device: str, folder: Path) -> float:
    """The most memory that the model and the load take, mapped files included, in weights."""
    before = resident("VmRSS")
    load(network(device), folder)
    return (resident("VmHWM") - before) / 2**30


def in_a_new_process(*arguments: object) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(peak, arguments)


def optimiser_by_name(layers: int) -> Callable[[], object]:
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
    weights = model.state_dict()
    moments = {key: {"exp_avg": value, "step": torch.ones(())} for key, value in weights.items()}
    return lambda: load_state_dict(model, {"model": weights, "optimizer": {"state": moments}})


def siblings(keys: int) -> Callable[[], object]:
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(keys // 2))
    source = nn.ModuleDict({"old": layers}).state_dict()
    model = nn.ModuleDict({"new": nn.ModuleList(nn.Linear(1, 1) for _ in layers)})
    return lambda: load_state_dict(model, source, rename={"old": "new"})


def main() -> int:
    rows: list[tuple[str, float, float | None]] = []
    with tempfile.TemporaryDirectory() as name:
        model = network()
        folders = {"one file": Path(name, "one"), "five shards": Path(name, "five")}
        for (label, folder), size in zip(folders.items(), ("2GB", "250MB"), strict=True):
            folder.mkdir()
            save_torch_state_dict(model.state_dict(), folder, max_shard_size=size)
            times = ratio(
                lambda folder=folder: load_state_dict(model, folder),
                lambda folder=folder: with_torch(model, folder),
            )
            rows += [
                (f"{label}: time, over torch's", times, 2.5),
                (f"{label}: peak, torch", in_a_new_process(with_torch, "cpu", folder), None),
                (f"{label}: peak", in_a_new_process(load_state_dict, "cpu", folder), None),
                (f"{label}: peak, on meta", in_a_new_process(load_state_dict, "meta", folder), 1.2),
            ]
    growth = ratio(optimiser_by_name(1000), optimiser_by_name(100))
    rows.append(("optimiser state by name: 1,000 layers / 100", growth, 15))
    rows.append(("rename: 40,000 siblings / 4,000", ratio(siblings(40000), siblings(4000)), 15))
    for label, value, target in rows:
        print(f"{label:48}{value:6.2f}" + (f"  (at most {target})" if target else ""))
    return int(any(target and value > target for _, value, target in rows))


if __name__ == "__main__":
    sys.exit(main())
