import itertools

import pytest
import torch
from diffusers import ConsistencyDecoderVAE
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn

from modelkit import named_buffers, named_modules, named_parameters, tied_parameters
from tests.samples import Net
from tests.wrapping import fabric

ITERATORS = [named_modules, named_parameters, named_buffers]


def identities(pairs):
    return [(name, id(value)) for name, value in pairs]


def names(pairs):
    return [name for name, _ in pairs]


@st.composite
def trees(draw):
    """Modules with shared children, tied tensors and None in every kind of slot."""
    parameters = [None, *(nn.Parameter(torch.zeros(1)) for _ in range(4))]
    buffers = [None, *(torch.zeros(1) for _ in range(4))]
    modules = [None]
    for _ in range(draw(st.integers(1, 6))):
        module = nn.Module()
        for register, pool, keys in [
            (module.register_parameter, parameters, ["w", "b"]),
            (module.register_buffer, buffers, ["mean", "var"]),
            (module.register_module, modules[::-1], ["0", "module", "head"]),
        ]:
            for key in draw(st.lists(st.sampled_from(keys), unique=True)):
                register(key, draw(st.sampled_from(pool)))
        modules.append(module)
    return modules[-1]


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(trees(), st.sampled_from(["", "net"]), st.booleans(), st.booleans(), st.booleans())
def test_names_and_order_are_torchs(model, prefix, recurse, remove_duplicate, unwrap):
    for iterate in ITERATORS:
        options = {"remove_duplicate": remove_duplicate}
        if iterate is not named_modules:
            options["recurse"] = recurse
        expected = getattr(model, iterate.__name__)(prefix=prefix, **options)
        actual = iterate(model, prefix, unwrap=unwrap, **options)
        assert identities(actual) == identities(expected)


@pytest.mark.parametrize("iterate", ITERATORS)
class TestEachIterator:
    def test_none_gives_nothing(self, iterate):
        assert list(iterate(None)) == list(iterate(None, unwrap=True)) == []

    def test_bad_arguments_raise_at_the_call(self, iterate):
        with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module, but got dict"):
            iterate({})
        with pytest.raises(TypeError, match="prefix must be a string"):
            iterate(Net(), False)

    def test_wrappers_are_named_as_torch_names_them(self, iterate, wrap):
        model = wrap(nn.Sequential(nn.BatchNorm1d(2)))
        # A checkpoint wrapper overrides named_parameters, which torch ignores below the root.
        expected = getattr(nn.Module, iterate.__name__)(model)
        assert identities(iterate(model)) == identities(expected)

    @pytest.mark.parametrize("remove_duplicate", [True, False])
    def test_unwrap_gives_the_bare_models_names(self, iterate, wrap, remove_duplicate):
        norm, net = nn.BatchNorm1d(2), Net()
        bare = nn.ModuleDict({"module": norm, "gap": None, "net": net, "again": norm})
        parts = {"module": wrap(norm), "gap": None, "net": wrap(net), "again": norm}
        wrapped = nn.DataParallel(nn.ModuleDict(parts))
        actual = list(iterate(wrapped, "p", unwrap=True, remove_duplicate=remove_duplicate))
        expected = list(iterate(bare, "p", remove_duplicate=remove_duplicate))
        assert names(actual) == names(expected)
        assert identities(actual)[1:] == identities(expected)[1:]


def test_unwrap_without_recursion_reads_the_model(wrap):
    model = nn.Linear(2, 2)
    model.child = nn.Linear(2, 2)
    assert names(named_parameters(wrap(model), recurse=False, unwrap=True)) == ["weight", "bias"]
    assert names(named_parameters(wrap(model), recurse=False)) == []


def test_unwrap_loses_nothing_that_a_wrapper_holds():
    wrapped = nn.DataParallel(nn.Linear(2, 2, bias=False))
    wrapped.gain = nn.Parameter(torch.ones(1))
    wrapped.head = nn.Linear(2, 2, bias=False)
    assert names(named_parameters(wrapped, unwrap=True)) == ["gain", "weight", "head.weight"]


def test_a_replicas_weights(replica_device):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model.register_module("gap", None)
    model.to(replica_device)
    model[2].weight = model[0].weight
    replica = nn.parallel.replicate(model, [0, 0])[1]
    assert list(replica.parameters()) == []
    for iterate, remove_duplicate in itertools.product(ITERATORS, [True, False]):
        expected = iterate(model, remove_duplicate=remove_duplicate)
        assert names(iterate(replica, remove_duplicate=remove_duplicate)) == names(expected)
    assert dict(named_parameters(replica))["0.weight"] is replica[0].weight


