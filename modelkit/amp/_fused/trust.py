"""Use the kernels on a device only after they have given torch's values there."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from modelkit._torch.autograd import no_autocast, no_torch_function
from modelkit._torch.kernels import no_torch_dispatch
from modelkit.amp._fused import formula, launch
from modelkit.amp._fused.plan import SMALL_GROUP
from modelkit.amp._recompute import may_hook

_CHANNELS, _GROUPS, _EPS = 16, 2, 1e-5
_LARGE = SMALL_GROUP * _GROUPS // _CHANNELS + 16
# The shape, whether channels are last, and the activation: each kernel in both layouts.
_CASES = (
    ((2, _CHANNELS, 48), False, "silu"),
    ((2, _CHANNELS, 48), True, "relu"),
    ((1, _CHANNELS, _LARGE), False, "leaky"),
    ((1, _CHANNELS, _LARGE), True, "none"),
)


def is_trusted(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a norm of such an input gets the fused node."""
    if not _passes_check(device, dtype):
        return False
    # A kernel may have failed since. A checkpointed part has to save the same tensors each time
    # that it runs, so there the node stays, and computes with torch's ops.
    return launch.failure is None or (torch.is_grad_enabled() and not may_hook())


@functools.cache
def _passes_check(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        with no_torch_function(), no_torch_dispatch(), no_autocast(), torch.no_grad():
            agrees = all(_agrees(device, dtype, *case) for case in _CASES)
    except launch.KernelError:
        return False
    if not agrees:
        launch.give_up(f"that their {dtype} results on {device} differ from torch's")
    return agrees


def _agrees(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], is_last: bool, kind: str
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(device)

    x, dy = (draw(*shape) * 2 + 1).to(dtype), draw(*shape).to(dtype)
    x = x.mT.contiguous().mT if is_last else x
    weight, bias = draw(_CHANNELS), draw(_CHANNELS)
    slope = draw(_CHANNELS) if kind == "leaky" else None

    y, statistics = launch.norm(x, weight, bias, slope, _GROUPS, _EPS, kind, 0.0)
    again = launch.norm_again(x, statistics, slope, _GROUPS, kind, 0.0)
    dx, shares = launch.norm_backward(x, dy, statistics, slope, _GROUPS, kind, 0.0)
    dbias, dweight, dslope, _, _ = shares.sum(0)

    normed = F.group_norm(x.float(), _GROUPS, weight, bias, _EPS)
    _, *gradients = formula.backward(x, dy, weight, bias, slope, _GROUPS, _EPS, kind, 0.0)
    expected = formula.activate(normed, slope, kind, 0.0), *gradients
    found = y, dx, dweight, dbias, *(() if slope is None else (dslope,))
    return torch.equal(again, y) and all(
        (ours - theirs).abs().max() <= torch.finfo(dtype).eps * theirs.abs().max()
        for ours, theirs in zip(found, expected, strict=False)
    )
