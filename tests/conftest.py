import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist

from tests.precision import HALVES, cuda_rules
from tests.replicas import stub_device_copies
from tests.wrapping import NESTINGS, nest

# On import, bitsandbytes asks the model hub for an optional kernel.
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _isolate():
    torch.manual_seed(0)
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def replica_device(request, monkeypatch):
    """A device on which DataParallel's functions run."""
    if request.param == "cpu":
        stub_device_copies(monkeypatch)
    return torch.device(request.param)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=NESTINGS)
def wrap(request, process_group):
    """Each wrapper, and several nestings of them."""
    return functools.partial(nest, request.param)


@pytest.fixture
def as_on_cuda():
    with cuda_rules():
        yield


@pytest.fixture(params=HALVES, ids=["float16", "bfloat16"])
def half(request):
    return request.param
