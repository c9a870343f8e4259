import torch
from torch import nn

from modelkit import amp
from tests.precision import Meter, autocast, errors, results, wake, without_onednn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
        self.act = nn.SiLU()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return x + self.conv(self.act(self.norm(x)))


class Net(nn.Module):
    """Has one of each layer that is optimised."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 1)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 1))
        self.head = nn.Sequential(
            nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16), nn.RMSNorm(16), nn.Linear(16, 3)
        )
        wake(self)

    def forward(self, x, gain=1.0):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.up(x)) * gain


def batch(size=2):
    return torch.randn(size, 2, 8, 8, generator=torch.Generator().manual_seed(3))


def run(model, *args, dtype=torch.bfloat16):
    args = args or (batch(),)
    with autocast(dtype, args[0].device.type):
        return model(*args)


def kept(model, *args, dtype=torch.bfloat16, of=None):
    """The bytes that a forward pass leaves alive, its output included."""
    args = args or (batch(16),)
    with Meter() as meter:
        output = run(model, *args, dtype=dtype)
    assert output is not None
    return meter.held(of)


def gradients(model, output):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found = torch.autograd.grad(output.float().square().mean(), weights, allow_unused=True)
    return torch.cat([gradient.flatten() for gradient in found if gradient is not None])


def assert_close_to_stock(model, args, dtype, prepare):
    """The errors of the outputs and the gradients, each at most 1.5 times stock autocast's."""
    stock, ours = errors(model, args, dtype), errors(model, args, dtype, prepare)
    assert ours[0] < 1.5 * stock[0]
    assert ours[1] < 1.5 * stock[1]
    return ours


def assert_recompute_changes_no_bit(model, args, dtype):
    # `results` runs backward without oneDNN, whose GELU rounds otherwise. So forward does too.
    with without_onednn():
        plain, lean = (
            results(amp.optimize(model, recompute=on), args, dtype) for on in (False, True)
        )
    assert all(map(torch.equal, lean, plain))
