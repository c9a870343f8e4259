import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.utils import copy_model_state
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict, state_dict
from tests.checkpoint.models import Model, assert_same, linears, refused, snapshot
from tests.wrapping import WRAPPERS, Registered, data_parallel, fsdp1


@pytest.fixture(params=["outside", "inside", "both"])
def wrapped(request, wrap):
    """Builds a Model with wrappers, and gives the state dict that it would have without."""

    def build(seed):
        torch.manual_seed(seed)
        bare = snapshot(Model())
        torch.manual_seed(seed)
        model = Model() if request.param == "outside" else Model(wrap)
        return model if request.param == "inside" else wrap(model), bare

    return build


def test_state_dict_is_the_bare_models(wrapped):
    model, bare = wrapped(1)
    state = state_dict(model)
    assert_same(state, bare)
    assert dict(state._metadata) == dict(bare._metadata)
    plain = Model()
    plain.load_state_dict(state)
    assert_same(plain.state_dict(), bare)


def test_load_into_a_wrapped_model(wrapped):
    model, _ = wrapped(1)
    source = snapshot(Model())
    assert load_state_dict(model, source) == LoadReport()
    assert_same(state_dict(model), source)


def test_load_from_a_wrapped_model(wrapped):
    other, bare = wrapped(1)
    for model in Model(), WRAPPERS["compile"](Model(data_parallel)):
        load_state_dict(model, other.state_dict())
        assert_same(state_dict(model), bare)


def test_monai_copies_nothing_from_a_compiled_model():
    trained, model = linears(*"abcd"), linears(*"abcd")
    compiled = WRAPPERS["compile"](trained)
    _, copied, skipped = copy_model_state(model, compiled)
    assert (len(copied), len(skipped)) == (0, 8)
    load_state_dict(model, compiled.state_dict())
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("names", [["module"], ["module.module"], ["module", "module.module"]])
@pytest.mark.parametrize("depth", range(3))
def test_an_only_child_called_module(names, depth):
    source = trained = linears(*names)
    for _ in range(depth):
        source = data_parallel(source)
    for model in linears(*names), data_parallel(linears(*names)):
        load_state_dict(model, source.state_dict())
        assert_same(state_dict(model), trained.state_dict())


TREES = st.recursive(
    st.just({}),
    lambda trees: st.dictionaries(st.sampled_from(["a", "module", "inner"]), trees, min_size=1),
    max_leaves=6,
)


@settings(deadline=None, max_examples=300)
@given(TREES, st.data())
@pytest.mark.slow
def test_any_tree_with_wrappers_anywhere(tree, data):
    weighted = {}

    def build(tree, path, seed, wrappers):
        module = nn.Module()
        if weighted.setdefault(path, not tree or data.draw(st.booleans())):
            module.weight = nn.Parameter(torch.tensor([seed, list(weighted).index(path)]).float())
        for name, subtree in tree.items():
            module.add_module(name, build(subtree, (*path, name), seed, wrappers))
        for wrapper in data.draw(st.lists(st.sampled_from(wrappers), max_size=2)):
            module = wrapper(module)
        return module

    wrappers = [data_parallel, Registered, WRAPPERS["checkpoint"]]
    bare = build(tree, (), 1, [lambda module: module]).state_dict()
    source, model = build(tree, (), 1, wrappers), build(tree, (), 2, wrappers)
    assert_same(state_dict(source), bare)
    load_state_dict(model, source.state_dict())
    assert_same(state_dict(model), bare)


def test_the_models_own_methods_run_under_a_wrapper():
    class Versioned(nn.Linear):
        def state_dict(self):
            return {**super().state_dict(), "version": self.version}

        def load_state_dict(self, state, strict):
            self.version = state.pop("version")
            return super().load_state_dict(state, strict)

    old, new = Versioned(2, 2), Versioned(2, 2)
    old.version, new.version = 1, 2
    load_state_dict(data_parallel(new), state_dict(data_parallel(old)))
    assert_same(new.state_dict(), old.state_dict())


def test_what_a_wrapper_holds_itself_is_kept():
    def build():
        wrapper = Registered(nn.Linear(2, 2))
        wrapper.register_buffer("calls", torch.randn(1))
        return wrapper

    source, model = build(), build()
    assert list(state_dict(source)) == ["calls", "weight", "bias"]
    for state in state_dict(source), source.state_dict():
        load_state_dict(model := build(), state)
        assert_same(model.state_dict(), source.state_dict())
    model.register_buffer("bias", torch.ones(1))
    with pytest.raises(CheckpointError, match=r"'bias' and 'inner\.bias' are both 'bias'"):
        state_dict(model)


def test_a_key_with_and_without_a_wrappers_prefix_collides():
    model = linears("a", "b")
    source = {**linears("a", "b").state_dict(), "module.a.bias": torch.ones(2)}
    with refused(model, r"a\.bias from a\.bias and module\.a\.bias") as caught:
        load_state_dict(model, source)
    assert caught.value.report == LoadReport(colliding_keys=["a.bias"])


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_runs_on_the_loaded_weights(use_orig_params, process_group):
    trained = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.Linear(2, 2), fsdp1(nn.Linear(2, 2), use_orig_params=use_orig_params))
    model = fsdp1(model, use_orig_params=use_orig_params)
    x = torch.randn(3, 2)
    model(x).sum().backward()
    load_state_dict(model, copy.deepcopy(trained.state_dict()))
    assert torch.equal(model(x), trained(x))
