"""Exported and frozen modules in which the first thing that is met does not decide."""

import torch
from torch import nn

from modelkit import module_dtype


class Gather(nn.Module):
    def forward(self, index, values):
        return values[index]


def test_integer_inputs_are_passed_over():
    index = torch.zeros(1, dtype=torch.long)
    floating = torch.export.export(Gather(), (index, torch.ones(1).double())).module()
    integer = torch.export.export(Gather(), (index, index.clone())).module()
    assert module_dtype(floating) == torch.float64
    assert module_dtype(integer, default=None) is None


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, dtype=torch.float64))

    def forward(self, x):
        if x.dim() == 0:
            x = x.abs()
        if x.dim() == 1:
            x = x * self.weight
        return x


def test_constants_inside_branches_and_none_at_all():
    assert module_dtype(torch.jit.freeze(torch.jit.script(Branching().eval()))) == torch.float64
    scaled = torch.jit.trace(nn.Sequential(Doubling()), torch.ones(2))
    assert module_dtype(scaled, default=None) is None


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2.0


def test_a_frozen_python_number_is_not_a_weight(tmp_path):
    traced = torch.jit.trace(nn.Sequential(Doubling(), nn.Linear(2, 2)).eval(), torch.ones(2))
    torch.jit.freeze(traced).save(str(tmp_path / "model.pt"))  # Saving makes the number a tensor.
    assert module_dtype(torch.jit.load(tmp_path / "model.pt")) == torch.float32
