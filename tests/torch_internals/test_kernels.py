import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as global_hooks

from modelkit._torch import kernels, modules
from tests.precision import Meter


def test_dispatch_modes_are_noticed_and_can_be_hidden_from():
    assert not kernels.is_dispatch_watched()
    with Meter() as meter:
        assert kernels.is_dispatch_watched()
        with kernels.no_torch_dispatch():
            torch.ones(2)
    assert meter.peak == 0


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_counts_as_a_mode(pre_dispatch):
    seen = []
    make_fx(lambda: seen.append(kernels.is_dispatch_watched()), pre_dispatch=pre_dispatch)()
    assert seen == [True]


def test_jit_tracing():
    seen = [kernels.is_jit_tracing()]
    torch.jit.trace(lambda x: seen.append(kernels.is_jit_tracing()) or -x, torch.ones(1))
    assert seen[:2] == [False, True]


def test_symbolic_tensors():
    def describe(x):
        seen.append(kernels.is_symbolic(x))

    seen = []
    describe(torch.ones(2))
    with FakeTensorMode():
        describe(torch.ones(2))
    make_fx(describe, tracing_mode="symbolic")(torch.ones(2))
    assert seen == [False, False, True]


def test_memory_holds_values():
    assert kernels.memory_holds_values(torch.ones(2))
    assert not kernels.memory_holds_values(torch.ones(2, dtype=torch.cfloat).conj().imag)
    assert not kernels.memory_holds_values(torch._efficientzerotensor(2))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_any_hook_makes_a_call_indirect(kind, is_global, monkeypatch):
    # torch remembers for good which kind of global backward hook it has seen.
    monkeypatch.setattr(global_hooks, "_global_is_full_backward_hook", None)
    layer = nn.ReLU()
    owner, prefix = (global_hooks, "register_module") if is_global else (layer, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert not kernels.is_called_directly(layer)
    assert kernels.is_called_directly(layer)


def test_compiling_or_overriding_makes_a_call_indirect():
    class Loud(nn.ReLU):
        def __call__(self, x):
            return super().__call__(x)

    layer = nn.ReLU()
    layer.compile(backend="eager")
    assert not kernels.is_called_directly(layer)
    assert not kernels.is_called_directly(Loud())


def test_instance_norm_rank():
    class Negated(nn.InstanceNorm1d):
        def _apply_instance_norm(self, input):
            return -input

    classes = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, Negated
    assert [modules.instance_norm_rank(cls(1)) for cls in classes] == [3, 4, 5, None]
    assert Negated(1)(torch.ones(1, 1, 2)).sum() == -2
