import pytest
import torch
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    StateDictType,
)

from modelkit._modules import fsdp
from tests.wrapping import fsdp1, fsdp2

pytestmark = pytest.mark.usefixtures("process_group")


def test_fsdp2():
    layer = fsdp2(nn.Linear(2, 2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert fsdp.is_sharded(layer)
    assert (fsdp.sharded_dtype(layer), fsdp.sharded_device(layer).type) == (torch.bfloat16, "cpu")
    shard = layer.weight
    layer.unshard()
    assert layer.weight is not shard
    assert fsdp.shard_of(layer.weight, fsdp.fsdp2_groups(layer)) is shard


def test_fsdp1():
    layer = nn.Linear(2, 2)
    assert not fsdp.is_flattened(layer.weight)
    model = fsdp1(layer, mixed_precision=MixedPrecision(torch.bfloat16))
    assert (fsdp.sharded_dtype(model), fsdp.sharded_device(model).type) == (torch.bfloat16, "cpu")
    assert fsdp.is_flattened(layer.weight)
    assert not fsdp.has_partial_state_dict(model)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    assert fsdp.has_partial_state_dict(model)
