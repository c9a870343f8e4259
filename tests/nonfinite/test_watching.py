"""Watching works through wrappers, threads and the compiler, and always comes off."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules import module as module_globals

from modelkit import amp
from modelkit.amp._debug.nonfinite.trail import Origin
from tests.amp.models import Net, batch, run
from tests.marks import on_old_torch
from tests.nonfinite.helpers import BAD, F16, UPPER, Apply, failure, message, watch
from tests.replicas import run_replicated
from tests.wrapping import fsdp2


@on_old_torch(NotImplementedError)
def test_a_higher_order_op_is_taken_as_a_whole():
    def choose(x):
        return torch.cond(x.sum() > 0, torch.exp, torch.cos, (x,))

    assert watch(choose, torch.ones(2)).isfinite().all()
    assert "cond in float32 made inf" in message(choose, torch.full((2,), 1e3))
    assert amp.audit(Apply(choose), torch.ones(2)).upcasts == []


def test_a_compiled_model_still_compiles_afterwards():
    graphs = []
    model = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph)
    amp.audit(nn.Sequential(model), batch())
    with amp.find_nonfinite(model):
        model(batch())
    assert not graphs
    model(batch())
    assert len(graphs) == 1


@pytest.mark.usefixtures("process_group")
def test_the_tensors_inside_a_subclass_are_watched():
    x = distribute_tensor(torch.tensor([1e3]), init_device_mesh("cpu", (1,)))
    assert "exp in float32 made inf" in message(torch.exp, x)


def overflows(model, call):
    with pytest.raises(FloatingPointError, match=r"stem \(Conv2d\)"), amp.find_nonfinite(model):
        run(call, batch() * 1e6, dtype=F16)


def test_wrappers(wrap):
    model = wrap(Net())
    with amp.find_nonfinite(model):
        run(model, dtype=F16).float().mean().backward()
    overflows(model, model)


@pytest.mark.usefixtures("process_group")
def test_fsdp2():
    model = Net()
    for unit in *model.blocks, model:
        fsdp2(unit)
    with amp.find_nonfinite(model):
        run(model, dtype=F16).float().mean().backward()
    overflows(model, model)


def test_replicas(replica_device):
    def replicated(x):
        with torch.autocast(replica_device.type, F16):
            run_replicated(model, x.to(replica_device), device=replica_device)

    model = Net().to(replica_device)
    overflows(model, replicated)


def test_other_threads_are_watched_and_what_has_no_gradient_is_not():
    def work():
        with pytest.raises(FloatingPointError, match="the cast to float16") as caught:
            run(model, torch.full((2,), 1e6), dtype=F16)
        errors.append(caught.value)

    model, errors = nn.Linear(2, 2), []
    with amp.find_nonfinite(model):
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        assert nn.ReLU()(BAD).isnan().any()
    assert len(errors) == 1


@pytest.mark.parametrize("error", [FloatingPointError, KeyError, KeyboardInterrupt])
def test_it_always_comes_off(error):
    def fail(x):
        x / (error is not FloatingPointError)
        raise error

    with pytest.raises(error):
        watch(fail, torch.ones(1))
    assert not module_globals._global_forward_hooks
    assert not module_globals._global_forward_pre_hooks
    assert torch._C._len_torch_dispatch_stack() == 0
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        amp.find_nonfinite(fail)


@pytest.mark.parametrize("has_closure", [False, True])
def test_watching_goes_on_in_and_after_an_optimisers_step(has_closure):
    def closure():
        (loss := (model(torch.ones(2)) * scale).exp().sum()).backward()
        return loss

    def steps():
        for factor in 1, 1e3:
            scale.fill_(factor)
            optimiser.step(closure) if has_closure else (closure(), optimiser.step())

    model, scale = nn.Linear(2, 2), torch.ones(())
    nn.init.constant_(model.bias, 2)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    assert "exp in float32 made inf" in failure(model, steps)
    assert model.weight.isfinite().all()


def test_an_optimiser_that_raises_ends_nothing():
    def steps():
        with pytest.raises(RuntimeError, match="dense"):
            optimiser.step()
        model(BAD)

    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    optimiser = torch.optim.SparseAdam(model.parameters())
    assert "already held NaN" in failure(model, steps)
    with pytest.raises(RuntimeError, match="dense"), amp.find_nonfinite(model):
        optimiser.step()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_blocks_can_be_nested():
    first, second = nn.Linear(2, 2), Apply(lambda x: x / 0)
    with amp.find_nonfinite(first):
        assert "Apply: div" in failure(second, lambda: second(torch.ones(2)))
        optimiser = torch.optim.SGD(first.parameters())
        with amp.find_nonfinite(second):
            first(torch.ones(2)).sum().backward()
            optimiser.step()
        with pytest.raises(FloatingPointError, match="already held NaN"):
            first(BAD)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_long_block_remembers_no_more_than_a_short_one():
    def remembered():
        gc.collect()
        return sum(type(item) is Origin for item in gc.get_objects())

    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.masked_fill(UPPER, -torch.inf)))
    counts = []
    with amp.find_nonfinite(model):
        for _ in range(2):
            for _ in range(10):
                logits = model(torch.ones(4, 4))
                (logits.exp() * logits).nan_to_num().sum().backward()
            counts.append(remembered())
    assert 0 < counts[0] == counts[1]
