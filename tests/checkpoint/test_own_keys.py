"""A model's own code runs once, may rename keys and resize buffers, and is judged by that."""

import collections
import copy
import types

import pytest
import torch
import torchvision
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from modelkit import CheckpointError, LoadReport, load_state_dict, state_dict
from modelkit._checkpoint.apply import backup
from tests.checkpoint.models import Counter, assert_same, linears, refused, shaken, snapshot
from tests.wrapping import WRAPPERS, fsdp1, fsdp2


class Scale(nn.Module):
    """Its earlier version called the weight gamma."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(2))

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}gamma" in state:
            state[f"{prefix}scale"] = state.pop(f"{prefix}gamma")
        super()._load_from_state_dict(state, prefix, *rest)


class Bank(nn.Module):
    def __init__(self, rows=0):
        super().__init__()
        self.register_buffer("rows", torch.randn(rows, 2))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.rows.resize_(state[f"{prefix}rows"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def net(wrap=lambda module: module):
    return nn.ModuleDict({"a": nn.Linear(2, 2), "norm": wrap(Scale())})


def old_source(**more):
    return {**linears("a").state_dict(), "norm.gamma": torch.randn(2), **more}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("wrapper", ["dp", "compile", "checkpoint", "registered"])
def test_a_layer_that_renames_a_key(wrapper, device, tmp_path):
    with torch.device(device):
        model = WRAPPERS[wrapper](net(WRAPPERS[wrapper]))
    torch.save({"epoch": 1, "model": (source := old_source())}, tmp_path / "last.pt")
    for _ in range(2):
        assert load_state_dict(model, tmp_path / "last.pt") == LoadReport()
        assert_same(dict(enumerate(state_dict(model).values())), dict(enumerate(source.values())))


def test_a_hook_that_renames_the_only_key():
    def migrate(module, state, *_):
        state["weight"] = state.pop("kernel").t()

    model, source = nn.Linear(2, 3, bias=False), {"kernel": torch.randn(2, 3)}
    model.register_load_state_dict_pre_hook(migrate)
    with refused(model, "Several entries"):
        load_state_dict(model, {"model": source, "ema": {"kernel": torch.randn(2, 3)}})
    assert load_state_dict(model, {"epoch": 1, "model": source}) == LoadReport()
    assert torch.equal(model.weight, source["kernel"].t())


@pytest.mark.parametrize(
    ("source", "report"),
    [
        (old_source(**{"norm.beta": torch.ones(2)}), LoadReport(unexpected_keys=["norm.beta"])),
        (linears("a").state_dict(), LoadReport(missing_keys=["norm.scale"])),
        (
            old_source(**{"norm.gamma": torch.ones(3)}),
            LoadReport(mismatched_keys=["norm.scale"], ignored_keys=["norm.gamma"]),
        ),
    ],
)
def test_what_is_left_over_is_refused_or_reported(source, report):
    with refused(model := net(), "nothing was loaded") as caught:
        load_state_dict(model, source)
    assert caught.value.report == report
    assert load_state_dict(model, source, strict=False) == report
    assert torch.equal(model.a.weight, source["a.weight"])


def test_a_renamed_value_is_held_to_the_models_dtype():
    with refused(model := net().half(), r"norm\.scale is torch\.float32.*would misread"):
        load_state_dict(model, old_source(**{"norm.gamma": torch.full((2,), 1e6)}))


def test_a_renamed_value_does_not_reach_an_ignored_key():
    before = (model := net()).norm.scale.clone()
    report = load_state_dict(model, old_source(), ignore="norm.scale")
    assert report == LoadReport(ignored_keys=["norm.scale", "norm.gamma"])
    assert torch.equal(model.norm.scale, before)


def test_a_default_that_the_code_supplies_does_not_reach_an_ignored_key():
    before = (model := nn.Linear(2, 2)).bias.clone()
    model.register_load_state_dict_pre_hook(lambda _, s, *rest: s.setdefault("bias", torch.ones(2)))
    report = load_state_dict(model, nn.Linear(2, 2).state_dict(), ignore="bias")
    assert report == LoadReport(ignored_keys=["bias"])
    assert torch.equal(model.bias, before)


def test_the_code_does_not_run_for_a_load_that_is_refused_anyway():
    model = net()
    model.norm.register_load_state_dict_pre_hook(lambda *_: pytest.fail("It ran."))
    with refused(model, r"(?s)has not run.*such as norm\.gamma.*surplus"):
        load_state_dict(model, old_source(surplus=torch.ones(1)))


def test_a_key_that_would_stay_on_meta():
    with torch.device("meta"):
        model = net()
    with pytest.raises(CheckpointError, match=r"stay on the meta device: norm\.scale"):
        load_state_dict(model, linears("a").state_dict(), strict=False)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_buffer_that_takes_the_sources_size():
    saved, model = nn.Sequential(Bank(5), Scale()), nn.Sequential(Bank(1), Scale())
    with refused(model, r"1\.beta"):
        load_state_dict(model, saved.state_dict() | {"1.beta": torch.ones(1)})
    assert load_state_dict(model, saved.state_dict()) == LoadReport()
    assert_same(model.state_dict(), saved.state_dict())


def test_keys_that_the_code_drops_or_supplies_are_listed():
    saved, model = shaken(nn.BatchNorm2d(2)), torchvision.ops.FrozenBatchNorm2d(2)
    assert load_state_dict(model, saved.state_dict()).ignored_keys == ["num_batches_tracked"]
    assert torch.equal(model.weight, saved.weight)

    model = nn.Linear(2, 2)
    model.register_load_state_dict_pre_hook(lambda _, s, *rest: s.update(bias=torch.zeros(2)))
    assert load_state_dict(model, {"weight": torch.ones(2, 2)}) == LoadReport(ignored_keys=["bias"])
    assert model.bias.tolist() == [0, 0]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_code_that_never_calls_torchs_loader_excuses_no_key(device):
    class Copies(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data.copy_(state[f"{prefix}weight"])

    with pytest.raises(CheckpointError) as caught:
        load_state_dict(
            Copies(2, 2, device=device), {"weight": torch.ones(2, 2), "b": torch.ones(1)}
        )
    assert caught.value.report == LoadReport(["bias"], ["b"])


def test_a_renamed_value_that_goes_through_a_number():
    class Temperature(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data.fill_(1 / state[f"{prefix}inverse"].item())

    model = Temperature(1, 1, bias=False)
    assert load_state_dict(model, {"inverse": torch.tensor(4.0)}) == LoadReport()
    assert model.weight == 0.25


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_hook_hides_no_key_of_a_child_that_is_none_or_scripted():
    model = nn.ModuleDict({"a": torch.jit.script(nn.Linear(2, 2)), "head": None})
    model.register_load_state_dict_post_hook(lambda *_: None)
    source = {"a.weight": torch.ones(2, 2), "head.weight": torch.ones(1)}
    assert load_state_dict(model, source, strict=False) == LoadReport(["a.bias"], ["head.weight"])


def test_a_hook_that_replaces_a_later_modules_weight():
    def replace(*_):
        model.b.weight = nn.Parameter(torch.zeros(2, 2))

    model, source = linears("a", "b", "c"), linears("a", "b", "c").state_dict()
    model.a.register_load_state_dict_post_hook(replace)
    with model.c.register_load_state_dict_post_hook(lambda *_: 1 / 0), refused(model, "put back"):
        load_state_dict(model, source)
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)


def test_a_models_own_report_hides_no_key():
    class Forgiving(nn.ModuleDict):
        def load_state_dict(self, state, strict):
            own = self.state_dict()
            state = {key.replace("old", "a"): value for key, value in state.items()}
            return super().load_state_dict(own | {k: state[k] for k in own.keys() & state}, strict)

    model = Forgiving({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    with refused(model, "nothing was loaded") as caught:
        load_state_dict(model, linears("old", "c").state_dict())
    assert caught.value.report == LoadReport(["b.weight", "b.bias"], ["c.weight", "c.bias"])
    assert load_state_dict(model, source := linears("old", "b").state_dict()) == LoadReport()
    assert torch.equal(model.a.weight, source["old.weight"])


def test_a_lenient_load_skips_what_the_code_cannot_take():
    class Exacting(nn.ModuleDict):
        def load_state_dict(self, state, strict):
            for key, value in state.items():
                self.get_parameter(key).data.copy_(value)

    model, source = Exacting({"a": nn.Linear(2, 2)}), linears("a", "z").state_dict()
    with refused(model, r"(?s)put back\. AttributeError.*Unexpected"):
        load_state_dict(model, source)
    assert load_state_dict(model, source, strict=False).unexpected_keys == ["z.weight", "z.bias"]
    assert torch.equal(model.a.weight, source["a.weight"])


def test_a_key_that_the_code_makes_up():
    model = nn.Linear(2, 2)
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(more=1))
    with refused(model, "made a key that it has no place for: more"):
        load_state_dict(model, nn.Linear(2, 2).state_dict())


WRITES = {
    "copy": lambda weight, value: weight.data.copy_(value * 2),
    "index": lambda weight, value: weight.data.__setitem__(..., value * 2),
    "data": lambda weight, value: setattr(weight, "data", value * 2),
    "numbers": lambda weight, value: weight.data.copy_(torch.tensor(value.tolist()) * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_code_and_hooks_run_once_a_load_with_the_checkpoints_values(write):
    class Doubles(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            seen.append(state[f"{prefix}weight"].clone())
            WRITES[write](self.weight, state[f"{prefix}weight"])

    model, seen, calls = nn.Sequential(Doubles(2, 2, bias=False)), [], []
    model.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    model.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    source = {"0.weight": torch.randn(2, 2)}
    for _ in range(2):
        assert load_state_dict(model, source) == LoadReport()
    assert torch.equal(model[0].weight, source["0.weight"] * 2)
    with refused(model, "surplus"):
        load_state_dict(model, {"0.weight": source["0.weight"], "surplus": torch.ones(1)})
    assert calls == ["before", "after"] * 3
    assert [torch.equal(value, source["0.weight"]) for value in seen] == [True] * 3


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def get_extra_state(self):
        return self.generator.get_state()

    def set_extra_state(self, state):
        self.generator.set_state(state)


def test_a_refusal_leaves_modules_attributes_and_tensors_as_they_were():
    def meddle(module, *_):
        del model["c"], model["a"].note
        model["d"], model["a"].weight = nn.ReLU(), nn.Parameter(torch.ones(1))
        model["a"].bias.requires_grad_(False).add_(1)
        module.history.append(2), module.kinds.add(2), module.table.zero_()
        module.helper.count = 2
        module.counts["a"] += 1
        raise ValueError("halfway")

    def build(seed, first):
        parts = {"a": nn.Linear(2, 2), "first": first, "random": Random(seed), "counter": Counter()}
        return nn.ModuleDict({**parts, "b": nn.ReLU(), "c": nn.Linear(2, 2)})

    model, source = build(1, nn.LazyLinear(2)), build(2, nn.Linear(3, 2)).state_dict()
    model.a.note, model.b.helper = 1, types.SimpleNamespace(count=1)
    model.b.history, model.b.kinds, model.b.table = [1], {1}, torch.ones(2)
    model.b.counts = collections.Counter(a=1)
    model.b.register_load_state_dict_post_hook(meddle)
    modules, parameters = list(model.named_modules()), list(model.parameters())
    attributes = [dict(vars(module)) for _, module in modules]
    values = copy.deepcopy({k: v for k, v in model.state_dict().items() if "first" not in k})
    with pytest.raises(CheckpointError, match=r"put back\. ValueError: halfway"):
        load_state_dict(model, source)
    assert list(model.named_modules()) == modules
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    for (_, module), before in zip(modules, attributes, strict=True):
        assert {k: id(v) for k, v in vars(module).items()} == {k: id(v) for k, v in before.items()}
    assert_same({key: model.state_dict()[key] for key in values}, values)
    assert (model.b.history, model.b.kinds, model.b.helper.count) == ([1], {1}, 1)
    assert (model.b.table.tolist(), model.a.bias.requires_grad) == ([1, 1], True)
    assert model.b.counts == {"a": 1}
    assert model.first(torch.ones(7)).shape == (2,)


def test_an_error_says_so_if_a_value_cannot_be_put_back():
    class Remote(nn.Module):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[f"{prefix}count"] = torch.tensor(store[0])

        def _load_from_state_dict(self, state, prefix, *rest):
            store[0] = state[f"{prefix}count"].item()
            raise ValueError("halfway")

    store = [1]
    with pytest.raises(CheckpointError, match=r"^Remote now has a mix.*count could not be put"):
        load_state_dict(Remote(), {"count": torch.tensor(2)})


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_refusal_under_fsdp1(use_orig_params, process_group):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    model, x = fsdp1(build(), use_orig_params=use_orig_params), torch.randn(3, 2)
    before = model(x)
    before.sum().backward()
    drop = model.module[1].register_load_state_dict_pre_hook(lambda _, s, *rest: s.clear())
    with drop, refused(model, "did not load 2"):
        load_state_dict(model, build().state_dict())
    assert torch.equal(model(x), before)
    fail = model.module[1].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with fail, refused(model, "put back"):
        load_state_dict(model, build().state_dict())
    assert torch.equal(model(x), before)
    load_state_dict(model, (trained := build()).state_dict())
    assert torch.equal(model(x), trained(x))


@pytest.fixture
def backed_up(monkeypatch):
    """The shapes of the tensors of which a load keeps a copy."""

    def record(self, *args):
        stock(self, *args)
        shapes[:] = (tuple(saved.shape) for _, saved in self._copies.values())

    shapes, stock = [], backup.Backup.__init__
    monkeypatch.setattr(backup.Backup, "__init__", record)
    return shapes


LIBRARY_LAYERS = {
    "batch norm": (lambda: nn.BatchNorm1d(3), 0),
    "torch": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), 3),
    "torchvision": (lambda: torchvision.ops.FrozenBatchNorm2d(3), 4),
    "transformers": (lambda: DetrFrozenBatchNorm2d(3), 4),
}


@pytest.mark.parametrize("name", LIBRARY_LAYERS)
def test_a_librarys_loading_code_costs_a_backup_of_its_layer_alone(name, backed_up):
    layer, count = LIBRARY_LAYERS[name]
    model, saved = (nn.Sequential(nn.Linear(2, 2), layer()) for _ in range(2))
    source = {key: value + 1 for key, value in saved.state_dict().items()}
    assert load_state_dict(model, source) == LoadReport()
    assert [shape[0] for shape in backed_up] == [3] * count
    assert_same(model.state_dict(), source)


def test_a_hook_that_changes_a_sibling_is_undone_after_a_deep_copy_too():
    def meddle(module, *_):
        module.siblings[0].weight.data.numpy().fill(0)
        raise ValueError("halfway")

    model = linears("a", "b")
    model.b.siblings = [model.a]
    model.b.register_load_state_dict_pre_hook(meddle)
    for one in model, copy.deepcopy(model):
        with refused(one, "halfway"):
            load_state_dict(one, linears("a", "b").state_dict())


def test_a_hook_that_writes_through_a_view_that_it_made_earlier_is_undone():
    model = linears("a", "b")
    view = model.a.weight.detach()
    model.b.register_load_state_dict_post_hook(lambda *_: (view.zero_(), 1 / 0))
    with refused(model, "put back"):
        load_state_dict(model, linears("a", "b").state_dict())


@pytest.mark.parametrize("swaps", [False, True])
def test_a_hook_sees_other_modules_as_it_would_in_torch(swaps):
    def build():
        model = linears("before", "hooked", "after")

        def remember(module, keys):
            module.seen = model.before.weight.sum() + model.after.weight.sum(), [*keys.missing_keys]

        model.hooked.register_load_state_dict_post_hook(remember)
        return model

    source, ours, theirs = snapshot(build()), build(), build()
    theirs.load_state_dict(ours.state_dict())
    with ours.after.register_load_state_dict_post_hook(lambda *_: 1 / 0), refused(ours, "Zero"):
        load_state_dict(ours, source)
    theirs.load_state_dict(source)
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        with torch.no_grad():
            load_state_dict(ours, source)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert ours.hooked.seen == theirs.hooked.seen
    assert_same(ours.state_dict(), source)


@pytest.mark.parametrize("kind", ["expanded", "inference"])
def test_a_tensor_that_cannot_be_written_to(kind):
    model = linears("a", "b")
    with torch.inference_mode(kind == "inference"):
        model.b.register_buffer("table", torch.zeros(1).expand(2 if kind == "expanded" else 1))
    source = linears("a", "b").state_dict() | {"b.table": torch.zeros(model.b.table.shape)}
    with refused(model, "put back"):
        load_state_dict(model, source)


def test_code_that_copies_the_keys_it_knows_hides_no_other():
    class Picks(nn.ModuleDict):
        def load_state_dict(self, state, strict):
            own = self.state_dict()
            for key, value in state.items():
                if key.startswith("old.") or key == "b.weight":
                    own[key.replace("old", "a")].copy_(value)

    model = Picks({name: nn.Linear(2, 2) for name in "abc"})
    for _ in range(2):
        report = load_state_dict(model, source := snapshot(linears("old", "b")), strict=False)
        assert report == LoadReport(missing_keys=["c.weight", "c.bias", "b.bias"])
        assert load_state_dict(model, source, strict=False) == report
        assert torch.equal(model.a.bias, source["old.bias"])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_layer_that_renames_a_sharded_weight(device, process_group):
    with torch.device(device):
        model = nn.Sequential(collections.OrderedDict(net().items()))
    source = old_source()
    assert load_state_dict(fsdp2(model), source) == LoadReport()
    loaded = [value.full_tensor() for value in model.state_dict().values()]
    assert_same(dict(enumerate(loaded)), dict(enumerate(source.values())))


def test_fsdp2_alone_needs_no_backup(backed_up, process_group):
    load_state_dict(model := fsdp2(linears("a")), source := linears("a").state_dict())
    assert backed_up == []
    assert torch.equal(model.a.weight.full_tensor(), source["a.weight"])
