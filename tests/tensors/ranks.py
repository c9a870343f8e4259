"""One of three gloo ranks. It makes every check, and saves the outcome of each for test_gather."""

import itertools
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
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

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
    with pytest.raises(ValueError, match="in rank 0: 1 in id; 5 in grid") as caught:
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
        with pytest.raises(ValueError, match=r"float16 in rank 2, but torch\.float32 in rank 0"):
            gather(rows(1).half() if rank else rows(1), group=group)


@check
def options_that_differ_are_an_error_everywhere(rank):
    own = {"id": [rank], "x": rows(1, 1)}
    for odd in {"index": "id"}, {"pad": 0}, {"per_sample": iter(["id"])}, {"dims": {"x": 1}}:
        with pytest.raises(
            ValueError, match=rf"^{next(iter(odd))}= is .* on rank 1, but .* on rank 0"
        ):
            gather(own, **(odd if rank == 1 else {}))
    with pytest.raises(TypeError, match="dims must be a dict"):
        gather(own, dims=1 if rank == 2 else None)
    assert gather(own, pad=float("nan"))["id"] == [0, 1, 2]


@check
def what_samplers_repeat_is_dropped_even_if_the_outputs_differ(rank):
    def check_ids(ids, total):
        whole = gather({"id": ids, "noisy": torch.rand(len(ids)) + rank}, index="id")
        assert whole["id"] == list(range(total))

    for total in range(3, 14):
        for shuffle in False, True:
            check_ids(list(DistributedSampler(range(total), shuffle=shuffle)), total)
    for total, size in itertools.product(range(12, 25), (1, 2, 4)):
        for split_batches in False, True:
            batches = BatchSampler(range(total), size * 3 if split_batches else size, False)
            shard = BatchSamplerShard(batches, 3, rank, split_batches)
            check_ids(list(itertools.chain.from_iterable(shard)), total)


@check
def no_distinct_sample_is_dropped(rank):
    for ids in (
        [0, 1, 2],  # Each rank counts from 0.
        list(range(3 - rank)),
        list(range(1 + rank)),
        [["a", "b"], ["c", "d"], ["a", "e"]][rank],  # Two files share a name.
    ):
        with pytest.raises(ValueError, match=r"two samples that differ in y.* of rank [12]"):
            gather({"id": ids, "y": rows(len(ids)) * rank}, index="id")
    # With fewer samples than ranks, a rank has nothing but a repeat.
    ids = list(DistributedSampler(range(2)))
    with pytest.raises(ValueError, match="use fewer ranks"):
        gather({"id": ids, "y": rows(1) * rank}, index="id")
    pair, order = dist.new_group([0, 1]), list(DistributedSampler(range(2), 1, 0))
    assert rank == 2 or gather({"id": ids, "y": [rank]}, index="id", group=pair)["y"] == order
    assert gather({"id": ids, "y": torch.tensor(ids)}, index="id")["y"].tolist() == [0, 1]


@check
def a_device_in_the_data_becomes_this_ranks(rank):
    from transformers import DynamicCache

    cache = DynamicCache()
    cache.update(rows(1, 1, 2, 2), rows(1, 1, 2, 2), 0)
    cache.layers[0].device = torch.device("cpu", rank)  # As each rank has a GPU of its own.
    (layer,) = gather(cache).layers
    assert (len(layer.keys), layer.device) == (3, layer.keys.device)


@check
def the_peak_is_at_most_three_times_the_result(rank):
    def peak(own, index):
        with torch.profiler.profile(profile_memory=True) as profile:
            whole = gather(own, index=index)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        return max(itertools.accumulate(changes)) / (whole["x"].nbytes + whole["id"].nbytes)

    peaks = []
    for counts, index in itertools.product([(50, 50, 50), (140, 9, 1), (150, 0, 0)], [None, "id"]):
        ids = torch.arange(counts[rank]) + sum(counts[:rank])
        own = {"id": ids, "x": rows(len(ids), 1000)} if len(ids) else None
        # The profiler misses memory that one of gloo's threads happens to free.
        peaks.append(min(peak(own, index) for _ in range(3)))
    assert all(1 < each <= 3 for each in peaks), peaks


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
