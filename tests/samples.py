"""Output classes and a small model that several test modules, and their subprocesses, share."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from modelkit import ModelOutput


class Out(ModelOutput):
    sample: Tensor
    loss: Tensor | None = None


@dataclass
class Rich(ModelOutput):
    """Two required fields, an optional one between keys, and both other kinds of default."""

    sample: Tensor
    hidden: Any
    loss: Tensor | None = None
    extras: dict = field(default_factory=dict)
    scale: Any = 1


class Optionals(ModelOutput):
    a: Any = None
    b: Any = None
    c: Any = None


class Pair(ModelOutput):
    """Tensors only, with one that is usually absent between those that are present."""

    sample: Tensor
    hidden: Tensor
    mask: Tensor | None = None
    loss: Tensor | None = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.body = nn.Linear(3, 4)
            self.head = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        sample = self.head(hidden)
        return Pair(loss=sample.square().mean(1), hidden=hidden, sample=sample)


def batch(size=4, seed=1):
    return torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))


def assert_output(actual, expected, **tolerance):
    """Check type, key order, items and attributes, without relying on ModelOutput's own `==`."""
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    for name in expected.__dataclass_fields__:
        assert getattr(actual, name) is actual.get(name)
        want = getattr(expected, name)
        if isinstance(want, ModelOutput):
            assert_output(actual[name], want, **tolerance)
        elif isinstance(want, str):
            assert actual[name] == want
        else:
            torch.testing.assert_close(actual.get(name), want, **tolerance)
