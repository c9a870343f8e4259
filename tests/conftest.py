import functools
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.precision import HALVES, cuda_rules
from tests.replicas import stub_device_copies
from tests.wrapping import NESTINGS, nest

# On import, bitsandbytes asks the model hub for an optional kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
# Each worker has one core. More threads, here or in a subprocess, would only take turns on it.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

CORE = [Path(__file__).parent / name for name in ("output", "modules", "tensors", "checkpoint")]


def is_core(path):
    return any(path.is_relative_to(folder) for folder in CORE)


def pytest_ignore_collect(collection_path, config):
    """Importing the other tests' frameworks would take longer than running the core's tests."""
    wants_core = re.fullmatch(r"core( and (not )?\w+)*", config.option.markexpr)
    if wants_core and collection_path.is_file() and not is_core(collection_path):
        return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_core(item.path):
            item.add_marker(pytest.mark.core)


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
