import contextlib

import pytest
import torch

from modelkit.amp._fused import plan, trust
from tests.fused import triton_stand_ins
from tests.precision import HALVES, cuda_rules


@pytest.fixture
def stand_ins():
    if not triton_stand_ins.IS_SUPPORTED:
        pytest.xfail("needs a Triton whose interpreter undoes its changes to triton.language")
    return triton_stand_ins


@pytest.fixture
def interpreter(stand_ins):
    with stand_ins.interpreted(), cuda_rules():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Where the kernels run: on a GPU, or in Triton's interpreter."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    device = torch.empty(0, device=request.param).device
    assert all(trust.is_trusted(device, dtype) for dtype in HALVES)
    # cuDNN may otherwise choose convolutions whose results differ from run to run.
    flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with flags if device.type == "cuda" else contextlib.nullcontext():
        yield device


@pytest.fixture
def launches(device):
    with triton_stand_ins.counting() as counts:
        yield counts


@pytest.fixture(params=["one kernel", "three kernels"])
def kernels(request, monkeypatch):
    """The second case sends small tensors the way of large ones."""
    if request.param == "three kernels":
        monkeypatch.setattr(plan, "SMALL_GROUP", 0)
    plan.plan_for.cache_clear()
    yield request.param
    plan.plan_for.cache_clear()


@pytest.fixture(params=[False, True], ids=["kept", "recomputed"])
def recompute(request):
    return request.param
