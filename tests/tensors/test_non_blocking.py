"""A non-blocking copy to the CPU is filled later, so `move_to` must not read it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from modelkit import map_tensors, move_to, named_tensors
from tests.tensors.test_distributions import DISTRIBUTIONS
from tests.tensors.test_map_and_move import CONTAINERS
from tests.tensors.test_objects import graphs
from tests.tensors.test_transformers import cache_of, ids, tiny


class Stream(TorchFunctionMode):
    """Stands for a GPU, whose non-blocking copies hold zeros until `synchronize`."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not torch.Tensor.to or not any(
            v is True for v in (*args, *(kwargs or {}).values())
        ):
            return result
        self.copies.append((torch.zeros_like(result), result))
        return self.copies[-1][0]

    def synchronize(self):
        assert self.copies
        for target, source in self.copies:
            target.copy_(source)


def moved_late(data, dtype):
    with Stream() as stream:
        moved = move_to(data, "cpu", dtype=dtype, non_blocking=True)
    stream.synchronize()
    return moved


@pytest.mark.parametrize("dtype", [None, torch.float64])
@torch.no_grad()
def test_every_container_gets_its_values(dtype):
    x = torch.rand(4, 4) + 0.5
    data = [make(x) for make, *_ in CONTAINERS.values()] + [f(x) for f in DISTRIBUTIONS.values()]
    data += [graphs(), *(cache_of(tiny(kind)(ids()))[1] for kind in ("mistral", "mamba"))]
    for each in data:
        expected = move_to(each, "cpu", dtype=dtype)
        found = dict(named_tensors(moved_late(each, dtype)))
        torch.testing.assert_close(found, dict(named_tensors(expected)))


class Record:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        return Record(self.x.to(device, non_blocking=non_blocking))


def test_an_object_that_moves_itself_is_cast_first():
    moved = moved_late(Record(torch.ones(2)), torch.float16)
    assert (moved.x.tolist(), moved.x.dtype) == ([1, 1], torch.float16)


def test_float64_never_reaches_a_device_that_lacks_it():
    class NoFloat64(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not (getattr(result, "is_meta", False) and result.dtype is torch.float64)
            return result

    x = torch.ones(2).double()
    with NoFloat64():
        plain, record = move_to([x, Record(x)], "meta", dtype=torch.float32)
    assert plain.dtype == record.x.dtype == torch.float32


@pytest.mark.cuda
@torch.no_grad()
def test_from_a_gpu():
    cache = cache_of(tiny("mamba")(ids()))[1]
    on_gpu = map_tensors(torch.Tensor.cuda, cache)
    torch.cuda._sleep(10**8)
    moved = move_to(on_gpu, "cpu", non_blocking=True)
    torch.cuda.synchronize()
    torch.testing.assert_close(dict(named_tensors(moved)), dict(named_tensors(cache)))
