"""Checkpoints as training scripts and torch's own layers write them."""

import json
import pkgutil
import re

import accelerate
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from diffusers.training_utils import EMAModel
from torch import nn
from torch.ao import quantization

from modelkit import CheckpointError, LoadReport, load_state_dict
from tests.checkpoint.models import Counter, advised, assert_same, linears, refused, shaken
from tests.checkpoint.test_folders import TEXT, TOKENS, choices
from tests.wrapping import data_parallel


@pytest.mark.parametrize(
    ("name", "rival"),
    [
        ("model.safetensors", "ema.safetensors"),
        ("model.safetensors", "model.best.safetensors"),
        ("model.safetensors", "best/model.safetensors"),
        ("model.safetensors", "pytorch_model.bin"),
        ("init.pt", "best.tar"),
        ("init.pt", "epoch-10-of-10.pt"),
        ("init.pt", "weights"),
        ("init.pt", "optimizer_and_model.pt"),
        ("init.pt", "a/b/c/d/e/last.pt"),
    ],
)
@pytest.mark.parametrize("config", [None, '{"model_type": "mine"}'])
def test_a_folder_with_two_checkpoints_and_the_advice(name, rival, config, tmp_path):
    saved = {tmp_path / each: linears("a").state_dict() for each in (name, rival)}
    for path, state in saved.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    if config:
        (tmp_path / "config.json").write_text(config)
    with refused(model := linears("a"), "holds several checkpoints. Pass one of") as caught:
        load_state_dict(model, tmp_path)
    assert set(choices(caught.value)) == saved.keys()
    for path, state in saved.items():
        load_state_dict(model, path)
        assert_same(model.state_dict(), state)


def test_links_and_other_files_are_no_second_checkpoint(tmp_path):
    torch.save(saved := linears("a").state_dict(), tmp_path / "epoch3.pt")
    (tmp_path / "last.pt").symlink_to("epoch3.pt")
    (tmp_path / "latest").symlink_to(".")
    np.savez(tmp_path / "losses.npz", np.ones(3))
    (tmp_path / "empty.log").touch()
    load_state_dict(model := linears("a"), tmp_path)
    assert_same(model.state_dict(), saved)


def test_a_folder_that_timm_saved_in_two_formats(tmp_path):
    saved, model = (timm.create_model("test_resnet") for _ in range(2))
    timm.models._hub.save_for_hf(saved, tmp_path, safe_serialization="both")
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".bin", ".safetensors"}
    load_state_dict(model, tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("select", [None, "ema"])
def test_the_state_of_an_ema_model_and_the_advice(select, tmp_path):
    saved, model = linears("a"), linears("a")
    state = EMAModel(saved.parameters()).state_dict()
    torch.save({"step": 1, "ema": state}, path := tmp_path / "ema.pt")
    with refused(model, r"EMAModel\(model\.parameters\(\)\).*ema\.copy_to\(model\.parameters"):
        load_state_dict(model, path, select=select)
    ema = EMAModel(model.parameters())
    ema.load_state_dict(torch.load(path)["ema"])
    ema.copy_to(model.parameters())
    assert_same(model.state_dict(), saved.state_dict())


def test_shards_of_any_name_are_no_rivals_to_their_index(tmp_path):
    saved = linears("a").state_dict()
    for key, value in saved.items():
        torch.save({key: value}, tmp_path / f"{key}.bin")
    index = {"weight_map": {key: f"{key}.bin" for key in saved}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    load_state_dict(model := linears("a"), tmp_path)
    assert_same(model.state_dict(), saved)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index)[:-1] + ",}")
    with refused(model, r"index\.json: it is not valid JSON"):
        load_state_dict(model, tmp_path)


