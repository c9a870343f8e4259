"""Models whose weights are not on their modules."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from modelkit import CheckpointError, load_state_dict, state_dict
from tests.checkpoint.models import refused
from tests.modules.setups import SETUPS, WIDTH, folder, group_offload, net
from tests.wrapping import fsdp1, fsdp2

X = torch.randn(2, WIDTH)


def assert_refuses_both(model, match):
    with pytest.raises(CheckpointError, match=f"Cannot load into .*{match}"):
        load_state_dict(model, net().state_dict(), strict=False)
    with pytest.raises(CheckpointError, match=f"Cannot take the state dict of .*{match}"):
        state_dict(model)


@pytest.mark.parametrize("name", ["cpu_offload", "disk_offload", "device_map"])
def test_accelerate_offload(name):
    model = SETUPS[name].build()
    before = model(X)
    assert_refuses_both(model, "offloaded by accelerate.*load_checkpoint_and_dispatch")
    assert torch.equal(model(X), before)
    # torch saves no data, and reports a load that has no effect.
    assert model.state_dict()["1.weight"].is_meta
    assert model.load_state_dict(net().state_dict()) == ([], [])
    assert not torch.equal(model[:2](X), net()[:2](X))


def test_diffusers_disk_offload():
    group_offload("leaf_level", offload_to_disk_path=folder())(model := net())
    assert_refuses_both(model, "offloaded to disk by diffusers")


def test_block_level_disk_offload_marks_the_blocks_and_nothing_below_them():
    model = nn.ModuleDict({"blocks": nn.ModuleList([net()]), "head": net()})
    marks = [set(vars(part)) | set(vars(part.weight)) for part in [model.blocks[0][1]]]
    group_offload("block_level", offload_to_disk_path=folder())(model)
    for part in model, model.blocks, model.blocks[0]:
        assert_refuses_both(part, "offloaded to disk by diffusers")
    # The docs name this limit. If diffusers comes to leave a mark here, refuse by it.
    assert marks == [set(vars(part)) | set(vars(part.weight)) for part in [model.blocks[0][1]]]


@pytest.mark.cuda
def test_diffusers_streamed_offload():
    group_offload("leaf_level", "cuda:0", use_stream=True)(model := net())
    with refused(model, "keeps a copy of its own"):
        load_state_dict(model, net().state_dict())


def test_a_replica(replica_device):
    replica = nn.parallel.replicate(net().to(replica_device), [0, 0])[1]
    assert not replica.state_dict()
    assert_refuses_both(replica, "is a DataParallel replica")


def test_shards_as_the_source_and_the_advice(process_group):
    trained, model = net(), fsdp2(net())
    load_state_dict(model, trained.state_dict())
    assert torch.equal(model(X), trained(X))
    model.reshard()
    shards, plain = state_dict(model), net()
    with refused(plain, r"one rank's shard in the source: gather it with full_tensor\(\)"):
        load_state_dict(plain, shards)
    load_state_dict(plain, {key: shard.full_tensor() for key, shard in shards.items()})
    assert torch.equal(plain(X), trained(X))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_inside_of_fsdp1(use_orig_params, process_group):
    model = fsdp1(net(), use_orig_params=use_orig_params)
    for part in model.module, model.module[1]:
        assert_refuses_both(part, "Pass the outermost FSDP wrapper")


def test_fsdp1_set_to_one_ranks_state(process_group):
    model, config = fsdp1(net()), FullStateDictConfig(rank0_only=True)
    with (
        FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, config),
        refused(model, "not whole on every rank.*set_model_state_dict"),
    ):
        load_state_dict(model, net().state_dict())
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, (trained := net()).state_dict(), options=options)
    assert torch.equal(model(X), trained(X))
