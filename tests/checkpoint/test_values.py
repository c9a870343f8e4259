"""What arrives in the model, and what stays as it was."""

import copy
from collections import OrderedDict

import diffusers
import pytest
import torch
import torchao.quantization as ao
import transformers
from monai.networks.nets import SegResNet
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict, state_dict
from tests.checkpoint.models import Counter, Model, assert_same, linears, refused, snapshot
from tests.modules import setups
from tests.wrapping import data_parallel


def test_parameters_keep_their_identity_and_dtype():
    model, source = linears("a").bfloat16(), linears("a").state_dict()
    # This marks the source's metadata, so that torch would assign in every later load too.
    linears("a").load_state_dict(source, assign=True)
    weight = model.a.weight
    load_state_dict(model, source)
    assert model.a.weight is weight
    assert torch.equal(weight, source["a.weight"].bfloat16())


def test_the_source_is_not_changed_or_kept():
    class Rescales(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state[f"{prefix}weight"].mul_(2)
            metadata["seen"] = True
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def build():
        return data_parallel(nn.Sequential(Rescales(2, 2), Counter()))

    source, model = build().state_dict(), build()
    before = copy.deepcopy(source)
    load_state_dict(model, source)
    model.module[1].seen["steps"] += 1
    assert_same(source, before)
    assert source._metadata == before._metadata
    assert torch.equal(model.module[0].weight, 2 * before["module.0.weight"])


def test_a_model_can_swap_its_own_layers():
    model = linears("a", "b")
    before = snapshot(model)
    load_state_dict(model, model.state_dict(), rename={"a": "b", "b": "a"})
    assert torch.equal(model.a.weight, before["b.weight"])
    assert torch.equal(model.b.weight, before["a.weight"])


def test_each_module_is_told_the_version_that_was_saved(wrap):
    class Reader(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            versions.append(metadata.get("version"))
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    class Old(nn.Linear):
        _version = 5

    versions = []
    source = wrap(nn.ModuleDict({"old": Old(2, 2)})).state_dict()
    load_state_dict(wrap(nn.ModuleDict({"new": Reader(2, 2)})), source, rename={"old": "new"})
    assert versions == [5]


def test_batch_norm_from_before_it_counted_batches():
    model, source = nn.BatchNorm1d(2), snapshot(nn.BatchNorm1d(2))
    del source["num_batches_tracked"]
    with refused(model, "num_batches_tracked"):
        load_state_dict(model, source)
    source["weight"].fill_(3)
    assert load_state_dict(model, OrderedDict(source)) == LoadReport()
    assert model.weight.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, CheckpointError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failure_halfway_puts_everything_back(raised, seen):
    class Fails(Counter):
        def set_extra_state(self, state):
            raise raised("halfway")

    def build():
        return nn.Sequential(Model(), Fails(), Model())

    with refused(model := build(), "halfway", seen):
        load_state_dict(model, build().state_dict())


def tied():
    model = linears("a", "b")
    model.b.weight = model.a.weight
    return model


def test_one_name_of_a_tied_weight_is_enough():
    source, model = snapshot(trained := tied()), tied()
    del source["a.weight"]
    assert load_state_dict(model, source) == LoadReport()
    assert_same(model.state_dict(), trained.state_dict())
    assert model.a.weight is model.b.weight


def test_equal_copies_of_a_tied_weight_load():
    source = {key: value.clone() for key, value in tied().state_dict().items()}
    load_state_dict(model := tied(), source)
    assert_same(model.state_dict(), source)


def test_two_values_for_a_tied_weight_collide():
    source, model = linears("a", "b").state_dict(), tied()
    with refused(model, r"a\.weight from a\.weight and b\.weight") as caught:
        load_state_dict(model, source)
    assert caught.value.report.colliding_keys == ["a.weight", "b.weight"]
    # torch drops the first without a word.
    model.load_state_dict(source)
    assert not torch.equal(model.a.weight, source["a.weight"])


def holding(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor, requires_grad=False)
    return module


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([0.5]), torch.int8),
        (torch.tensor([300]), torch.uint8),
        (torch.tensor([3], dtype=torch.int8), torch.float32),
        (torch.tensor([1e6]), torch.float16),
        (torch.tensor([1j]), torch.float32),
    ],
)
def test_a_cast_that_would_misread_the_values_is_a_mismatch(value, dtype):
    with refused(model := holding(torch.ones(1, dtype=dtype)), f"{dtype} would misread"):
        load_state_dict(model, {"weight": value})
    assert model.load_state_dict({"weight": value}) == ([], [])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([0.1, -torch.inf]), torch.float16),
        (torch.tensor([3.0, 4.0]), torch.int64),
        (torch.tensor([3, 4]), torch.float32),
        (torch.tensor([0.5, 2]).to(torch.float8_e4m3fn), torch.bfloat16),
    ],
)
def test_rounding_is_no_mismatch(value, dtype):
    load_state_dict(model := holding(torch.ones(2, dtype=dtype)), {"weight": value})
    assert torch.equal(model.weight, value.to(dtype))