def test_a_compiled_wrapper_does_not_repeat_a_replicas_weights(replica_device):
    replica = nn.parallel.replicate(nn.Linear(2, 2, bias=False).to(replica_device), [0, 0])[1]
    compiled = torch.compile(replica, backend="eager")
    assert names(named_parameters(compiled, remove_duplicate=False)) == ["_orig_mod.weight"]


@pytest.mark.parametrize("remove_duplicate", [True, False])
def test_ends_on_a_cycle(remove_duplicate):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].parent = model
    assert names(named_modules(model, remove_duplicate=remove_duplicate)) == ["", "0"]
    assert names(named_parameters(model, remove_duplicate=remove_duplicate)) == ["0.weight"]


def test_depth_is_not_bound_by_the_recursion_limit():
    model = nn.Linear(2, 2, bias=False)
    for _ in range(5000):
        model = nn.Sequential(model)
    assert names(named_parameters(model)) == ["0." * 5000 + "weight"]


def test_parameters_can_be_replaced_on_the_way():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(50)))
    for name, _ in named_parameters(model):
        model[int(name.partition(".")[0])].weight = nn.Parameter(torch.full((1, 1), 7.0))
    assert [parameter.item() for parameter in model.parameters()] == [7] * 50


def test_modules_can_be_replaced_on_the_way():
    """Python hands a dead module's id to a new one, which must not then count as seen."""
    model = nn.Sequential(*(nn.ReLU() for _ in range(50)))
    visited = []
    for name, _ in itertools.islice(named_modules(model), 1, None):
        visited.append(name)
        model[int(name)] = nn.Tanh()
        model[min(int(name) + 1, 49)] = nn.ReLU()
    assert visited == [str(index) for index in range(50)]


@pytest.mark.parametrize("iterate", [named_parameters, named_buffers])
def test_inside_a_compiled_function(iterate):
    model = nn.Sequential(nn.BatchNorm1d(2), None, nn.Linear(2, 2))

    def total(x):
        return x + sum(tensor.sum() for _, tensor in iterate(model))

    compiled = torch.compile(total, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(torch.ones(1)), total(torch.ones(1)))


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(trees())
def test_tied_parameters_are_all_names_of_one_tensor(model):
    everything = list(model.named_parameters(remove_duplicate=False))
    groups = [[name for name, q in everything if q is p] for p in model.parameters()]
    assert tied_parameters(model) == [group for group in groups if len(group) > 1]


def test_tied_parameters_of_shared_layers_replicas_and_cycles(replica_device):
    layer, head = nn.Linear(2, 2), nn.Linear(2, 2)
    head.weight = layer.weight
    model = nn.Sequential(layer, None, layer, head).to(replica_device)
    expected = [["0.weight", "2.weight", "3.weight"], ["0.bias", "2.bias"]]
    assert tied_parameters(model) == expected
    assert tied_parameters(nn.parallel.replicate(model, [0, 0])[1]) == expected
    head.parent = model
    assert tied_parameters(model) == expected


def test_tied_parameters_of_nothing():
    assert tied_parameters(None) == []
    with pytest.raises(TypeError, match="but got dict"):
        tied_parameters({})


def test_fabric_holding_its_model_twice_is_no_tie():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].bias = model[0].bias
    assert tied_parameters(fabric(model)) == [["_forward_module.0.bias", "_forward_module.1.bias"]]


def test_a_real_model_with_a_none_submodule():
    with torch.device("meta"):
        model = ConsistencyDecoderVAE()

    def visit_unchecked(module):
        for child in module._modules.values():
            visit_unchecked(child)

    # This is how accelerate 0.34 walked a model in find_tied_parameters.
    with pytest.raises(AttributeError, match="'NoneType' object"):
        visit_unchecked(model)
    assert tied_parameters(model) == []
    model.twin = model.quant_conv
    assert tied_parameters(model) == [
        [f"quant_conv.{key}", f"twin.{key}"] for key in ("weight", "bias")
    ]
    for iterate in ITERATORS:
        expected = getattr(model, iterate.__name__)(remove_duplicate=False)
        assert identities(iterate(model, remove_duplicate=False)) == identities(expected)
