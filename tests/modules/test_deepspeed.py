"""Real DeepSpeed engines on the CPU. DeepSpeed keeps its process group, so they share one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from modelkit import (
    CheckpointError,
    load_state_dict,
    module_device,
    module_dtype,
    named_parameters,
    state_dict,
    unwrap,
)
from tests.checkpoint.models import assert_same
from tests.wrapping import WRAPPERS, nest


@pytest.fixture(scope="module")
def deepspeed():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}.items():
            patch.setenv(name, str(value))
        patch.setenv("DS_ACCELERATOR", "cpu")
        import deepspeed

        # One rank has no use for this extension, which takes half a minute to build.
        patch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
        # ZeRO-3 replaces this function for good.
        patch.setattr(nn.functional, "linear", nn.functional.linear)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        deepspeed.init_distributed("gloo")
        yield deepspeed
        dist.destroy_process_group()


@pytest.fixture
def engine(deepspeed):
    def build(model, *, trains=False, **config):
        optimizer = torch.optim.AdamW(model.parameters()) if trains else None
        config = {"train_batch_size": 1, **config}
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    return build


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


@pytest.mark.parametrize("inner", ["compile", "checkpoint(monai)"])
@pytest.mark.slow
def test_unwrap_and_names(engine, inner):
    model = net()
    wrapped = WRAPPERS["registered"](engine(nest(inner, model)))
    assert unwrap(wrapped) is model
    assert list(named_parameters(wrapped, unwrap=True)) == list(model.named_parameters())
    assert_same(state_dict(wrapped), model.state_dict())


@pytest.mark.slow
def test_inference_engine(deepspeed):
    model, trained = net(), net()
    wrapped = deepspeed.init_inference(model, dtype=torch.bfloat16)
    assert unwrap(wrapped) is model
    assert module_dtype(wrapped) == torch.bfloat16
    load_state_dict(wrapped, trained.state_dict())
    assert_same(state_dict(wrapped), trained.bfloat16().state_dict())


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.slow
def test_dtype_and_device(engine, stage):
    model = engine(net(), trains=True, bf16={"enabled": True}, zero_optimization={"stage": stage})
    x = torch.ones(1, 2, dtype=module_dtype(model), device=module_device(model))
    assert model(x).dtype == x.dtype == torch.bfloat16


@pytest.mark.slow
def test_checkpoints_go_both_ways(engine):
    trained, model, plain = net(), engine(net(), trains=True), net()
    load_state_dict(model, trained.state_dict())
    load_state_dict(plain, model.state_dict())
    assert_same(plain.state_dict(), trained.state_dict())


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.slow
def test_an_optimiser_with_its_own_weights_would_undo_a_load(engine, stage):
    model = engine(net(), trains=True, bf16={"enabled": True}, zero_optimization={"stage": stage})
    before = copy.deepcopy(state_dict(model))
    source = {key: value + 100 for key, value in before.items()}
    # Without ZeRO, the optimiser leaves no mark on the model inside.
    for part in [model, model.module, model.module[0]] if stage else [model]:
        with pytest.raises(CheckpointError, match=r"Load before deepspeed\.initialize"):
            load_state_dict(part, source, strict=False)
    assert_same(state_dict(model), before)
    model.module.load_state_dict(source)
    model.backward(model(torch.ones(1, 2).bfloat16()).sum())
    model.step()
    assert model.module[0].weight.max() < 2


@pytest.mark.slow
def test_a_load_before_the_engine_is_built_lasts(engine):
    source = {key: value + 100 for key, value in net().state_dict().items()}
    load_state_dict(inner := net(), source)
    model = engine(inner, trains=True, bf16={"enabled": True}, zero_optimization={"stage": 1})
    model.backward(model(torch.ones(1, 2).bfloat16()).sum())
    model.step()
    assert inner[0].weight.min() > 98
    model.destroy()
    load_state_dict(inner, source := net().bfloat16().state_dict())
    assert_same(inner.state_dict(), source)


@pytest.mark.slow
def test_zero_3_is_refused(engine, deepspeed):
    model = engine(net(), trains=True, zero_optimization={"stage": 3})
    assert model.module.state_dict()["0.weight"].numel() == 0
    with pytest.raises(CheckpointError, match="sharded by DeepSpeed ZeRO-3"):
        state_dict(model)
    with pytest.raises(CheckpointError, match="sharded by DeepSpeed ZeRO-3"):
        load_state_dict(model.module, net().state_dict())
    with (
        deepspeed.zero.GatheredParameters(list(model.parameters())),
        pytest.raises(CheckpointError, match="would undo the load"),
    ):
        load_state_dict(model.module, net().state_dict())