@pytest.mark.parametrize(
    ("value", "match"),
    [([1.0], "is a list in the source"), (torch.ones(1, device="meta"), "has no data")],
)
def test_a_value_that_holds_no_weights(value, match):
    with refused(model := holding(torch.ones(1)), match):
        load_state_dict(model, {"weight": value})


def test_a_lazy_model_takes_the_sources_shapes():
    source = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).state_dict()
    load_state_dict(model := nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), source)
    assert_same(model.state_dict(), source)


def gpt2():
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def torchao_int8():
    ao.quantize_(model := setups.net(), ao.Int8WeightOnlyConfig())
    return model


def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(setups.linear())


FEATURES, IMAGE = torch.randn(2, setups.WIDTH), torch.randn(1, 3, 8, 8)
REAL = {
    "diffusers": (setups.unet, lambda model: model(IMAGE, 1).sample),
    "monai": (lambda: SegResNet(2, in_channels=3), lambda model: model(IMAGE)),
    "transformers": (gpt2, lambda model: model(torch.tensor([[1, 2]])).logits),
    "peft": (lambda: setups.with_lora(setups.net()), None),
    "quantize_dynamic": (setups.dynamic, None),
    "quantize_dynamic_lstm": (
        setups.SETUPS["quantize_dynamic_lstm"].build,
        lambda model: model(FEATURES[None])[0],
    ),
    "torchao": (torchao_int8, None),
    "layerwise": (setups.SETUPS["layerwise_hf"].build, lambda model: model(FEATURES.bfloat16())),
    "group_offload": (setups.SETUPS["group_offload_leaf_level"].build, None),
    "whole_model_offload": (setups.SETUPS["offload_whole_model"].build, None),
    "spectral_norm": (spectral_norm, None),
    "scripted": (lambda: torch.jit.script(setups.net()), None),
    "exported": (lambda: setups.exported(setups.net(), torch.float32).module(), None),
}


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_reproduces_the_saved_ones_output(name):
    build, run = REAL[name]
    run = run or (lambda model: model(FEATURES))
    trained, model = build(), build()
    if name != "exported":
        trained.eval(), model.eval()
    with torch.no_grad():
        assert not torch.equal(run(model), run(trained))
        assert load_state_dict(model, state_dict(data_parallel(trained))) == LoadReport()
        assert torch.equal(run(model), run(trained))


def test_bitsandbytes_8bit():
    trained, model, x = setups.eight_bit(), setups.eight_bit(), FEATURES.bfloat16()
    load_state_dict(model, state_dict(trained))
    assert torch.equal(model(x), trained(x))
    # It can load only until its first run.
    with refused(model, "its weights were put back"):
        load_state_dict(model, setups.eight_bit().state_dict())


def test_a_model_that_cannot_load_its_own_keys_is_put_back():
    with refused(model := setups.four_bit(), "load the weights before quantising"):
        load_state_dict(model, setups.four_bit().state_dict())


def test_files_that_the_frameworks_write(tmp_path):
    for build, name in (gpt2, "model"), (setups.unet, diffusers.utils.WEIGHTS_NAME[:-4]):
        trained, model = build(), build()
        trained.save_pretrained(tmp_path)
        load_state_dict(model, tmp_path / f"{name}.safetensors")
        assert_same(model.state_dict(), trained.state_dict())
