"""Memory, time and error of a training step, for modelkit and for what people do without it.

Run as `python -m benchmarks.precision`. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from matplotlib import pyplot
from monai.networks.blocks import SABlock
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.figures import Figure, finish
from modelkit import amp, move_to
from modelkit.adapters import diffusers, monai
from modelkit.adapters.monai import _swin
from tests import workloads
from tests.precision import HALVES, cuda_rules, errors, simulated_peak, train_step, wake

Prepare = Callable[[nn.Module], nn.Module]
ROUNDS = 7
STOCK, OURS, LEAN = "stock autocast", "optimize", "optimize, recompute=True"
CHECKPOINTED = "checkpointed blocks"
TIME_TARGETS = {OURS: 1.0, LEAN: 1.15}
ERROR_TARGET = 1.5
# What someone would checkpoint in each of the workloads.
BLOCKS = {
    *("DiffusionUNetResnetBlock", "ResnetBlock2D", "BasicTransformerBlock", "ResBlock"),
    *("UnetBasicBlock", "UnetResBlock", "ResidualUnit", "SwinTransformerBlock"),
    *("DepthwiseSeparableConv", "InvertedResidual", "EdgeResidual", "Block"),
}


class Row(NamedTuple):
    peak: int
    seconds: float | None
    errors: list[float]
    """Of the output and of the gradients, in float16 and then in bfloat16."""


def cast_after_norms(model: nn.Module) -> nn.Module:
    def cast(module: nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
        return output.to(torch.get_autocast_dtype(output.device.type))

    for module in model.modules():
        if isinstance(module, (nn.GroupNorm, nn.LayerNorm)):
            module.register_forward_hook(cast)
    return model


def checkpoint_blocks(model: nn.Module) -> nn.Module:
    """With MONAI's fused attention, which someone who checkpoints would turn on too."""
    for module in model.modules():
        if isinstance(module, SABlock):
            module.use_flash_attention = True
        if type(module).__name__ in BLOCKS:
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return model


def optimize(model: nn.Module, recompute: bool = False) -> nn.Module:
    package = type(model).__module__.partition(".")[0]
    supplier = {"diffusers": diffusers, "monai": monai}.get(package, amp)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nothing to optimise without recompute")
        return supplier.optimize(model, recompute=recompute)


METHODS: dict[str, Prepare] = {
    "float32": lambda model: model,
    STOCK: lambda model: model,
    "cast after each norm": cast_after_norms,
    CHECKPOINTED: checkpoint_blocks,
    OURS: optimize,
    LEAN: functools.partial(optimize, recompute=True),
    "both": lambda model: checkpoint_blocks(optimize(model, recompute=True)),
}


def dtype_of(method: str) -> torch.dtype:
    return torch.float32 if method == "float32" else torch.float16


def on_gpu(workload: Callable, methods: dict[str, Prepare]) -> dict[str, tuple[int, float]]:
    """Each round times one step of every method, so that a slow spell hits them alike."""
    steps, peaks = {}, {}
    for name, prepare in methods.items():
        model, args = workload()
        model, args = prepare(model.cuda()), move_to(args, "cuda")
        steps[name] = functools.partial(train_step, model, args, dtype_of(name))
        for _ in range(3):
            model.zero_grad()
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            steps[name]()
        peaks[name] = torch.cuda.max_memory_allocated() - before
    times: dict[str, list[float]] = {name: [] for name in methods}
    for name in list(methods) * ROUNDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        steps[name]()
        torch.cuda.synchronize()
        times[name].append(time.perf_counter() - start)
    return {name: (peaks[name], statistics.median(times[name])) for name in methods}


def simulated_memory(workload: Callable, prepare: Prepare, dtype: torch.dtype) -> int:
    if workload not in workloads.JUDGED_BY_AUDIT:
        return simulated_peak(workload, prepare, dtype)
    model, args = workload()
    return sum(amp.audit(prepare(model), args, dtype=dtype, simulate="cuda").saved_bytes.values())


