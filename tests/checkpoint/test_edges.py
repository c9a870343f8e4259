import pytest
import torch
from torch import nn

from modelkit import load_state_dict, state_dict
from tests.wrapping import Registered


def test_an_interrupt_puts_the_weights_back_and_is_not_wrapped():
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    before = model[0].weight.item()
    handle = model[1].register_load_state_dict_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_state_dict(model, {key: value + 1 for key, value in model.state_dict().items()})
    assert model[0].weight.item() == before


def test_a_wrappers_own_extra_state():
    class Counting(Registered):
        steps = 0

        def get_extra_state(self):
            return self.steps

        def set_extra_state(self, steps):
            self.steps = steps

    old, new = (nn.Sequential(Counting(nn.Linear(1, 1))) for _ in range(2))
    old[0].steps = 3
    load_state_dict(new, state_dict(old))
    assert (new[0].steps, new[0].inner.weight) == (3, old[0].inner.weight)


def test_a_buffer_may_hold_what_its_dtype_cannot():
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(1, dtype=torch.float16))
    load_state_dict(model, {"mask": torch.tensor([-1e9])})
    assert model.mask == -torch.inf
