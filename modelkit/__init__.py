"""Model outputs, dtypes, devices and parameter names for PyTorch training loops."""

from modelkit._modules.iterators import named_buffers, named_modules, named_parameters
from modelkit._modules.placement import module_device, module_dtype
from modelkit._modules.wrappers import unwrap
from modelkit._output.base import ModelOutput

__all__ = [
    "ModelOutput",
    "module_device",
    "module_dtype",
    "named_buffers",
    "named_modules",
    "named_parameters",
    "unwrap",
]
