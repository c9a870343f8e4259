"""Model outputs, dtypes, devices, checkpoints and mixed precision for PyTorch training loops."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._checkpoint.load import load_state_dict
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import state_dict
from modelkit._lazy import subpackages as _subpackages
from modelkit._modules.iterators import (
    named_buffers,
    named_modules,
    named_parameters,
    tied_parameters,
)
from modelkit._modules.placement import module_device, module_dtype
from modelkit._modules.wrappers import register_wrapper, unwrap
from modelkit._output.base import ModelOutput
from modelkit._tensors import concatenate, map_tensors, move_to, named_tensors, split

if _TYPE_CHECKING:
    from modelkit import adapters as adapters
    from modelkit import amp as amp
else:
    __getattr__ = _subpackages(__name__, "adapters", "amp")

__all__ = [
    "CheckpointError",
    "LoadReport",
    "ModelOutput",
    "concatenate",
    "load_state_dict",
    "map_tensors",
    "module_device",
    "module_dtype",
    "move_to",
    "named_buffers",
    "named_modules",
    "named_parameters",
    "named_tensors",
    "register_wrapper",
    "split",
    "state_dict",
    "tied_parameters",
    "unwrap",
]
