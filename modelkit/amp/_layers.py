"""The steps that keep torch's norm and upsampling layers in the autocast dtype."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelkit.amp import _functional
from modelkit.amp._autocast import autocast_devices
from modelkit.amp._forward import Call, Step, has_own_forward


def group_norm(layer: nn.GroupNorm, call: Call, /, input: Tensor) -> Tensor:
    return _functional.group_norm(input, layer.num_groups, layer.weight, layer.bias, layer.eps)


def layer_norm(layer: nn.LayerNorm, call: Call, /, input: Tensor) -> Tensor:
    shape = layer.normalized_shape
    return _functional.layer_norm(input, shape, layer.weight, layer.bias, layer.eps)


def rms_norm(layer: nn.RMSNorm, call: Call, /, x: Tensor) -> Tensor:
    return _functional.rms_norm(x, layer.normalized_shape, layer.weight, layer.eps)


def upsample(layer: nn.Upsample, call: Call, /, input: Tensor) -> Tensor:
    options = layer.size, layer.scale_factor, layer.mode, layer.align_corners
    return _functional.interpolate(input, *options, layer.recompute_scale_factor)


def reroute(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own code, but answer its functional norms and upsampling with ours."""
    if not autocast_devices():
        return call(*args, **kwargs)
    with _Rerouting():
        return call(*args, **kwargs)


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for stock, ours in _functional.REPLACEMENTS.items():
            if func is stock:
                return ours(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


_STEPS: dict[type[nn.Module], Step] = {
    nn.GroupNorm: group_norm,
    nn.LayerNorm: layer_norm,
    nn.RMSNorm: rms_norm,
    nn.Upsample: upsample,
}


def is_stock(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether `module` is a `cls` that runs the class's own `forward`, if inside offload hooks."""
    is_cls = isinstance(module, cls) and type(module).forward is cls.forward
    return is_cls and not has_own_forward(module)


def is_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm that can be optimised."""
    return not isinstance(module, nn.Upsample) and layer_step(module) is not None


def layer_step(module: nn.Module) -> Step | None:
    for cls, step in _STEPS.items():
        if is_stock(module, cls):
            return step
    return None