def test_accelerates_folder(tmp_path):
    accelerator, saved = accelerate.Accelerator(cpu=True), linears("a")
    optimiser = torch.optim.Adam(saved.parameters())
    accelerator.prepare(saved, optimiser, torch.optim.lr_scheduler.StepLR(optimiser, 1))
    accelerator.save_state(tmp_path)
    accelerate.state.AcceleratorState._reset_state(True)
    load_state_dict(model := linears("a"), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


def test_one_shard_and_the_advice(tmp_path):
    saved, model = (transformers.BertModel(transformers.BertConfig(**TEXT)) for _ in range(2))
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    with refused(model, "one shard of several") as caught:
        load_state_dict(model, next(tmp_path.glob("*00001-of*")))
    assert "strict=False" not in str(caught.value)
    load_state_dict(model, re.search(r"Pass (.*)\.$", str(caught.value))[1])
    assert_same(model.state_dict(), saved.state_dict())


def test_a_tie_that_the_source_lacks_and_the_advice():
    saved, model = linears("a", "b").state_dict(), linears("a", "b")
    model.b.weight = model.a.weight
    with refused(model, r"without that tie\.$"):
        load_state_dict(model, saved)
    load_state_dict(model := linears("a", "b"), saved)
    assert_same(model.state_dict(), saved)


def test_a_new_head_is_not_taken_for_an_old_one_of_its_shape():
    config = transformers.DistilBertConfig(vocab_size=32, dim=8, n_layers=1, n_heads=2)
    saved = transformers.DistilBertForMaskedLM(config).state_dict()
    with pytest.raises(CheckpointError, match="pre_classifier") as caught:
        load_state_dict(transformers.DistilBertForSequenceClassification(config), saved)
    assert not advised(caught.value, "rename")


def test_tied_biases_under_init_empty_weights_and_the_advice(tmp_path):
    config = transformers.BertConfig(**TEXT)
    (saved := shaken(transformers.BertForMaskedLM(config))).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = transformers.BertForMaskedLM(config).eval()
    with pytest.raises(CheckpointError, match=r"model\.tie_weights\(\) first"):
        load_state_dict(model, tmp_path)
    model.tie_weights()
    assert load_state_dict(model, tmp_path) == LoadReport()
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


def parts():
    return nn.ModuleDict({"encoder": nn.BatchNorm1d(2), "decoder": nn.BatchNorm1d(2)})


@pytest.mark.parametrize("select", [None, "run"])
def test_a_state_dict_for_each_child(select):
    saved = shaken(parts())
    checkpoint = {name: data_parallel(child).state_dict() for name, child in saved.items()}
    checkpoint["epoch"] = 3
    source = {select: checkpoint} if select else checkpoint
    model = parts()
    assert load_state_dict(model, source, select=select) == LoadReport()
    assert_same(model.state_dict(), saved.state_dict())


def test_children_beside_a_whole_average_are_rivals():
    saved = shaken(parts())
    checkpoint = {name: child.state_dict() for name, child in saved.items()}
    checkpoint["ema"] = parts().state_dict()
    with refused(model := parts(), "Several entries") as caught:
        load_state_dict(model, checkpoint)
    assert advised(caught.value, "select") == ["", "ema"]
    load_state_dict(model, checkpoint, select="")
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_old_weight_norm():
    saved, x = shaken(nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)))), torch.randn(4, 2)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    assert load_state_dict(model, saved.state_dict()) == LoadReport()
    assert torch.equal(model(x), saved(x))


def quantisation_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(2, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_observers_take_the_shapes_that_training_gave_them():
    saved, model = quantisation_aware(), quantisation_aware()
    saved(torch.randn(4, 2))
    with model.register_load_state_dict_post_hook(lambda *_: 1 / 0), refused(model, "put back"):
        load_state_dict(model, saved.state_dict())
    assert load_state_dict(model, saved.state_dict()) == LoadReport()
    assert_same(model.state_dict(), saved.state_dict())


def test_numpy_extra_state_and_the_advice(tmp_path):
    saved, model = Counter(), Counter()
    saved.seen = np.arange(3.0)
    torch.save(saved.state_dict(), path := tmp_path / "a.pt")
    with refused(model, r"get_unsafe_globals_in_checkpoint\(path\).*Float64DType"):
        load_state_dict(model, path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    classes = [*map(pkgutil.resolve_name, names), np.dtypes.Float64DType]
    with torch.serialization.safe_globals(classes):
        load_state_dict(model, path)
    assert model.seen.tolist() == [0, 1, 2]
