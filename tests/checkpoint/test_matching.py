"""Which key goes where, and what is said about the rest."""

import ast
import pickle
import re

import pytest
import torch
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict
from tests.checkpoint.models import Model, assert_same, linears, refused, snapshot
from tests.wrapping import WRAPPERS, data_parallel


def with_every_fault():
    source = snapshot(linears("fits", "wide", "twice", "surplus"))
    source["wide.bias"] = torch.ones(5)
    source["_orig_mod.twice.bias"] = torch.ones(2)
    report = LoadReport(
        missing_keys=["new.weight", "new.bias"],
        unexpected_keys=["surplus.weight", "surplus.bias"],
        mismatched_keys=["wide.bias"],
        colliding_keys=["twice.bias"],
    )
    return linears("fits", "wide", "twice", "new"), source, report


def test_torch_loads_half_before_it_raises():
    model, source, _ = with_every_fault()
    with pytest.raises(RuntimeError):
        model.load_state_dict(source)
    assert torch.equal(model.fits.weight, source["fits.weight"])


def test_every_fault_is_reported_at_once_and_nothing_is_loaded():
    model, source, report = with_every_fault()
    with refused(model, "nothing was loaded", RuntimeError) as caught:
        load_state_dict(model, source)
    assert [parameter._version for parameter in model.fits.parameters()] == [1, 1]
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert type(error) is CheckpointError
        assert error.report == report
        for line in [
            "Missing from the source (2):\n  new.weight\n  new.bias\n",
            "Unexpected in the source (2):\n  surplus.weight\n  surplus.bias\n",
            "wide.bias has shape (5,) in the source and (2,) in the model",
            "twice.bias from twice.bias and _orig_mod.twice.bias",
            "strict=False would load 4 of 8 keys",
        ]:
            assert line in str(error)


def test_a_lenient_load_returns_what_it_skipped():
    model, source, report = with_every_fault()
    before = snapshot(model)
    assert load_state_dict(model, source, strict=False) == report
    skipped = report.missing_keys + report.mismatched_keys + report.colliding_keys
    expected = {key: (before if key in skipped else source)[key] for key in before}
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize(
    "source",
    [{}, {"epoch": 1}, {1: 2}, linears("b").state_dict(), linears("a", width=3).state_dict()],
)
def test_a_lenient_load_still_raises_if_nothing_matches(source):
    with refused(model := linears("a"), "nothing was loaded"):
        load_state_dict(model, source, strict=False)


def test_a_model_without_state_loads_an_empty_source_only():
    assert load_state_dict(nn.ReLU(), {}) == LoadReport()
    with pytest.raises(CheckpointError, match="Unexpected"):
        load_state_dict(nn.ReLU(), {"weight": torch.ones(1)}, strict=False)


def test_a_long_list_is_cut_in_the_message_only():
    with pytest.raises(CheckpointError, match="and 32 more") as caught:
        load_state_dict(linears(*(f"a{index}" for index in range(20))), {})
    assert len(caught.value.report.missing_keys) == 40


RENAMES = [
    (["fc", "fc2"], ["head", "fc2"], {"fc": "head"}),
    (["fc", "fc2"], ["head", "fc2"], {"fc.": "head."}),
    (["a.x", "a.y"], ["b.x", "c"], {"a": "b", "a.y": "c"}),
    (["a", "b"], ["b", "a"], {"a": "b", "b": "a"}),
    (["net.a", "net.b"], ["a", "b"], {"net": ""}),
    (["a", "b"], ["net.a", "net.b"], {"": "net"}),
    (["x.a", "a"], ["x.a", "b"], {"a": "b"}),
    (["x.module", "x.a"], ["b", "x.a"], {"x.module": "b"}),
    (["b", "a"], ["module", "a"], {"b": "module"}),
]


@pytest.mark.parametrize("wrapper", [lambda model: model, data_parallel, WRAPPERS["compile"]])
@pytest.mark.parametrize(("old", "new", "rename"), RENAMES)
def test_rename(old, new, rename, wrapper):
    source, model = linears(*old), linears(*new)
    load_state_dict(model, wrapper(source).state_dict(), rename=rename)
    for before, after in zip(old, new, strict=True):
        assert_same(
            *(m.get_submodule(n).state_dict() for m, n in [(model, after), (source, before)])
        )


