"""One of three gloo ranks. It makes every check, and saves the outcome of each for test_gather."""

import os
import random
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from modelkit import ModelOutput, concatenate, gather
from tests.samples import Net, Out, batch
from tests.tensors.batches import maker
from tests.tensors.helpers import advised, assert_same, rows

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def any_partition_gives_the_whole(rank):
    for seed in range(60):
        shared = random.Random(seed)
        make, total = maker(shared), shared.randint(1, 8)
        edges = [0, *sorted(shared.choices(range(total + 1), k=2)), total]
        own = range(edges[rank], edges[rank + 1])
        assert_same(gather(make(own) if own or seed % 2 else None), make(range(total)))
        repeated = [*range(total), 0, total - 1]
        shared.shuffle(repeated)
        assert_same(gather(make(repeated[rank::3]), index="id"), make(range(total)))


@check
def a_metric_equals_one_processs(rank):
    net = Net()
    data = [{"id": i, "x": x, "file": f"{i}.png"} for i, x in enumerate(batch(10))]

    def evaluate(sampler):
        loader = DataLoader(data, batch_size=1, sampler=sampler)
        return concatenate({**each, "out": net(each["x"])} for each in loader)

    own = evaluate(DistributedSampler(data))
    assert len(gather(own)["file"]) == 12
    for index in "id", "file":
        whole = gather(own, index=index)
        assert not whole["out"].loss.requires_grad
        assert_same(whole, evaluate(None))


@check
def the_options_of_concatenate(rank):
    own = {
        "labels": rows(1, rank + 1).long(),
        "state": rows(2, 1) * rank,
        "grid": rows(5),
        "boxes": [rows(rank, 4)],
        "loss": torch.tensor(rank),
        "time": torch.tensor(rank),
        "id": [2 - rank],
    }
    options = {"per_sample": ["boxes", "loss"], "dims": {"state": 1, "grid": None}}
    whole = gather(own, index="id", pad={"labels": -100}, **options)
    assert whole["labels"].tolist() == [[1, 1, 1], [1, 1, -100], [1, -100, -100]]
    assert (whole["state"].tolist(), len(whole["grid"])) == ([[2, 1, 0]] * 2, 5)
    assert [len(each) for each in whole["boxes"]] == whole["loss"].tolist() == [2, 1, 0]
    assert (whole["id"], whole["time"].tolist()) == ([0, 1, 2], [0, 1, 2])


@check
def tensors_of_any_dtype_and_strides(rank):
    def make(ids):
        x = torch.tensor(ids)[:, None].expand(-1, 3)
        dtypes = torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128
        return [*(x.to(dtype) for dtype in dtypes), (x * 1j).conj(), x.T.contiguous().T, x[:, :0]]

    assert_same(gather(make([rank])), make([0, 1, 2]))
    assert_same(gather(torch.nn.Parameter(rows(1))), rows(3))


@check
def fields_that_differ_are_an_error_everywhere(rank):
    for odd, message in [
        ({"x": rows(1), "y": rows(1)}, "y is None or missing in rank 0, but not in rank 2"),
        ({"x": rows(1).half()}, "x differs in its dtype: torch.float16 in rank 2"),
        ({"x": rows(1, 2)}, "x differs in its number of dimensions: 2 in rank 2"),
        ([rows(1)], "type list in rank 2, but dict in rank 0"),
        ({"x": rows(1).to_sparse()}, "rank 2 cannot be sent.*no plain dense tensor"),
        ({"x": threading.Lock()}, "rank 2 cannot be sent.*lock"),
    ]:
        with pytest.raises(ValueError, match=message):
            gather([{"x": rows(1)}, None, odd][rank])


@check
def a_constant_beside_an_index(rank):
    own = {"id": torch.tensor([rank]), "grid": rows(5)}
    with pytest.raises(ValueError, match="grid has 5 samples in rank 0, but id has 1") as caught:
        gather(own, index="id")
    assert len(gather(own, index="id", dims=advised(caught.value, "dims")[0])["grid"]) == 5


@check
def a_class_that_cannot_be_imported(rank):
    class Local(ModelOutput):
        x: torch.Tensor

    assert_same(gather(Local(rows(1))), Local(rows(3)))
    for other in None, {"x": rows(1)}:
        with pytest.raises(ValueError, match="Define it at the top level"):
            gather(Local(rows(1)) if rank else other)
    assert_same(gather(Out(rows(1)) if rank else None), Out(rows(2)))


@check
def no_samples_anywhere(rank):
    assert gather(None, index="id") is None


@check
def a_group_of_some_ranks(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            gather(["b"], group=group)
    else:
        assert gather(["abc"[rank]], group=group) == ["a", "c"]


def run(checks, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=1), world_size=size, rank=rank)
    outcomes = {}
    for name, function in checks.items():
        try:
            outcomes[name] = function(rank) or "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run(CHECKS, Path(sys.argv[1]))
