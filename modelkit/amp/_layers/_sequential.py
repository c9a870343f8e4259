"""A `Sequential` whose upsampling may return half, because of the layers that follow it.

This is decided each time that the `Sequential` itself runs. So a slice of it, a loop over its
layers and a head that was swapped later all get what stock autocast returns.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from modelkit.amp._autocast import autocast_devices
from modelkit.amp._layers._upsample import with_half_upsampling
from modelkit.amp._steps.attached import Call, steps_of
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import runs_forward_of
from modelkit.amp._steps.patches import knows_forward

# Under autocast, the dtype of their result does not depend on that of their input.
_IGNORE_INPUT_DTYPE = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.Linear, nn.GroupNorm, nn.LayerNorm),
)
# These return their input's dtype, so one of the layers above has to come after them.
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.RMSNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.SiLU, nn.GELU, nn.Identity)


def has_upsampling(sequence: nn.Sequential) -> bool:
    return any(isinstance(layer, nn.Upsample) for layer in sequence)


@knows_forward
def sequential(sequence: nn.Sequential, call: Call, /, input: Any) -> Any:
    # The compiler fuses the casts, so it would gain nothing.
    if torch.compiler.is_compiling() or not autocast_devices():
        return call(input)
    layers = list(sequence)
    for position, layer in enumerate(layers):
        if runs_forward_of(layer, nn.Upsample) and _reads_half(layers[position + 1 :]):
            input = with_half_upsampling(layer, layer, input)
        else:
            input = layer(input)
    return input


def _reads_half(layers: Iterable[nn.Module]) -> bool:
    """Whether these layers return the same dtype for a half input as for a float32 one."""
    may_pass: tuple[type[nn.Module], ...] = _NORMS
    for layer in _flattened(layers):
        if _is_stock(layer, *_IGNORE_INPUT_DTYPE):
            return True
        if not _is_stock(layer, *may_pass):
            return False
        may_pass = (*_NORMS, *_ACTIVATIONS)
    return False


def _flattened(layers: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for layer in layers:
        if isinstance(layer, nn.Sequential) and _is_stock(layer, nn.Sequential):
            yield from _flattened(layer)
        else:
            yield layer


def _is_stock(layer: nn.Module, *classes: type[nn.Module]) -> bool:
    is_float32 = any(isinstance(step, Float32) for step in steps_of(layer))
    return runs_forward_of(layer, *classes) and not is_float32
