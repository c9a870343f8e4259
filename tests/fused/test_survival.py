"""A fused model can be copied, wrapped, sharded, audited and restored."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import parametrize

import modelkit
from modelkit import amp
from tests.amp.models import kept
from tests.fused.models import Net, batch, gradients, loss_of, reference_and_fused, run, step
from tests.marks import needs_simulation
from tests.precision import distance
from tests.replicas import run_replicated, stub_device_copies

STORED = Path(__file__).parent / "stored" / "fused.pt"


@pytest.fixture
def model(device, recompute):
    return amp.optimize(Net().to(device), fused=True, recompute=recompute)


def test_each_norm_is_one_launch_each_way(model, recompute, device, launches):
    step(model, batch(device, 1))
    rebuilds = {"forward_apply": 3} if recompute else {}
    assert launches == {"forward_whole": 3, "backward_whole": 3, **rebuilds}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(clone, model, device, launches):
    twin, x = clone(model), batch(device, 1)
    expected, counts = step(model, x), launches.copy()
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(step(twin, x), expected)
    assert launches == counts + counts


def test_a_stored_model_opens(device, launches):
    stored, x = torch.load(STORED, weights_only=False).to(device), batch(device, 1)
    output = run(stored, x)
    assert launches == {"forward_whole": 3}
    assert distance(output, amp.restore(stored)(x)) < 5e-3


@pytest.mark.parametrize("undo", [amp.restore, amp.optimize])
def test_restore_or_a_second_call_undoes_it(undo, device, launches):
    model, x = Net().to(device), batch(device)
    twin = amp.optimize(copy.deepcopy(model), fused=True, recompute=True)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert torch.equal(step(undo(twin), x), step(undo(model), x))
    assert [set(vars(m)) for m in twin.modules()] == [set(vars(m)) for m in model.modules()]
    assert not launches


def test_data_parallel(model, device, launches, monkeypatch):
    if device.type == "cpu":
        stub_device_copies(monkeypatch)
    x = batch(device)
    output = run(lambda x: run_replicated(model, x, device=device), x)
    assert launches == {"forward_whole": 6}
    assert distance(gradients(model, loss_of(output)), step(model, x)) < 3e-3


def test_threads(model, device):
    inputs = [batch(device, 1) + index for index in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: step(model, x), inputs))
    assert all(
        torch.equal(gradient, step(model, x)) for gradient, x in zip(found, inputs, strict=True)
    )


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("param_dtype", [None, torch.float16])
@pytest.mark.parametrize("units", [("known", "written"), ("known.0", "known.1", "written.norm")])
def test_fsdp2(units, param_dtype, model, device, launches):
    x = batch(device, 1)
    expected = step(copy.deepcopy(model).to(param_dtype), x)
    launches.clear()
    options = {"mesh": init_device_mesh(device.type, (1,)), "reshard_after_forward": True}
    for name in *units, "":
        fully_shard(
            model.get_submodule(name), mp_policy=MixedPrecisionPolicy(param_dtype), **options
        )
    loss_of(run(model, x)).backward()
    found = torch.cat([weight.grad.to_local().flatten() for weight in model.parameters()])
    assert launches["forward_whole"] == launches["backward_whole"] == 3
    assert distance(found, expected) < 3e-3


@pytest.mark.usefixtures("process_group")
def test_distributed_data_parallel(model, device):
    x = batch(device, 1)
    expected, wrapped = step(model, x), nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        loss_of(run(wrapped, x)).backward()
    assert distance(torch.cat([w.grad.flatten() for w in model.parameters()]), 2 * expected) < 1e-6


def test_saving_on_the_cpu(model, device):
    x = batch(device, 1).contiguous(memory_format=torch.channels_last)
    expected = step(model, x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.contiguous().cpu(), lambda t: t.to(device)
    ):
        loss = loss_of(run(model, x))
    assert distance(gradients(model, loss), expected) < 3e-3


def test_a_graph_that_is_retained(model, device):
    loss = loss_of(run(model, batch(device, 1)))
    first, second = (torch.autograd.grad(loss, model.stem.weight, retain_graph=True) for _ in "12")
    assert torch.equal(*first, *second)


def test_a_parametrised_norm(device, launches):
    model, x = Net().to(device), batch(device, 1)
    parametrize.register_parametrization(model.known[0], "weight", nn.Tanh())
    assert distance(*(step(candidate, x) for candidate in reference_and_fused(model))) < 3e-3
    assert launches["backward_whole"] == 3


def test_a_model_that_was_cast(model, device, launches):
    x = batch(device, 1)
    expected = run(model, x)
    assert distance(run(amp.cast(model, torch.float16, float32="known.0"), x), expected) < 5e-3
    assert launches["forward_whole"] == 3 + 2


def test_audit_counts_what_a_step_keeps(model, recompute, device):
    x = torch.randn(1, 2, 64, 64).to(device)
    weights = sum(2 * m.weight.numel() for m in model.modules() if isinstance(m, nn.Conv2d))
    report = amp.audit(model, x)
    output = 3 * 64 * 64 * 2
    # The meter also counts the output and autocast's copies of the weights.
    metered = kept(model, x, dtype=torch.float16, of=torch.float16)
    assert report.saved_bytes[torch.float16] == metered - output - weights
    channels = 2 + 4 + 4 + 2 + (0 if recompute else 4 + 4 + 2)
    assert report.saved_bytes[torch.float16] == channels * 64 * 64 * 2
    assert report.saved_bytes[torch.float32] == 4 * (4 + 4 + 2) * 4
    assert not report.upcasts


@needs_simulation
def test_a_simulated_audit_needs_no_kernel_and_agrees(recompute, interpreter):
    model, x = amp.optimize(Net(), fused=True, recompute=recompute), torch.randn(1, 2, 32, 32)
    assert amp.audit(model, x, simulate="cuda").saved_bytes == amp.audit(model, x).saved_bytes


def test_audits_advice_keeps_the_option(device, launches):
    model, x = amp.optimize(Net().to(device), fused=True), torch.randn(1, 2, 32, 32).to(device)
    before = amp.audit(model, x)
    eval(before.advice, {"modelkit": modelkit, "model": model})
    launches.clear()
    after = amp.audit(model, x)
    assert launches == {"forward_whole": 3}
    assert after.saved_bytes[torch.float16] < before.saved_bytes[torch.float16]
    assert after.advice is None


def test_find_nonfinite_sees_a_kernel_overflow(model, device):
    x = batch(device, 1)
    with amp.find_nonfinite(model):
        step(model, x)
    model.written.norm.weight.data.fill_(6e4)
    with (
        pytest.raises(FloatingPointError, match=r"written\.norm \(GroupNorm\)"),
        amp.find_nonfinite(model),
    ):
        run(model, x)
