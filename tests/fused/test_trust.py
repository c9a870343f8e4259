"""A kernel that fails, or gives other values than torch, costs one warning and no wrong value."""

import copy
import functools
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from modelkit.amp._fused import launch, trust
from tests.fused.models import Net, batch, gradients, loss_of, ordinary_and_fused, run, step
from tests.fused.test_ordinary_path import assert_same
from tests.marks import mostly_slow, on_old_torch
from tests.precision import HALVES, distance

STAGES = "whole", "sums", "finish", "apply"
# Each kernel -> the position of a tensor that it writes.
WRITTEN = {f"forward_{stage}": 1 for stage in STAGES}
WRITTEN |= dict(zip((f"backward_{stage}" for stage in STAGES), (2, 3, 2, 2), strict=True))


@pytest.fixture
def restored(monkeypatch):
    monkeypatch.setattr(launch, "failure", None)


@pytest.fixture
def first_use(restored, monkeypatch):
    monkeypatch.setattr(trust, "_passes_check", functools.cache(trust._passes_check.__wrapped__))
    monkeypatch.setattr(launch, "_kernel", launch._kernel.__wrapped__)


@pytest.mark.parametrize(
    "missing", ["triton", pytest.param("C compiler", marks=on_old_torch(pytest.fail.Exception))]
)
def test_without_triton_or_a_compiler_there_is_one_warning(
    missing, first_use, as_on_cuda, monkeypatch, tmp_path
):
    monkeypatch.setattr(launch, "DEVICE_TYPE", "cpu")
    if missing == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "modelkit.amp._fused.kernels")
    else:
        from triton.runtime import build, jit

        def build_launcher(*args, **kwargs):
            build.compile_module_from_src("", "launcher")

        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.delenv("CC", raising=False)
        # On a GPU, Triton does this in the first launch.
        monkeypatch.setattr(jit.JITFunction, "run", build_launcher)

    def use(model):
        return torch.cat([run(model, batch("cpu"), dtype).float() for dtype in HALVES * 2])

    with pytest.warns(UserWarning, match=f"ordinary path.*{missing}") as caught:
        assert_same(Net(), use)
    assert len(caught) == 1


def test_a_full_gpu_is_not_taken_for_a_missing_compiler(first_use, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(launch, "_kernel", fail)
    with pytest.raises(torch.OutOfMemoryError):
        trust.is_trusted(torch.device("cpu"), torch.float16)
    assert launch.failure is None


@pytest.mark.parametrize("name", mostly_slow(WRITTEN, "forward_whole", "backward_whole"))
def test_a_kernel_that_is_a_little_wrong_is_never_used(name, device, first_use, monkeypatch):
    run_kernel = launch._run

    def wrong(kernel, plan, *arguments, **constants):
        run_kernel(kernel, plan, *arguments, **constants)
        if kernel == name:
            arguments[WRITTEN[name]].mul_(1.02)

    monkeypatch.setattr(launch, "_run", wrong)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="ordinary path.*differ from torch's"):
        assert not trust.is_trusted(device, torch.float16)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(Net().to(device), lambda model: step(model, batch(device)))


def test_the_check_launches_every_kernel_and_saves_nothing(launches, device, first_use):
    model, x = amp.optimize(Net().to(device), fused=True), batch(device, 1)
    output = run(lambda x: checkpoint(model, x, use_reentrant=False), x)
    assert launches.keys() == WRITTEN.keys()
    assert distance(gradients(model, loss_of(output)), step(model, x)) < 5e-3


@pytest.mark.parametrize(
    ("name", "is_checkpointed"),
    [
        *itertools.product(["forward_whole", "backward_whole"], [False, True]),
        ("forward_apply", False),
    ],
)
def test_a_kernel_that_fails_to_compile_later(name, is_checkpointed, device, restored, monkeypatch):
    """It fails at its second use, in the middle of a step."""
    find, uses = launch._kernel, []

    def failing(kernel):
        uses.append(kernel)
        if uses.count(name) == 2:
            raise RuntimeError("ptxas failed")
        return find(kernel)

    def slopes(model):
        call = (lambda x: checkpoint(model, x, use_reentrant=False)) if is_checkpointed else model
        return gradients(model, loss_of(run(call, x)))

    model, x = Net().to(device), batch(device, 1)
    ordinary, fused = ordinary_and_fused(model, recompute=True)
    expected = slopes(copy.deepcopy(fused))
    monkeypatch.setattr(launch, "_kernel", failing)
    with pytest.warns(UserWarning, match="ordinary path.*ptxas failed") as caught:
        first, count, second = slopes(fused), len(uses), slopes(fused)
    assert (len(caught), len(uses)) == (1, count)
    assert distance(first, expected) < 5e-3
    assert distance(second, expected) < 5e-3
    assert is_checkpointed or torch.equal(second, slopes(ordinary))
