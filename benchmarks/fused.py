"""What `fused=True` costs and saves on the nine workloads.

Run as `python -m benchmarks.fused [workload ...]`. With a GPU it times full-size training steps
beside stock autocast, block checkpointing and `torch.compile`. Without one it counts launches and
compilations, simulates memory, and times the host. Exits with 1 if a target is missed.
"""

import argparse
import copy
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.figures import Figure, finish
from benchmarks.precision import (
    ERROR_TARGET,
    STOCK,
    Prepare,
    checkpoint_blocks,
    on_gpu,
    optimize,
    simulated_memory,
)
from modelkit import move_to
from modelkit.adapters import diffusers, monai
from modelkit.amp._fused import launch, plan
from tests import workloads
from tests.fused.triton_stand_ins import counting, not_run
from tests.precision import HALVES, Meter, cuda_rules, errors, train_step, wake

# Wall time as a share of stock autocast's, with recompute, in the better layout.
TIME_TARGETS = {"segresnet": 0.45, "dynunet": 0.60, "monai_unet": 0.75, "sd_vae": 0.80}
TIME_TARGETS |= dict.fromkeys(["monai_3d", "monai_2d", "diffusers_2d", "swin_unetr"], 0.90)
TIME_TARGETS |= {"sd_unet": 1.0}
MEMORY_MARGIN = 0.05
"""How much more than `recompute` alone it may take, as a share of stock autocast's."""
FIRST_STEP_SECONDS = 15
ROUNDS = 21


def fuse(model: nn.Module, recompute: bool = True) -> nn.Module:
    adapter = diffusers if type(model).__module__.startswith("diffusers") else monai
    return adapter.optimize(model, fused=True, recompute=recompute)


def channels_last(model: nn.Module) -> nn.Module:
    is_3d = any(weight.dim() == 5 for weight in model.parameters())
    layout = torch.channels_last_3d if is_3d else torch.channels_last
    # model.to(memory_format=layout), which cannot swap fake weights.
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() == 4 + is_3d:
                setattr(module, name, nn.Parameter(weight.detach().to(memory_format=layout)))
    return model


LEAN, FUSED, LAST = "recompute", "fused, recompute", "fused, recompute, channels-last"
METHODS: dict[str, Prepare] = {
    STOCK: lambda model: model,
    "stock, channels-last": channels_last,
    "checkpointed blocks": checkpoint_blocks,
    "torch.compile": torch.compile,
    LEAN: functools.partial(optimize, recompute=True),
    "fused": functools.partial(fuse, recompute=False),
    FUSED: fuse,
    LAST: lambda model: fuse(channels_last(model)),
}


