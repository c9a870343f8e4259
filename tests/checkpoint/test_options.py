"""`select`, `ignore` and `rename`, and the choice among a checkpoint's entries."""

import pickle
import random

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from modelkit import LoadReport, load_state_dict
from tests.checkpoint.models import Model, advised, assert_same, linears, refused, snapshot
from tests.wrapping import WRAPPERS, data_parallel


def prefixed(prefix, state):
    return {f"{prefix}.{key}": value for key, value in state.items()}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("names", ["a", "abcdef"])
def test_a_near_fit_is_a_rival(names, strict):
    checkpoint = {"model": snapshot(linears(*names)), "ema": snapshot(linears(*names))}
    del checkpoint["model"]["a.bias"]
    with refused(model := linears(*names), r"source\['model'\] and source\['ema'\]") as caught:
        load_state_dict(model, checkpoint, strict=strict)
    assert advised(caught.value, "select") == ["model", "ema"]
    with refused(model, r"Missing from the source \(1\):\n  a\.bias"):
        load_state_dict(model, checkpoint, select="model")
    load_state_dict(model, checkpoint, select="ema")
    assert_same(model.state_dict(), checkpoint["ema"])


@pytest.mark.parametrize("strict", [True, False])
def test_moments_do_not_pass_for_weights_that_have_a_prefix(strict):
    weights, moments = snapshot(linears("a", "b")), snapshot(linears("a", "b"))
    checkpoint = {"model": prefixed("net", weights), "optimizer": {"exp_avg": moments}}
    with refused(model := linears("a", "b"), "Several entries") as caught:
        load_state_dict(model, checkpoint, strict=strict)
    assert advised(caught.value, "select") == ["model.net", "optimizer.exp_avg"]
    load_state_dict(model, checkpoint, select="model.net")
    assert_same(model.state_dict(), weights)


def test_weights_that_lack_the_models_prefix_are_a_rival_too():
    checkpoint = {"model": snapshot(linears("a")), "ema": snapshot(linears("net.a"))}
    with refused(model := linears("net.a"), "Several entries"):
        load_state_dict(model, checkpoint)


def test_another_network_with_the_same_names_is_no_rival():
    checkpoint = {"critic": snapshot(linears("a", width=5)), "actor": snapshot(linears("a"))}
    load_state_dict(model := linears("a"), checkpoint)
    assert_same(model.state_dict(), checkpoint["actor"])


def test_each_choice_that_is_printed_gives_its_own_weights():
    states = [snapshot(linears("a", "b")) for _ in range(11)]
    checkpoint = {
        **states[0],
        "v1.5": states[1],
        "folds": dict(zip("cdefghijk", states[2:], strict=True)),
    }
    with refused(model := linears("a", "b"), "Several entries") as caught:
        load_state_dict(model, checkpoint)
    for select, state in zip(advised(caught.value, "select"), states, strict=True):
        load_state_dict(model, checkpoint, select=select, strict=bool(select))
        assert_same(model.state_dict(), state)


@pytest.mark.parametrize("wrapper", [lambda model: model, data_parallel, WRAPPERS["compile"]])
@pytest.mark.parametrize("select", ["run.state_dict.ema", "ema", "ema."])
def test_select_an_entry_and_a_prefix(select, wrapper, tmp_path):
    trained = nn.ModuleDict({"ema": wrapper(ema := Model()), "ema2": Model(), "net": Model()})
    torch.save({"run": {"state_dict": wrapper(trained).state_dict()}}, tmp_path / "last.ckpt")
    model = Model()
    assert load_state_dict(model, tmp_path / "last.ckpt", select=select) == LoadReport()
    assert_same(model.state_dict(), ema.state_dict())


@pytest.mark.parametrize("select", ["list.1", "folds.3", "run"])
def test_select_an_item_of_a_list_a_number_or_an_outer_entry(select):
    state, other = snapshot(linears("a")), snapshot(linears("a"))
    checkpoint = {"list": [other, state], "folds": {3: state}, "run": {"net": state}, "b": other}
    load_state_dict(model := linears("a"), checkpoint, select=select)
    assert_same(model.state_dict(), state)


