"""Time concatenate against accelerate's, and against itself on ten times the work.

Exits with 1 if a target is missed.
"""

import functools
import gc
import platform
import statistics
import sys
import time
from collections import UserDict
from importlib.metadata import version

import torch
from accelerate.utils import concatenate as accelerate_concatenate
from diffusers.models.unets.unet_2d import UNet2DOutput
from monai.data import MetaTensor, list_data_collate
from transformers import BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

from modelkit import ModelOutput, concatenate, map_tensors, split

ROUNDS, BATCHES = 41, 1000
PEER_TARGET = 2
# Ten times the work takes 100 times as long in a quadratic algorithm. Caches explain a little.
GROWTH_TARGET = 20


class Out(ModelOutput):
    logits: torch.Tensor
    hidden_states: tuple | None = None
    loss: torch.Tensor | None = None


def x():
    return torch.randn(4, 8)


KINDS = {
    "dict": lambda: {"logits": x(), "labels": x(), "extra": {"mask": x()}},
    "tuple": lambda: (x(), x(), x()),
    "modelkit output": lambda: Out(logits=x(), hidden_states=(x(), x())),
    "transformers output": lambda: SequenceClassifierOutput(logits=x(), hidden_states=(x(), x())),
    "diffusers output": lambda: UNet2DOutput(sample=x()),
    "BatchEncoding": lambda: BatchEncoding({"input_ids": x(), "attention_mask": x()}),
}


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def ratio(above, below, rounds=ROUNDS):
    """Each round times both, so that a slow spell of the machine hits them alike."""
    gc.collect()
    gc.freeze()
    return statistics.median(seconds(above) / seconds(below) for _ in range(rounds))


def named_batches(count):
    return [{"logits": x(), "loss": x().sum(), "file": list("abcd")} for _ in range(count)]


def scans(count):
    images = [MetaTensor(x(), meta={"name": str(index)}) for index in range(2 * count)]
    return [list_data_collate(images[start : start + 2]) for start in range(0, 2 * count, 2)]


def nested(depth):
    return functools.reduce(lambda inner, _: UserDict(inner=inner), range(depth), 0)


def growth():
    """For each job, a call with ten times the work and a call with the usual amount."""
    for name, function, make, size in [
        ("concatenate, batches", concatenate, named_batches, BATCHES),
        ("concatenate, MetaTensor batches", concatenate, scans, 100),
        ("split, parts", lambda b: split(b, 4), lambda n: concatenate(without_loss(n)), 100),
        ("map_tensors, nested UserDicts", functools.partial(map_tensors, torch.neg), nested, 30),
    ]:
        yield name, *(functools.partial(function, make(n)) for n in (10 * size, size))


def without_loss(count):
    return [batch | {"loss": None} for batch in named_batches(count)]


def report(name, measured, target):
    print(f"{name:<32}{measured:6.2f}{'' if measured <= target else '  MISSED'}")
    return measured <= target


def main() -> int:
    torch.set_num_threads(1)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "accelerate"))
    print(f"Python {platform.python_version()} on {platform.machine()}, {packages}")
    print(f"\nconcatenate's time / accelerate's on {BATCHES} batches (at most {PEER_TARGET})")
    met = []
    for name, make in KINDS.items():
        batches = [make() for _ in range(BATCHES)]
        calls = [functools.partial(f, batches) for f in (concatenate, accelerate_concatenate)]
        torch.testing.assert_close(*(call() for call in calls))
        met.append(report(name, ratio(*calls), PEER_TARGET))
    print(f"\nTime for ten times the work (at most {GROWTH_TARGET})")
    met += [report(name, ratio(*calls, rounds=15), GROWTH_TARGET) for name, *calls in growth()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