@pytest.mark.parametrize("old", ["a.b", "module.a.b", "module.a.module.b"])
def test_rename_may_name_the_wrappers_or_leave_them_out(old):
    source = linears("a.b", "c")
    layer, source.a = source.a.b, data_parallel(source.a)
    model = linears("x", "c")
    load_state_dict(model, data_parallel(source).state_dict(), rename={old: "x"})
    assert_same(model.x.state_dict(), layer.state_dict())


def test_two_keys_renamed_to_one_collide():
    with refused(model := linears("a"), r"a\.weight from a\.weight and b\.weight"):
        load_state_dict(model, linears("a", "b").state_dict(), rename={"b": "a"})


@pytest.mark.parametrize("wrapper", [lambda model: model, data_parallel])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            ["backbone.a", "backbone.b", "z"],
            ["encoder.a", "encoder.b", "z"],
            {"backbone": "encoder"},
        ),
        (["net.a", "net.b"], ["a", "b"], {"net": ""}),
        (["a", "b"], ["net.a", "net.b"], {"": "net"}),
        (["x.a", "x.b", "fc"], ["y.a", "y.b", "head"], {"x": "y", "fc": "head"}),
    ],
)
def test_the_suggested_rename_works(old, new, expected, wrapper):
    source, model = wrapper(linears(*old)).state_dict(), linears(*new)
    with refused(model, "Try rename=") as caught:
        load_state_dict(model, source)
    suggested = ast.literal_eval(re.search(r"rename=(\{.*\})", str(caught.value))[1])
    assert suggested == expected
    load_state_dict(model, source, rename=suggested)
    assert_same(dict(enumerate(model.state_dict().values())), dict(enumerate(source.values())))


def test_no_rename_is_suggested_across_shapes():
    with pytest.raises(CheckpointError, match="Check that the checkpoint is this model's"):
        load_state_dict(linears("a"), linears("b", width=3).state_dict())


def training_checkpoint(model):
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("nested", [False, True])
def test_the_weights_are_found_in_a_training_checkpoint(nested, strict):
    trained, model = Model(), Model()
    checkpoint = training_checkpoint(data_parallel(trained))
    checkpoint["critic"] = linears("module").state_dict()
    checkpoint["itself"] = checkpoint
    source = {"run": checkpoint} if nested else checkpoint
    assert load_state_dict(model, source, strict=strict) == LoadReport()
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_two_entries_that_fit_are_both_named(strict):
    checkpoint = {**training_checkpoint(Model()), "ema": Model().state_dict()}
    with refused(model := Model(), r"source\['model'\] and source\['ema'\]"):
        load_state_dict(model, checkpoint, strict=strict)


def test_a_lenient_load_does_not_choose_between_partial_fits():
    checkpoint = {"most": linears("a", "b").state_dict(), "some": linears("c").state_dict()}
    with refused(model := linears(*"abc"), r"source\['most'\] and source\['some'\]"):
        load_state_dict(model, checkpoint, strict=False)


def test_the_error_describes_the_likeliest_entry():
    with refused(model := linears("head"), r"(?s)source\['model'\] does not.*'fc': 'head'"):
        load_state_dict(model, training_checkpoint(linears("fc")))


def test_a_lightning_checkpoint(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(task := Task())
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with refused(model := Model(), re.escape("rename={'net': ''}")):
        load_state_dict(model, path)
    load_state_dict(model, path, rename={"net": ""})
    assert_same(model.state_dict(), task.net.state_dict())


@pytest.mark.parametrize(
    ("source", "rename", "match"),
    [
        (nn.Linear(2, 2), None, r"pass modelkit\.state_dict\(model\)"),
        (None, None, "a mapping or a path, but got NoneType"),
        ({}, [("a", "b")], "rename must map"),
        ({}, {"a": None}, "rename must map"),
    ],
)
def test_bad_arguments(source, rename, match):
    with refused(model := linears("a"), match, TypeError):
        load_state_dict(model, source, rename=rename)


def test_swapped_arguments():
    model = linears("a")
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module, but got OrderedDict"):
        load_state_dict(model.state_dict(), model)
