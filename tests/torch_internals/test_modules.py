from copy import deepcopy

import pytest
import torch
from torch import nn

from modelkit._torch import modules, storage


def test_slots_are_the_modules_own_and_hold_none():
    layer = nn.BatchNorm1d(2, affine=False)
    layer.register_module("gone", None)
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert modules.child_slots(layer) == {"gone": None}
    assert modules.parameter_slots(layer) == {"weight": None, "bias": None}
    modules.parameter_slots(layer)["weight"] = weight = nn.Parameter(torch.ones(2))
    modules.buffer_slots(layer)["running_mean"] = mean = torch.ones(2)
    assert layer.weight is weight
    assert layer.running_mean is mean
    assert modules.is_unsaved_buffer(layer, "table")
    assert not modules.is_unsaved_buffer(layer, "running_mean")


@pytest.mark.parametrize(
    ("kind", "method"),
    {
        "forward": "forward",
        "forward_pre": "forward_pre",
        "backward": "full_backward",
        "backward_pre": "full_backward_pre",
        "state_dict": "state_dict_post",
        "state_dict_pre": "state_dict_pre",
        "load_state_dict_pre": "load_state_dict_pre",
        "load_state_dict_post": "load_state_dict_post",
    }.items(),
)
def test_hooks(kind, method):
    layer = nn.ReLU()
    with getattr(layer, f"register_{method}_hook")(lambda *args: None) as handle:
        assert list(modules.hooks(layer, kind)) == [handle.id]
    assert not modules.hooks(layer, kind)


@pytest.mark.parametrize("kind", ["load_state_dict_pre", "load_state_dict_post"])
def test_the_function_behind_a_load_hook(kind):
    getattr(layer := nn.ReLU(), f"register_{kind}_hook")(print)
    [hook] = modules.hooks(deepcopy(layer), kind).values()
    assert modules.registered_function(hook) is print


class Counter(nn.Module):
    _version = 7

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


def test_what_a_state_dict_holds():
    state = Counter().state_dict()
    assert list(state) == [modules.EXTRA_STATE]
    assert modules.stored_metadata(state) == {"": {"version": 7}}
    assert modules.stored_metadata(dict(state)) is None
    assert Counter().load_state_dict(state) == modules.clean_load_result()


def test_torch_reads_the_metadata_that_we_set():
    layer, seen = Counter(), []
    layer.register_load_state_dict_pre_hook(lambda *args: seen.append(args[3]))
    state = layer.state_dict()
    modules.set_metadata(state, {"": {"version": 3}})
    layer.load_state_dict(state)
    assert seen == [{"version": 3}]


@pytest.mark.parametrize("name", [*modules.SAVERS, *modules.LOADERS])
def test_saving_and_loading_go_through_these_methods(name):
    calls = []

    def method(*args, **kwargs):
        calls.append(name)
        return getattr(nn.Module, name)(*args, **kwargs)

    layer = type("Layer", (nn.Module,), {name: method})()
    layer.load_state_dict(layer.state_dict())
    assert calls == [name]


def test_replicas(replica_device):
    layer = nn.Linear(2, 2, bias=False).to(replica_device)
    (replica,) = nn.parallel.replicate(layer, [0])
    imitation = modules.replica_with(layer, {"weight": replica.weight})
    for copy in replica, imitation:
        assert modules.is_replica(copy)
        assert modules.replicated_parameters(copy)["weight"] is replica.weight
    assert not modules.is_replica(layer)
    assert modules.replicated_parameters(layer) is None


def test_a_parents_conversion_reaches_the_interceptor():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []

    def intercept(module, change):
        seen.append(change(torch.ones(1)).dtype)
        return modules.convert(module, torch.Tensor.double)

    modules.intercept_conversions(model[0], intercept)
    assert (model.half()[0].weight.dtype, seen) == (torch.float64, [torch.float16])
    modules.release_conversions(model[0])
    assert model.half()[0].weight.dtype == torch.float16


def test_a_class_hears_of_a_conversion_as_it_does_of_half():
    class Listener(nn.Linear):
        def _apply(self, change):
            heard.append(change(torch.ones(1)).dtype)
            return super()._apply(change)

    heard, layer = [], Listener(1, 1)
    modules.announce_conversion(layer.half())
    assert (heard, layer.weight.dtype) == ([torch.float16, torch.float32], torch.float16)


def test_storage_id_on_the_meta_device():
    a, b = torch.empty(2, 2, device="meta"), torch.empty(2, 2, device="meta")
    assert storage.storage_id(a) == storage.storage_id(a.t()) != storage.storage_id(b)


def test_swapping_keeps_class_and_attributes():
    weight = nn.Parameter(torch.empty(2, device="meta"))
    weight.note = 1
    storage.swap_contents(weight, torch.ones(2))
    assert (type(weight), weight.note, weight.tolist()) == (nn.Parameter, 1, [1, 1])
