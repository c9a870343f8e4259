import copy

import torch
from torch import nn

from modelkit import amp
from tests.precision import distance, wake


class Written(nn.Module):
    """A norm and what follows it, in code that `optimize` knows nothing about."""

    def __init__(self, norm, after):
        super().__init__()
        self.norm, self.after = norm, after

    def forward(self, x):
        return self.after(self.norm(x))


class Net(nn.Module):
    """Has a pair that is known, a pair that is not, and a norm alone."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 1)
        self.known = nn.Sequential(nn.GroupNorm(1, 4), nn.PReLU(), nn.Conv2d(4, 4, 1, bias=False))
        self.written = Written(nn.GroupNorm(2, 4), nn.SiLU())
        self.middle = nn.Conv2d(4, 2, 1, bias=False)
        self.alone = nn.InstanceNorm2d(2, affine=True)
        self.head = nn.Conv2d(2, 3, 1)
        wake(self)

    def forward(self, x):
        return self.head(self.alone(self.middle(self.written(self.known(self.stem(x))))))


def batch(device, size=2):
    return torch.randn(size, 2, 8, 8, generator=torch.Generator().manual_seed(3)).to(device)


def run(model, x, dtype=torch.float16):
    with torch.autocast(x.device.type, dtype):
        return model(x)


def loss_of(output):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return (output.float() * direction.to(output.device)).sum()


def gradients(model, loss):
    found = torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])
    return torch.cat([gradient.flatten() for gradient in found])


def step(model, x):
    return gradients(model, loss_of(run(model, x)))


def ordinary_and_fused(model, **options):
    """The first copy always recomputes, or an InstanceNorm would have nothing to optimise."""
    ordinary = amp.optimize(copy.deepcopy(model), **options | {"recompute": True})
    return ordinary, amp.optimize(copy.deepcopy(model), fused=True, **options)


def reference_and_fused(model, **options):
    """The first normalises in float32, since CUDA's half GroupNorm rounds its statistics."""
    reference, fused = ordinary_and_fused(model, **options)
    for module in reference.modules():
        if isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(lambda _, args: args[0].float())
    return reference, fused


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def check_against_float64(model, x, dy=None):
    """The result and each gradient are as exact as one rounding to the half dtype allows."""
    model, x = model.to(x.device), x.detach().requires_grad_()
    exact, wide = copy.deepcopy(model).double(), x.detach().double().requires_grad_()
    dy = torch.randn(x.shape).to(x) if dy is None else dy
    y, expected = run(amp.optimize(model, fused=True), x, x.dtype), exact(wide)
    found = y, *torch.autograd.grad(y, [x, *model.parameters()], dy)
    wanted = expected, *torch.autograd.grad(expected, [wide, *exact.parameters()], dy.double())
    for ours, theirs in zip(found, wanted, strict=True):
        # Weights' gradients are never rounded to half, but their sums may cancel.
        assert distance(ours, theirs) < (
            torch.finfo(x.dtype).eps / 2 if ours.dtype == x.dtype else 1e-4
        )
    assert y.dtype == x.dtype
    return found
