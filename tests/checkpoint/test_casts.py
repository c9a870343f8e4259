"""A value loads only into a dtype that can hold it."""

import itertools
import math

import pytest
import torch
from torch import nn

from modelkit import CheckpointError, load_state_dict
from tests.checkpoint.models import refused

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
NUMBERS = [0, 1, -1, 0.5, 200, -200, 2049, 65504, 1e6, -1e6, 2**63, 1e38, 1e300, math.inf]


def buffer(value, name="table"):
    module = nn.Module()
    module.register_buffer(name, value)
    return module


@pytest.mark.parametrize(("saved", "held"), itertools.permutations(INTEGERS + FLOATS, 2), ids=str)
def test_a_value_arrives_up_to_rounding_or_is_refused(saved, held):
    for number in NUMBERS:
        value = torch.tensor([number, 1], dtype=torch.float64).to(saved)
        exact, cast = value.tolist()[0], value.to(held).tolist()[0]
        is_rounded = saved in FLOATS and held in FLOATS and abs(exact) <= torch.finfo(held).max
        is_rounded |= (
            saved in FLOATS and held.itemsize > 1 and held in FLOATS and math.isfinite(cast)
        )
        model = buffer(torch.zeros(2, dtype=held))
        if cast == exact or is_rounded or (math.isnan(exact) and held in FLOATS):
            load_state_dict(model, {"table": value})
            assert repr(model.table.tolist()[0]) == repr(cast)
        else:
            with pytest.raises(CheckpointError, match="would misread"):
                load_state_dict(model, {"table": value})


@pytest.mark.parametrize(("key", "value"), [("running_var", 1e6), ("running_mean", -1e9)])
def test_running_statistics_that_overflow(key, value):
    source, model = nn.BatchNorm1d(1).state_dict(), nn.BatchNorm1d(1).half()
    source[key].fill_(value)
    with refused(model, f"{key} is torch.float32 in the source"):
        load_state_dict(model, source)
    assert load_state_dict(model, source, strict=False).mismatched_keys == [key]
    model.load_state_dict(source)
    assert model.state_dict()[key].isinf()


@pytest.mark.parametrize(
    ("name", "fill", "own"),
    [
        ("bias", -math.inf, 0),
        ("bias", -1e9, 0),
        ("bias", torch.finfo(torch.float32).min, 0),
        ("attn_mask", -1e5, 0),
        ("bias", -1e5, -1e5),
    ],
)
def test_a_mask_that_is_meant_to_be_infinite(name, fill, own):
    model = buffer(torch.full((3, 3), own).float().triu(1).half(), name)
    load_state_dict(model, {name: torch.full((3, 3), fill).triu(1)})
    assert torch.equal(model.state_dict()[name], torch.full((3, 3), -math.inf).triu(1).half())


@pytest.mark.parametrize(
    ("value", "held"),
    [
        (torch.tensor([1e300j], dtype=torch.complex128), torch.zeros(1, dtype=torch.complex64)),
        (torch.tensor([1e6]).to_sparse(), torch.zeros(1).half().to_sparse()),
        (torch.zeros(1, dtype=torch.uint8).view(torch.bits8), torch.zeros(1)),
    ],
)
def test_complex_sparse_and_packed_values(value, held):
    with pytest.raises(CheckpointError, match="would misread"):
        load_state_dict(buffer(held), {"table": value})