@pytest.mark.parametrize(("select", "match"), [("modle", "Did you mean"), ("xyz", "It has")])
def test_a_selection_that_is_not_there_and_the_advice(select, match):
    checkpoint = {"epoch": 1, "model": snapshot(linears("a"))}
    with refused(model := linears("a"), f"names no entry or prefix of source. {match}") as caught:
        load_state_dict(model, checkpoint, select=select)
    load_state_dict(model, checkpoint, select=advised(caught.value, "select")[1])
    assert_same(model.state_dict(), checkpoint["model"])


def test_select_comes_before_rename():
    trained = linears("ema.fc", "net.fc")
    load_state_dict(model := linears("b"), trained.state_dict(), select="ema", rename={"fc": "b"})
    assert_same(model.b.state_dict(), trained.ema.fc.state_dict())


@pytest.mark.parametrize("wrapper", [lambda model: model, data_parallel])
@pytest.mark.parametrize("ignore", ["head", "h?ad", ["head.weight", "*d.bias"], nn.Conv1d])
def test_ignore_leaves_a_new_head_alone(ignore, wrapper):
    trained, model = linears("a", "head"), linears("a")
    model.head = nn.Conv1d(1, 1, 1)
    head = snapshot(model.head)
    report = load_state_dict(wrapper(model), wrapper(trained).state_dict(), ignore=ignore)
    assert report == LoadReport(ignored_keys=["head.weight", "head.bias"])
    assert_same(model.a.state_dict(), trained.a.state_dict())
    assert_same(model.head.state_dict(), head)


def test_ignore_covers_either_side_and_stays_strict_about_the_rest():
    source, model = linears("a", "fc", "fc2").state_dict(), linears("a", "head")
    with refused(model, r"Unexpected in the source \(2\):\n  fc2\.weight"):
        load_state_dict(model, source, ignore=("head", "fc"))
    report = load_state_dict(model, source, ignore=("head", "fc*"))
    assert {key.partition(".")[0] for key in report.ignored_keys} == {"head", "fc", "fc2"}
    with refused(model, "nothing was loaded.\nignore covers every key of the model"):
        load_state_dict(model, source, ignore="*")


@pytest.mark.parametrize("ignore", ["net.haed", "head"])
def test_a_pattern_that_matches_nothing_and_the_advice(ignore):
    source, model = linears("a", "net.head").state_dict(), linears("a", "net.head")
    with refused(model, "matches no key of Module or of the source", ValueError) as caught:
        load_state_dict(model, source, ignore=ignore)
    report = load_state_dict(model, source, ignore=str(caught.value).split("'")[-2])
    assert report.ignored_keys == ["net.head.weight", "net.head.bias"]


def test_one_name_of_a_tied_weight_cannot_be_left_alone():
    source, model = linears("a", "b", "c").state_dict(), linears("a", "b", "c")
    model.b.weight = model.a.weight
    with refused(model, "Ignore all names of a tied weight, or none"):
        load_state_dict(model, source, ignore="b", strict=False)
    before = model.a.weight.clone()
    load_state_dict(model, source, ignore=("a.weight", "b.weight"))
    assert torch.equal(model.a.weight, before)
    assert torch.equal(model.b.bias, source["b.bias"])


RENAMES = [
    (["linear1", "a.linear1", "a.b.linear1"], ["fc1", "a.fc1", "a.b.fc1"], {"*.linear1": "*.fc1"}),
    (["x.linear10", "x.linear1"], ["x.linear10", "x.fc1"], {"*.linear1": "*.fc1"}),
    (["x.a", "x.b"], ["x.b", "x.a"], {"*.a": "*.b", "*.b": "*.a"}),
    (["a.x.a"], ["b.x.b"], {"*.a": "*.b"}),
    (["old.0.fc", "z.fc"], ["new.0.out", "z.out"], {"old": "new", "*.fc": "*.out"}),
    (["x.fc", "y.fc"], ["special", "y.out"], {"x.fc": "special", "*.fc": "*.out"}),
    (["x.0.fc", "y.0.fc"], ["z.0.out", "y.0.fc"], {"x.*.fc": "z.*.out"}),
    (["x.0.fc", "y.0.fc"], ["x.0.fc", "y.0.out"], {"*.fc": "*.out", "x.*.fc": "x.*.fc"}),
    (["p.0.m.1.a", "p.0.n.1.a"], ["p.0.k.1.b", "p.0.n.1.a"], {"*.m.*.a": "*.k.*.b"}),
    (["x.mlp.fc"], ["x.fc"], {"*.mlp": "*"}),
    (["x.a"], ["y.a"], {"x.*": "y.*"}),
    (["a.b", "a.c"], ["y", "x.c"], {"module.a": "x", "a.b": "y"}),
    (["a", "b"], ["b", "a"], {"a": "b", "b": "a"}),
]


