"""Models with loading code and hooks of their own."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modelkit import CheckpointError, LoadReport, load_state_dict, state_dict
from tests.checkpoint.models import Counter, Model, assert_same, linears, refused, snapshot
from tests.wrapping import WRAPPERS, Registered


def without_b(state):
    return {key: value for key, value in state.items() if not key.startswith("b.")}


class Filters(nn.Sequential):
    def load_state_dict(self, state, strict):
        return super().load_state_dict(without_b(state), strict)


class Silent(nn.Sequential):
    def load_state_dict(self, state, strict):
        super().load_state_dict(without_b(state), strict)


class Merges(nn.Sequential):
    def load_state_dict(self, state, strict):
        return super().load_state_dict(self.state_dict() | without_b(state), strict)


class Assigns(nn.Sequential):
    def load_state_dict(self, state, strict):
        self.a.scratch.add_(1)
        self.a.bias.data = torch.zeros(2)
        return super().load_state_dict(without_b(state), strict, assign=True)


def hooked():
    model = nn.Sequential()
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("b.weight"))
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("b.bias"))
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


def patched():
    model = nn.Sequential()
    stock = model.load_state_dict
    model.load_state_dict = lambda state, strict: stock(without_b(state), strict)
    return model


@pytest.fixture(params=[Filters, Silent, Merges, Assigns, hooked, patched])
def dropping(request):
    model = request.param()
    model.a, model.b = nn.Linear(2, 2), nn.Linear(2, 2)
    model.a.register_buffer("scratch", torch.zeros(1), persistent=False)
    return model


def test_a_key_that_the_model_drops_is_an_error_and_all_is_put_back(dropping):
    held = [(tensor, tensor.data_ptr()) for tensor in dropping.parameters()]
    with refused(dropping, r"did not load 2 of them, such as b\.weight") as caught:
        load_state_dict(dropping, linears("a", "b").state_dict())
    assert caught.value.report == LoadReport(missing_keys=["b.weight", "b.bias"])
    for now, (tensor, address) in zip(dropping.parameters(), held, strict=True):
        assert now is tensor
        assert now.data_ptr() == address
    assert dropping.a.scratch == 0


def test_a_lenient_load_reports_what_the_model_dropped(dropping):
    source = linears("a", "b").state_dict()
    assert load_state_dict(dropping, source, strict=False).missing_keys == ["b.weight", "b.bias"]
    assert torch.equal(dropping.a.weight, source["a.weight"])


def test_the_advice_to_ignore_it():
    model, source = Filters(), linears("a", "b").state_dict()
    model.a, model.b = nn.Linear(2, 2), nn.Linear(2, 2)
    with refused(model, "name them in ignore"):
        load_state_dict(model, source, strict=False, ignore="a")
    load_state_dict(model, source, ignore="b")
    assert torch.equal(model.a.weight, source["a.weight"])


def test_dropped_extra_state():
    model = nn.Sequential(nn.Linear(1, 1), Counter())
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("1._extra_state"))
    with refused(model, r"such as 1\._extra_state"):
        load_state_dict(model, nn.Sequential(nn.Linear(1, 1), Counter()).state_dict())


def test_a_loader_that_converts_values_can_load_one_source_twice():
    class Doubles(nn.Linear):
        def load_state_dict(self, state, strict):
            return super().load_state_dict({k: v.mul_(2) for k, v in state.items()}, strict)

    model, source = Doubles(2, 2), nn.Linear(2, 2).state_dict()
    for _ in range(2):
        assert load_state_dict(model, source) == LoadReport()
        assert torch.equal(model.weight, source["weight"] * 2)


def test_a_rollback_is_exact_although_the_model_saves_rounded_copies():
    def halve(module, state, *_):
        state.update({key: value.half() for key, value in state.items()})

    model = linears("a", "b")
    before = model.a.weight.clone()
    model.register_state_dict_post_hook(halve)
    model.b.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with refused(model, "ZeroDivisionError"):
        load_state_dict(model, linears("a", "b").state_dict())
    assert torch.equal(model.a.weight, before)


@pytest.mark.parametrize("raised", [RuntimeError, KeyboardInterrupt])
def test_a_failure_among_plain_copies_is_rolled_back(raised):
    class FailsAtLastKey(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_ and args[1] is source["b.bias"]:
                assert torch.equal(model.a.weight, source["a.weight"])
                raise raised("halfway")
            return func(*args, **kwargs or {})

    source, model = linears("a", "b").state_dict(), linears("a", "b")
    seen = CheckpointError if raised is RuntimeError else raised
    with refused(model, "halfway", seen), FailsAtLastKey():
        load_state_dict(model, source)


HOOKS = [
    "register_state_dict_pre_hook",
    "register_state_dict_post_hook",
    "register_load_state_dict_pre_hook",
    "register_load_state_dict_post_hook",
]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrappers_hooks_run_as_they_do_in_torch(name, hook, process_group):
    calls, source, model = [], snapshot(Model()), WRAPPERS[name](Model())
    getattr(model, hook)(lambda *_: calls.append(hook))
    model.load_state_dict(model.state_dict())
    runs_in_torch = bool(calls)
    calls.clear()
    if "load" in hook:
        load_state_dict(model, source)
        assert_same(state_dict(model), source)
    else:
        assert list(state_dict(model)) == list(source)
    assert len(calls) == 1 or not runs_in_torch


def test_a_registered_wrappers_own_methods_run():
    class Logged(Registered):
        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state, strict):
            self.loaded = list(state)
            return self.inner.load_state_dict(state, strict)

    load_state_dict(model := Logged(nn.Linear(2, 2)), source := nn.Linear(2, 2).state_dict())
    assert model.loaded == ["weight", "bias"]
    assert_same(model.state_dict(), source)