def first_step(name: str, method: str) -> float:
    """Seconds, in a new process and with nothing in Triton's cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        model, args = getattr(workloads, name)()
        model, args = model.cuda(), move_to(args, "cuda")
        # Loading CUDA's own libraries is no cost of ours.
        train_step(model, args, torch.float16)
        model = METHODS[method](model)
        torch.cuda.synchronize()
        start = time.perf_counter()
        train_step(model, args, torch.float16)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def with_a_gpu(name: str) -> list[Figure]:
    workload = getattr(workloads, name)
    torch.compiler.reset()
    costs = on_gpu(workload, METHODS)
    peak, seconds = costs[STOCK]
    print(f"\n{name:<34}   MiB      ms  memory    time")
    for method, (size, took) in costs.items():
        line = f"  {method:<32}{size >> 20:>6}{took * 1000:>8.1f}"
        print(f"{line}{size / peak:>8.2f}{took / seconds:>8.2f}")
    best = min((FUSED, LAST), key=lambda method: costs[method][1])

    torch.manual_seed(0)
    model, args = workload()
    model, args = wake(model).cuda(), move_to(args, "cuda")
    error = max(
        ours / theirs
        for dtype in HALVES
        for ours, theirs in zip(
            errors(model, args, dtype, METHODS[best]), errors(model, args, dtype), strict=True
        )
    )
    del model, args
    torch.cuda.empty_cache()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        first = pool.apply(first_step, (name, best))

    memory = (costs[best][0] - costs[LEAN][0]) / peak
    return [
        Figure(f"{name}, fused: time", costs[best][1] / seconds, TIME_TARGETS[name], STOCK),
        Figure(f"{name}, fused: memory beyond recompute's", memory, MEMORY_MARGIN, STOCK),
        Figure(f"{name}, fused: error", error, ERROR_TARGET, STOCK),
        Figure(f"{name}, fused: first step", first, FIRST_STEP_SECONDS, "seconds"),
    ]


class Launches(Meter):
    """Also counts the ops that launch a kernel, and sends ours through Triton's launcher."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: Counter[str] = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "modelkit":
            with _disable_current_modes():
                getattr(launch, name.removeprefix("fused_"))(*map(_on_meta, args))
        elif func.namespace == "aten" and not (func.is_view or "empty" in name or "view" in name):
            self.ops[name] += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def _on_meta(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def simulate(workload: Callable, method: str) -> tuple[int, int, int, dict]:
    """Of a full-size step: its bytes, torch's ops, our launches, and the kernels to compile."""
    faking, by_audit = (
        FakeTensorMode(allow_non_fake_inputs=True),
        workload in workloads.JUDGED_BY_AUDIT,
    )
    if by_audit:
        # Its constructor reads a tensor's values, so it cannot be built from fake ones.
        real = workload()
        with FakeCopyMode(faking):
            copied = copy.deepcopy(real)
    with cuda_rules(), not_run() as wanted, counting() as ours, faking:
        model, args = copied if by_audit else workload()
        model = METHODS[method](model)
        with Launches() as meter:
            train_step(model, args, torch.float16)
    size = simulated_memory(workload, METHODS[method], torch.float16) if by_audit else meter.peak
    return size, meter.ops.total(), ours.total(), wanted


_compile_seconds: dict[object, float] = {}


def compile_seconds(wanted: dict) -> float:
    """The processor's time for sm90, the assembler's included."""
    for key in wanted.keys() - _compile_seconds.keys():
        start = sum(os.times()[:4])
        wanted[key]()
        _compile_seconds[key] = sum(os.times()[:4]) - start
    return sum(_compile_seconds[key] for key in wanted)


def host_ratios(workload: Callable) -> list[float]:
    """Of a tiny step to stock autocast's: `recompute`, and fused with one kernel and with three.

    Our launches go as far as the call of the driver. Stock autocast runs by the CPU's own rules,
    which cast less than CUDA's, but does its norms' arithmetic, which a GPU would take over.
    """
    model, args = workload(small=True)
    args = [arg[:1] for arg in args]
    models = [METHODS[method](copy.deepcopy(model)) for method in (STOCK, LEAN, FUSED, FUSED)]
    as_if_large = functools.cache(lambda *args: plan.plan_for(*args)._replace(whole=None))
    times: list[list[float]] = [[] for _ in models]
    with not_run():
        for index in list(range(len(models))) * (ROUNDS + 2):
            models[index].zero_grad()
            with mock.patch.object(
                launch, "plan_for", as_if_large if index == 3 else plan.plan_for
            ):
                start = time.process_time()
                train_step(models[index], args, torch.bfloat16)
                times[index].append(time.process_time() - start)
    stock, *others = (seconds[2:] for seconds in times)
    return [statistics.median(a / b for a, b in zip(ours, stock, strict=True)) for ours in others]


def without_a_gpu(name: str) -> list[Figure]:
    workload = getattr(workloads, name)
    results = {method: simulate(workload, method) for method in (STOCK, LEAN, FUSED, LAST)}
    print(f"\n{name:<34}memory  torch ops  Triton launches  kernels  compiling, s")
    for method, (peak, ops, launches, wanted) in results.items():
        line = f"  {method:<32}{peak / results[STOCK][0]:>6.2f}{ops:>11}"
        if wanted:
            line += f"{launches:>17}{len(wanted):>9}{compile_seconds(wanted):>14.1f}"
        print(line)
    least = min(results[FUSED][0], results[LAST][0])
    memory = (least - results[LEAN][0]) / results[STOCK][0]
    lean, one, three = host_ratios(workload)
    print(f"  host time: recompute {lean:.2f}, fused {one:.2f}, as if large {three:.2f}")
    return [Figure(f"{name}, fused: memory beyond recompute's", memory, MEMORY_MARGIN, STOCK)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(TIME_TARGETS)}")
    names = parser.parse_args().workloads or [workload.__name__ for workload in workloads.TARGETS]
    if unknown := set(names) - TIME_TARGETS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    if torch.cuda.is_available():
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}, float16.")
        figures = [figure for name in names for figure in with_a_gpu(name)]
    else:
        print(f"torch {torch.__version__}, no GPU: no kernel runs, and no step's time is known.")
        print("Memory is simulated. It and the host's time are ratios to stock autocast's.")
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TRITON_CACHE_DIR"] = cache
            figures = [figure for name in names for figure in without_a_gpu(name)]
    finish(figures)


if __name__ == "__main__":
    main()