@pytest.mark.parametrize("wrapper", [data_parallel, AveragedModel])
@pytest.mark.parametrize(("old", "new", "rename"), RENAMES)
def test_rename(old, new, rename, wrapper):
    source, model = linears(*old), linears(*new)
    ignore = "n_averaged" if wrapper is AveragedModel else ()
    load_state_dict(model, wrapper(source).state_dict(), rename=rename, ignore=ignore)
    for before, after in zip(old, new, strict=True):
        assert torch.equal(model.get_submodule(after).weight, source.get_submodule(before).weight)


def test_rename_reaches_into_a_wrapper_that_has_state_of_its_own():
    source, model = linears("module.a", "module.b"), linears("a", "b")
    source.register_buffer("decay", torch.ones(1))
    load_state_dict(model, source.state_dict(), rename={"a": "b", "b": "a"}, ignore="decay")
    assert torch.equal(model.a.weight, source.module.b.weight)


def test_an_averaged_model_with_a_child_called_module():
    load_state_dict(model := Model(), AveragedModel(old := Model()).state_dict(), strict=False)
    assert_same(model.state_dict(), old.state_dict())


@pytest.mark.parametrize("rename", [{"*.a": "b"}, {"layer*": "block*"}, {"a.*": "*.b"}])
def test_a_rule_that_cannot_be_read(rename):
    with refused(model := linears("a"), "Cannot read the rename rule", ValueError):
        load_state_dict(model, linears("a").state_dict(), rename=rename)


@pytest.mark.parametrize("options", [{"select": ("a", "b")}, {"ignore": 3}, {"ignore": None}])
def test_an_option_of_the_wrong_type(options):
    with refused(model := linears("a"), f"{next(iter(options))} (must|takes)", TypeError):
        load_state_dict(model, linears("a").state_dict(), **options)


def test_a_rule_that_matches_no_key():
    source, model, misspelt = (
        linears("q", "k").state_dict(),
        linears("q", "k"),
        {"Q": "k", "*.K": "*.q"},
    )
    for strict in True, False:
        with refused(model, r"'Q', '\*\.K' matches no key of the source. Correct"):
            load_state_dict(model, source, rename=misspelt, strict=strict)
    load_state_dict(model, source, rename={"q": "k", "k": "q"})
    assert torch.equal(model.q.weight, source["k.weight"])


class Migrates(nn.Module):
    """Version 1 stored its weights at half their size."""

    _version = 2

    def __init__(self, **children):
        super().__init__()
        if not children:
            self.weight = nn.Parameter(torch.randn(2))
        self._modules.update(children)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        for key in state if metadata.get("version", 1) < 2 else ():
            state[key] = state[key] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def holder(**children):
    return nn.ModuleDict(children)


@pytest.mark.parametrize("wrapper", [lambda m: m, data_parallel, WRAPPERS["checkpoint"]])
@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (holder(a=Migrates()), holder(b=Migrates()), {"rename": {"a.weight": "b.weight"}}),
        (holder(a=Migrates(), b=nn.ReLU()), holder(b=Migrates()), {"rename": {"a": "b"}}),
        (holder(a=Migrates()), holder(b=Migrates()), {"rename": {"*.a": "*.b"}}),
        (holder(a=Migrates(), z=nn.ReLU()), Migrates(), {"rename": {"a": ""}}),
        (holder(a=Migrates(), z=nn.Linear(1, 1)), Migrates(), {"select": "a"}),
        (Migrates(), Migrates(a=Migrates()), {"rename": {"": "a"}}),
        (
            holder(a=Migrates(x=Migrates())),
            holder(b=Migrates(y=Migrates())),
            {"rename": {"a.x": "b.y"}},
        ),
    ],
)
def test_versions_follow_the_keys(old, new, options, wrapper):
    load_state_dict(new, wrapper(old).state_dict(), **options)
    assert torch.equal(next(new.parameters()), next(old.parameters()))


