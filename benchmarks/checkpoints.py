"""Time and memory of `load_state_dict`, beside torch's loader and `from_pretrained`."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from torch import nn

from benchmarks.figures import Figure, finish
from modelkit import load_state_dict

ROUNDS = 5
SHARD = 250 * 10**6


def network(device: str = "cpu") -> nn.Module:
    """One GiB of float32 weights."""
    layers = (nn.Linear(2048, 2048, bias=False, device=device) for _ in range(64))
    return nn.Sequential(*layers)


def with_one_hook() -> nn.Module:
    model = network()
    model[0].register_load_state_dict_post_hook(lambda *_: None)
    return model


def with_torch(model: nn.Module, path: Path) -> None:
    model.load_state_dict(torch.load(path))


def with_safetensors(model: nn.Module, folder: Path) -> None:
    state = {}
    for path in folder.glob("*.safetensors"):
        state |= safetensors.torch.load_file(path)
    model.load_state_dict(state)


def mixtral() -> type:
    """Imported on first use, since most of the processes that measure a peak have no need of it."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.MixtralForCausalLM


def with_transformers(cls: type, folder: Path) -> None:
    cls.from_pretrained(folder)


def built_empty(cls: type, folder: Path) -> None:
    """The same job as `from_pretrained`'s, which builds the model too."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = cls(cls.config_class.from_pretrained(folder))
    load_state_dict(model, folder)


def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(seconds(first) / seconds(second) for _ in range(ROUNDS))


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(build: Callable[[], object], load: Callable[..., object], path: Path) -> float:
    if build is mixtral:
        # Importing a library is no part of a load.
        mixtral()
    before = resident("VmRSS")
    load(build(), path)
    return (resident("VmHWM") - before) / 2**30


def peak(*arguments: object) -> float:
    """The most GiB that the model and the load take in a new process, mapped files included."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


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


def half_ignored(layers: int) -> Callable[[], object]:
    model = nn.ModuleDict({f"layer{number}": nn.Linear(1, 1) for number in range(layers)})
    source = {key: value.clone() for key, value in model.state_dict().items()}
    ignore = [f"layer{n}" if n % 4 else f"layer{n}.*" for n in range(0, layers, 2)]
    return lambda: load_state_dict(model, source, ignore=ignore)


def beside_torch(folder: Path) -> Iterator[Figure]:
    model, peer = network(), "model.load_state_dict(torch.load(path))"
    paths = {name: folder / name for name in ("torch.save", "safetensors", "five shards")}
    torch.save(model.state_dict(), saved := paths["torch.save"])
    for name, size in ("safetensors", 2**31), ("five shards", SHARD):
        paths[name].mkdir()
        save_torch_state_dict(model.state_dict(), paths[name], max_shard_size=size)
    torchs_peak = peak(network, with_torch, saved)
    for name, path in paths.items():
        ours = partial(load_state_dict, model, path)
        yield Figure(f"{name}: time", ratio(ours, partial(with_torch, model, saved)), 1, peer)
        if path.is_dir():
            times = ratio(ours, partial(with_safetensors, model, path))
            yield Figure(f"{name}: time", times, 2.5, "safetensors' load_file, then torch's loader")
        gib = peak(network, load_state_dict, path)
        if name == "five shards":
            yield Figure(f"{name}: peak", gib / (1 + SHARD / 2**30), 1, "the model and one shard")
        else:
            yield Figure(f"{name}: peak", gib / torchs_peak, 1, peer)
        on_meta = peak(partial(network, "meta"), load_state_dict, path)
        yield Figure(f"{name}: peak, on meta", on_meta, 1.2, "the weights")
    # The user's hook may touch any layer, so the load also holds a snapshot of the model.
    hooked = peak(with_one_hook, load_state_dict, saved)
    yield Figure("torch.save: peak, with a hook on one layer", hooked / torchs_peak, 1, peer)


def beside_from_pretrained(folder: Path) -> str:
    """One GiB, nearly all of it in experts that have to be stacked. These have no target."""
    cls, sizes = mixtral(), {"hidden_size": 512, "intermediate_size": 1344, "vocab_size": 1024}
    config = cls.config_class(num_hidden_layers=8, num_local_experts=16, **sizes)
    cls(config).save_pretrained(folder, max_shard_size=SHARD)
    times = ratio(partial(built_empty, cls, folder), partial(with_transformers, cls, folder))
    ours, theirs = (peak(mixtral, load, folder) for load in (built_empty, with_transformers))
    return f"Mixtral in shards, over from_pretrained's: time {times:.2f}, peak {ours / theirs:.2f}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = list(beside_torch(Path(folder)))
    with tempfile.TemporaryDirectory() as folder:
        print(beside_from_pretrained(Path(folder)))
    for name, job, size in [
        ("optimiser state by name: 1,000 layers", optimiser_by_name, 1000),
        ("ignore: 500 of 1,000 layers", half_ignored, 1000),
        ("rename: 40,000 siblings", siblings, 40000),
    ]:
        figures.append(Figure(name, ratio(job(size), job(size // 10)), 15, "a tenth of the size"))
    finish(figures)


if __name__ == "__main__":
    main()
