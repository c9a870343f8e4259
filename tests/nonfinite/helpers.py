import math

import pytest
import torch
from torch import nn

from modelkit import amp

F16 = torch.float16
UPPER = torch.ones(4, 4, dtype=torch.bool).triu(1)
BAD = torch.tensor([1, math.nan])
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, **extras):
        return self.function(x, **extras)


def watch(function, x, **extras):
    """Call `function` as the module "part" of a watched model, under float16 autocast."""
    model = nn.ModuleDict({"part": Apply(function)})
    with amp.find_nonfinite(model), torch.autocast("cpu", F16):
        return model.part(x, **extras)


def message(function, x, **extras):
    with pytest.raises(FloatingPointError) as caught:
        watch(function, x, **extras)
    return str(caught.value)


def failure(model, step):
    """The message of the error that watching `step()` raises."""
    with pytest.raises(FloatingPointError) as caught, amp.find_nonfinite(model):
        step()
    return str(caught.value)


def dirty(*shape):
    """Uninitialised memory, which in this mode is full of NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        return torch.empty(shape)
    finally:
        torch.use_deterministic_algorithms(False)
