"""After a simulation the model works, wherever its code has cached a tensor."""

import functools
import types

import pytest
import torch
from torch import nn

from modelkit import amp
from tests.audit.models import Apply, activations, mlp
from tests.marks import needs_simulation

pytestmark = needs_simulation
TABLES, OUTPUTS, LATEST = {}, [], None
HIDDEN = types.SimpleNamespace(stores=[{}])


def make(size, device):
    return torch.arange(size, device=device).float().sin()


def memoised(function):
    def wrapper(size, device):
        if size not in results:
            results[size] = (function(size, device),)
        return results[size][0]

    results = wrapper.results = {}
    return wrapper


cached, bounded, decorated = functools.cache(make), functools.lru_cache(2)(make), memoised(make)


class Net(nn.Linear):
    table = None

    def __init__(self, way):
        super().__init__(4, 4)
        self.way = way

    def forward(self, x):
        return super().forward(x) * getattr(self, self.way)(x.device)

    def in_a_cache(self, device):
        return cached(4, device) + bounded(4, device)

    @functools.cache  # noqa: B019
    def in_a_methods_cache(self, device):
        return make(4, device) * self.bias.detach()

    def in_a_closure(self, device):
        return decorated(4, device)

    def in_a_global_dict(self, device):
        return TABLES.setdefault("sin", make(4, device))

    def in_a_global(self, device):
        global LATEST
        LATEST = make(4, device) if LATEST is None else LATEST
        return LATEST

    def in_the_class(self, device):
        Net.table = make(4, device) if Net.table is None else Net.table
        return Net.table

    def from_the_cpu(self, device):
        return HIDDEN.stores[0].setdefault("sin", make(4, "cpu")).to(device)

    def out_of_reach(self, device):
        return HIDDEN.stores[0].setdefault("sin", make(4, device))


@pytest.fixture(autouse=True)
def _cold_caches(monkeypatch):
    monkeypatch.setattr(Net, "table", None)
    monkeypatch.setitem(globals(), "LATEST", None)
    for store in TABLES, OUTPUTS, HIDDEN.stores[0], decorated.results:
        store.clear()


@pytest.mark.parametrize("way", [name for name in vars(Net) if name.startswith(("in_", "from_"))])
def test_the_model_works_afterwards(way):
    model, x = Net(way), torch.randn(2, 4)
    report = amp.audit(model, x, simulate="cuda")
    assert activations(report)
    assert amp.audit(model, x, simulate="cuda") == report
    output = model(x)
    assert type(output) is torch.Tensor
    factor = {"in_a_cache": 2, "in_a_methods_cache": model.bias}.get(way, 1)
    torch.testing.assert_close(output, nn.Linear.forward(model, x) * make(4, "cpu") * factor)


def test_also_after_a_pass_that_failed():
    net, x = Net("in_a_global_dict"), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="reads or branches"):
        amp.audit(Apply(lambda self, x: self.net(x).sum().item(), net=net), x, simulate="cuda")
    assert type(net(x)) is torch.Tensor


def test_a_hooks_global_records_keep_what_they_had():
    model, args = mlp()
    model[0].register_forward_hook(lambda _, __, output: OUTPUTS.append(output.detach()))
    model(*args)
    before = list(OUTPUTS)
    assert amp.audit(model, args, simulate="cuda").advice
    assert list(map(id, OUTPUTS)) == list(map(id, before))


def test_a_store_that_is_out_of_reach_is_an_error():
    model, x = nn.Sequential(Net("out_of_reach")), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match=r"^A simulated tensor of 0 \(Net\) is.*Clear that"):
        amp.audit(model, x, simulate="cuda")
    HIDDEN.stores[0].clear()
    assert type(model(x)) is torch.Tensor
    assert activations(amp.audit(model, x))
