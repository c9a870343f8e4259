"""Time concatenate, move_to and gather against their peers, and on ten times the work."""

import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import UserDict
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import concatenate as accelerate_concatenate
from accelerate.utils import send_to_device
from diffusers.models.unets.unet_2d import UNet2DOutput
from monai.data import MetaTensor, list_data_collate
from tensordict import TensorDict
from transformers import BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

from benchmarks.figures import Figure, finish
from modelkit import ModelOutput, concatenate, gather, map_tensors, move_to, named_tensors, split

ROUNDS, BATCHES = 41, 1000
SPEED_TARGET = 0.9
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


def seconds(call, clock):
    start = clock()
    call()
    return clock() - start


def ratio(above, below, rounds=ROUNDS, clock=time.process_time):
    """Each round times both, so that a slow spell of the machine hits them alike."""
    gc.collect()
    gc.freeze()
    return statistics.median(seconds(above, clock) / seconds(below, clock) for _ in range(rounds))


def joining():
    """On small batches the peer is TensorDict, which checks sizes too. accelerate does not."""
    for name, make in KINDS.items():
        batches = [make() for _ in range(BATCHES)]
        peers = [TensorDict(dict(named_tensors(batch)), batch_size=[4]) for batch in batches]
        calls = functools.partial(torch.cat, peers), functools.partial(concatenate, batches)
        torch.testing.assert_close(dict(calls[0]()), dict(named_tensors(calls[1]())))
        if name in ("dict", "tuple", "modelkit output"):
            yield Figure(f"concatenate speed, {name}", ratio(*calls), 1, "TensorDict", True)
        else:  # The attributes of each such object are read and checked too.
            print(f"concatenate speed, {name}: {ratio(*calls):.2f} of TensorDict's")
    batches = [{"logits": torch.randn(32, 1000)} for _ in range(BATCHES)]
    calls = [functools.partial(f, batches) for f in (accelerate_concatenate, concatenate)]
    torch.testing.assert_close(*(call() for call in calls))
    yield Figure("concatenate speed, 32 by 1,000 logits", ratio(*calls), 0.95, "accelerate", True)


def moving():
    """To the meta device, so that each tensor does move, and no copy hides the time of the walk."""
    device = torch.device("meta")

    def timed(move, make):
        # BatchEncoding.to works in place, so each call needs a batch that has not been moved yet.
        batches = [make() for _ in range(100)]
        return seconds(
            lambda: [move(batch, device) and None for batch in batches], time.process_time
        )

    for name, make in KINDS.items():
        speed = statistics.median(
            timed(send_to_device, make) / timed(move_to, make) for _ in range(ROUNDS)
        )
        yield Figure(f"move_to speed, {name}", speed, SPEED_TARGET, "send_to_device", True)


def gathering():
    with tempfile.TemporaryDirectory() as folder:
        shared = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        command = [sys.executable, "-m", "benchmarks.tensors", folder]
        ranks = [
            subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank})
            for rank in "01"
        ]
        assert [rank.wait() for rank in ranks] == [0, 0]
        speeds = json.loads(Path(folder, "0.json").read_text())
    for name, speed in speeds.items():
        yield Figure(f"gather speed, {name}", speed, SPEED_TARGET, "gather_for_metrics", True)


def one_rank(folder):
    """Ranks wait for each other, so this takes the time on the clock."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    peer, speeds = Accelerator(cpu=True).gather_for_metrics, {}
    for name, rows in ("a batch", 4), ("an epoch", 10_000):
        logits, labels = torch.randn(rows, 100), torch.arange(rows)
        data = {"logits": logits, "labels": labels, "loss": logits[:, 0].clone()}
        calls = [functools.partial(f, data) for f in (peer, gather)]
        torch.testing.assert_close(*(call() for call in calls))
        speeds[name] = ratio(*calls, rounds=201, clock=time.perf_counter)
    (folder / f"{rank}.json").write_text(json.dumps(speeds))
    dist.destroy_process_group()


def named_batches(count):
    return [{"logits": x(), "loss": x().sum(), "file": list("abcd")} for _ in range(count)]


def scans(count):
    images = [MetaTensor(x(), meta={"name": str(index)}) for index in range(2 * count)]
    return [list_data_collate(images[start : start + 2]) for start in range(0, 2 * count, 2)]


def nested(depth):
    return functools.reduce(lambda inner, _: UserDict(inner=inner), range(depth), 0)


def without_loss(count):
    return concatenate(batch | {"loss": None} for batch in named_batches(count))


def many_fields(count):
    return [{f"field {index}": x() for index in range(count)} for _ in range(10)]


def detections(count):
    return {"y": torch.ones(count), "found": [{"boxes": x()} for _ in range(count)]}


def backward_through_parts(tensor):
    torch.stack([part.sum() for part in split(tensor, 4)]).sum().backward()


def growing():
    for name, function, make, size in [
        ("concatenate, batches", concatenate, named_batches, BATCHES),
        ("concatenate, MetaTensor batches", concatenate, scans, 100),
        ("split, parts", lambda batch: split(batch, 4), without_loss, 100),
        ("concatenate, fields", concatenate, many_fields, 100),
        ("split, fields", lambda batches: split(batches[0], 2), many_fields, 100),
        ("split, a list of detections", lambda batch: split(batch, 4), detections, 200),
        ("split, backward", backward_through_parts, needing_gradients, 50),
        ("map_tensors, nested UserDicts", functools.partial(map_tensors, torch.neg), nested, 30),
    ]:
        calls = [functools.partial(function, make(n)) for n in (10 * size, size)]
        yield Figure(name, ratio(*calls, rounds=15), GROWTH_TARGET, "a tenth of the work")


def needing_gradients(count):
    return torch.ones(4 * count, 64, requires_grad=True)


def main():
    finish([*joining(), *moving(), *gathering(), *growing()])


if __name__ == "__main__":
    torch.set_num_threads(1)
    one_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