def measure(workload: Callable, methods: dict[str, Prepare], device: str) -> dict[str, Row]:
    if device == "cuda":
        costs = on_gpu(workload, methods)
    else:
        costs = {
            name: (simulated_memory(workload, prepare, dtype_of(name)), None)
            for name, prepare in methods.items()
        }
    torch.manual_seed(0)
    model, args = workload(small=device == "cpu")
    model, args = wake(model).to(device), move_to(args, device)
    rows = {}
    for name, prepare in methods.items():
        dtypes = [torch.float32] * 2 if name == "float32" else HALVES
        # A GPU's path, on which the CPU's substitute for the fused kernel computes the same.
        with mock.patch.object(_swin, "has_fused_kernel", return_value=True):
            found = [error for dtype in dtypes for error in errors(model, args, dtype, prepare)]
        rows[name] = Row(*costs[name], found)
    return rows


def show(workload: Callable, rows: dict[str, Row]) -> Iterator[Figure]:
    stock = rows[STOCK]
    memory_targets = dict(zip((OURS, LEAN), workloads.ALL_TARGETS[workload], strict=True))
    print(f"\n{workload.__name__:<26}   MiB  memory   time   float16 error  bfloat16 error")
    for name, row in rows.items():
        memory = row.peak / stock.peak
        duration = row.seconds and stock.seconds and row.seconds / stock.seconds
        ratios = [ours / theirs for ours, theirs in zip(row.errors, stock.errors, strict=True)]
        line = f"  {name:<24}{row.peak >> 20:>6}{memory:>8.2f}"
        line += f"{duration:>7.2f}" if duration else f"{'-':>7}"
        line += "".join(f"{f'{a:.2f} / {b:.2f}':>16}" for a, b in (ratios[:2], ratios[2:]))
        print(line, flush=True)
        if name in memory_targets:
            subject = f"{workload.__name__}, {name}"
            yield Figure(f"{subject}: memory", memory, memory_targets[name], STOCK)
            yield Figure(f"{subject}: error", max(ratios), ERROR_TARGET, STOCK)
            if duration:
                yield Figure(f"{subject}: time", duration, TIME_TARGETS[name], STOCK)


def draw(results: dict[str, dict[str, Row]], source: str, path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "modelkit", "font.size": 9})
    figure, grid = pyplot.subplots(4, 3, figsize=(9, 8), sharey=True, layout="tight")
    axes = grid.flatten()[: len(results)]
    for unused in grid.flatten()[len(results) :]:
        unused.remove()
    for axis, (title, rows) in zip(axes, results.items(), strict=True):
        sizes = [row.peak / 2**30 for row in rows.values()]
        colours = ["#1f6fb2" if name in (OURS, LEAN, "both") else "#b5b5b5" for name in rows]
        axis.bar_label(axis.barh(list(rows), sizes, color=colours), fmt="%.3g", padding=2)
        axis.set(title=title, xticks=[], xlim=(0, max(sizes) * 1.2))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
        axis.tick_params(length=0)
    axes[0].invert_yaxis()
    figure.suptitle(f"Peak GiB of a forward and backward pass, {source}")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="add torch.compile (needs a GPU)")
    parser.add_argument("--chart", type=Path, help="draw the memory figures into this file")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.compile and device == "cpu":
        parser.error("the memory of compiled code cannot be simulated: --compile needs a GPU")
    methods = METHODS | ({"torch.compile": torch.compile} if options.compile else {})
    source = "simulated" if device == "cpu" else f"on {torch.cuda.get_device_name()}"
    print(f"torch {torch.__version__}, {source}. Ratios are to stock autocast.")
    print("Errors are against float32, as output / gradients.")
    if device == "cpu":
        print("No GPU: memory is simulated, time is not measured, and errors are of small models.")
    results, figures = {}, []
    with cuda_rules() if device == "cpu" else contextlib.nullcontext():
        for workload in workloads.ALL_TARGETS:
            results[workload.__name__] = measure(workload, methods, device)
            figures += show(workload, results[workload.__name__])
    if options.chart:
        if device == "cpu":
            source += " (swin_unetr, efficientnet and vit: kept for backward)"
        draw(results, source, options.chart)
    finish(figures)


if __name__ == "__main__":
    main()
