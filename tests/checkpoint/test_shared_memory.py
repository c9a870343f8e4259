"""Weights that share memory in another shape, and quantised ones."""

import random

import pytest
import torch
import torchao.quantization as ao
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict
from tests.checkpoint.models import assert_same, refused, snapshot
from tests.marks import mostly_slow
from tests.modules import setups


def autoencoder():
    model = nn.ModuleDict({"enc": nn.Linear(3, 2), "dec": nn.Linear(2, 3)})
    model.dec.weight = nn.Parameter(model.enc.weight.t())
    return model


def test_a_transposed_tie():
    source, model = snapshot(autoencoder()), autoencoder()
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)
    model, one_name = autoencoder(), {k: v for k, v in source.items() if k != "dec.weight"}
    assert load_state_dict(model, one_name) == LoadReport()
    assert_same(model.state_dict(), source)

    source["dec.weight"] = torch.randn(3, 2)
    with refused(model := autoencoder(), "Colliding") as caught:
        load_state_dict(model, source)
    assert sorted(caught.value.report.colliding_keys) == ["dec.weight", "enc.weight"]
    model.load_state_dict(source)
    assert not torch.equal(model.enc.weight, source["enc.weight"])


def test_a_view_that_is_skipped_or_ignored_is_not_written_through_another():
    source, model = snapshot(autoencoder()), autoencoder()
    with refused(model, "shares its memory"):
        load_state_dict(model, source, ignore="dec.weight")
    before, source["dec.weight"] = model.dec.weight.clone(), torch.ones(9)
    report = load_state_dict(model, source, strict=False)
    assert (report.mismatched_keys, report.colliding_keys) == (["dec.weight"], ["enc.weight"])
    assert torch.equal(model.dec.weight, before)


def test_random_views_load_exactly_when_the_values_agree():
    outcomes = []
    for seed in range(300):
        rng = random.Random(seed)
        cuts = [
            tuple(slice(rng.randrange(3), rng.randint(3, 6), rng.randint(1, 2)) for _ in "xy")
            for _ in range(3)
        ]

        def build(cuts=cuts):
            model, base = nn.Module(), torch.randn(6, 6)
            for index, cut in enumerate(cuts):
                model.register_buffer(f"view{index}", base[cut].t() if index else base[cut])
            return model

        source = {key: value.clone() for key, value in build().state_dict().items()}
        source["view0"][0, 0] += 1
        (plain := build()).load_state_dict(source)
        outcomes.append(all(torch.equal(plain.state_dict()[key], source[key]) for key in source))
        if outcomes[-1]:
            load_state_dict(model := build(), source)
            assert_same(model.state_dict(), source)
        else:
            with refused(model := build(), "Colliding"):
                load_state_dict(model, source)
    assert 50 < sum(outcomes) < 250


def quantised(config=ao.Int8WeightOnlyConfig, dtype=torch.float32, *, tied=False):
    ao.quantize_(model := setups.net(dtype), config())
    if tied:
        model[3].weight = model[1].weight
    return model


X = torch.randn(2, setups.WIDTH)


def test_tied_torchao_weights():
    model = quantised(tied=True)
    before = model(X)
    with pytest.raises(CheckpointError, match=r"1\.weight from 1\.weight and 3\.weight"):
        load_state_dict(model, quantised().state_dict())
    assert torch.equal(model(X), before)
    source = (trained := quantised(tied=True)).state_dict()
    source["3.weight"] = source["3.weight"].clone()
    load_state_dict(model, source)
    assert torch.equal(model(X), trained(X))


def embedding():
    config = {nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Embedding(4, 4)), config)


def static():
    model = torch.ao.quantization.QuantWrapper(setups.net()).eval()
    model.qconfig = torch.ao.quantization.default_qconfig
    torch.ao.quantization.prepare(model, inplace=True)(X)
    return torch.ao.quantization.convert(model)


MODELS = {
    "plain": (setups.net, X),
    "half": (lambda: setups.net(torch.float16), X.half()),
    "int8": (quantised, X),
    "int8 half": (lambda: quantised(dtype=torch.float16), X.half()),
    "float8": (lambda: quantised(ao.Float8WeightOnlyConfig), X),
    "dynamic": (setups.dynamic, X),
    "static": (static, X),
    "embedding": (embedding, torch.tensor([1, 2])),
}


@pytest.mark.parametrize("saved", MODELS)
@pytest.mark.parametrize("loaded", mostly_slow(MODELS, "plain", "int8", "static", "embedding"))
def test_quantised_weights_load_or_get_our_error(saved, loaded, tmp_path):
    (trained, x), (model, y) = ((MODELS[name][0](), MODELS[name][1]) for name in (saved, loaded))
    torch.save(trained.state_dict(), tmp_path / "model.pt")
    before = model(y)
    for source in trained.state_dict(), tmp_path / "model.pt":
        try:
            load_state_dict(model, source)
        except CheckpointError:
            assert saved != loaded
            assert torch.equal(model(y), before)
        else:
            tolerance = 0 if saved == loaded else 0.02
            torch.testing.assert_close(model(y).float(), trained(x).float(), atol=tolerance, rtol=0)
