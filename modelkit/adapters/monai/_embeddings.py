"""The steps that keep a timestep embedding in float32 until it is added to an activation."""

from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.placement import module_dtype
from modelkit.amp._internal import HALF, Call, autocast_dtype, without_autocast


def widen_image(network: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Make the image float32, since the network rounds the embedding to the image's dtype.

    `narrow_image` turns it back before the first convolution.
    """
    if args:
        args = (_widen(args[0]), *args[1:])
    kwargs = {key: _widen(value) if key == "x" else value for key, value in kwargs.items()}
    return call(*args, **kwargs)


def _widen(image: Any) -> Any:
    return image.float() if isinstance(image, Tensor) and image.dtype in HALF else image


def narrow_image(conv_in: nn.Module, call: Call, /, input: Tensor) -> Any:
    if autocast_dtype(input) is None and input.dtype == torch.float32:
        input = input.to(module_dtype(conv_in))
    return call(input)


class Projection:
    """The step of a block's `time_emb_proj`. Its result is added to that of `conv`."""

    def __init__(self, conv: nn.Module) -> None:
        self.conv = conv

    def __call__(self, layer: nn.Module, call: Call, /, input: Tensor) -> Any:
        dtype = autocast_dtype(input) or module_dtype(self.conv)
        held = module_dtype(layer)
        if held in HALF:
            return call(input.to(held)).to(dtype)
        return without_autocast(lambda: call(input.to(held))).to(dtype)
