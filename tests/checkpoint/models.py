"""Small models that differ in every stored value, and ways to compare them."""

import ast
import contextlib
import copy
import re

import pytest
import torch
from torch import nn

from modelkit import CheckpointError


class Counter(nn.Module):
    _version = 7

    def __init__(self):
        super().__init__()
        self.seen = {"steps": torch.randint(10**9, ()).item()}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Model(nn.Module):
    """`module` and `module.module` are real children, with the same keys as their parents."""

    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = nn.Linear(2, 2)
        self.module.module = nn.Linear(2, 2)
        self.body = wrap(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Counter()))
        for buffer in self.buffers():
            buffer.random_(1, 10**6)


def linears(*names, width=2):
    """A model with a linear layer at each dotted path."""
    root = nn.Module()
    for name in names:
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if parent not in module._modules:
                module.add_module(parent, nn.Module())
            module = module._modules[parent]
        module.add_module(leaf, nn.Linear(2, width))
    return root


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[key], value, rtol=0, atol=0, msg=key)
        else:
            assert actual[key] == value, key


def advised(error, option):
    """Each value that an error's message prints for an option, as Python would read it."""
    found = re.findall(rf"\b{option}=(\{{.*?\}}|\(.*?\)|'.*?')", str(error))
    return [ast.literal_eval(text) for text in found]


def shaken(model):
    """Give every floating weight another value, as training would."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    return model.eval()


@contextlib.contextmanager
def refused(model, match, error=CheckpointError):
    """The block raises, and leaves `model` as it was."""
    before = snapshot(model)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert_same(model.state_dict(), before)