def test_an_old_version_is_still_migrated_after_a_rename():
    old, new = holder(a=Migrates()), holder(b=Migrates())
    old.a._version = 1
    load_state_dict(new, old.state_dict(), rename={"a.weight": "b.weight"})
    assert torch.equal(new.b.weight, old.a.weight * 2)


def test_a_report_from_before_ignore_opens():
    report = LoadReport(["a"])
    del vars(report)["ignored_keys"]
    assert pickle.loads(pickle.dumps(report)) == LoadReport(["a"])


@pytest.mark.parametrize("ignore", ["old.extra", "body.extra", "module.old.extra.*"])
def test_ignore_takes_the_name_before_or_after_rename(ignore):
    source = data_parallel(linears("old.a", "old.extra")).state_dict()
    with refused(model := linears("body.a"), r"module\.old\.extra\.weight"):
        load_state_dict(model, source, rename={"old": "body"})
    assert (
        len(load_state_dict(model, source, rename={"old": "body"}, ignore=ignore).ignored_keys) == 2
    )
    assert torch.equal(model.body.a.weight, source["module.old.a.weight"])


def test_a_name_that_only_the_source_has_is_ignored_on_both_sides():
    source, model = linears("a", "fc").state_dict(), linears("a", "head")
    before = snapshot(model.head)
    report = load_state_dict(model, source, rename={"fc": "head"}, ignore="fc")
    assert report == LoadReport(ignored_keys=["head.weight", "head.bias"])
    assert_same(model.head.state_dict(), before)


def test_a_name_that_the_model_has_means_the_models():
    source, model = linears("head").state_dict(), linears("head", "old_head")
    load_state_dict(model, source, rename={"head": "old_head"}, ignore="head")
    assert torch.equal(model.old_head.weight, source["head.weight"])


def test_ignoring_a_key_of_the_source_excuses_no_namesake_in_the_model():
    source, model = data_parallel(linears("a", "e")).state_dict(), linears("a", "e", "module.e")
    with refused(model, "Missing") as caught:
        load_state_dict(model, source, rename={"e": "d"}, ignore="e")
    assert caught.value.report.missing_keys == ["module.e.weight", "module.e.bias"]


def test_one_of_two_colliding_keys_can_be_ignored():
    source, model = linears("a", "b").state_dict(), linears("a")
    load_state_dict(model, source, rename={"b": "a"}, ignore=["b.weight", "b.bias"])
    assert torch.equal(model.a.weight, source["a.weight"])


def test_every_name_in_a_report_works_in_ignore():
    names, faulty = ["a", "b", "c.x", "c.y", "d[0]", "e.x"], 0
    for seed in range(40):
        rng = random.Random(seed)
        model = linears("kept", *rng.sample(names, 3))
        saved = linears("kept", *rng.sample(names, 3))
        saved.wide, model.wide = nn.Linear(2, rng.choice([2, 3])), nn.Linear(2, 2)
        source = {**rng.choice([data_parallel, lambda m: m])(saved).state_dict(), 7: torch.ones(1)}
        old = rng.choice([name for name, _ in saved.named_children() if name != "kept"])
        rename = {old: rng.choice(["a", "b", "c", "new"])}
        with refused(model, "nothing was loaded") as caught:
            load_state_dict(model, source, rename=rename)
        printed = [key for keys in vars(caught.value.report).values() for key in keys]
        faulty += bool(caught.value.report.colliding_keys)
        report = load_state_dict(model, source, rename=rename, ignore=printed)
        assert report == LoadReport(ignored_keys=report.ignored_keys)
        assert load_state_dict(model, source, rename=rename, ignore=report.ignored_keys + printed)
        assert torch.equal(model.kept.weight, saved.kept.weight)
    assert faulty
