"""Model outputs, dtypes, devices, checkpoints and mixed precision for PyTorch training loops.

This file only lists the public names. To read the code, take the folders in this order:

- `_modules/`: unwrap a model, walk its modules, and find its dtype and device.
- `_tensors/`: map, move, join and split the tensors in nested containers.
- `_output/`: `ModelOutput`.
- `_checkpoint/`: `state_dict` and `load_state_dict`.
- `amp/`: mixed precision. `adapters/`: support for diffusers and MONAI.

`_torch/` wraps torch's private API, `_lazy.py` imports a part on first use, and `_stored.py` keeps
pickles loadable when code moves.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use
from modelkit._modules.iterators import (
    named_buffers,
    named_modules,
    named_parameters,
    tied_parameters,
)
from modelkit._modules.placement import module_device, module_dtype
from modelkit._modules.wrappers import register_wrapper, unwrap
from modelkit._output.base import ModelOutput
from modelkit._tensors.map import map_tensors, named_tensors
from modelkit._tensors.move import move_to

if _TYPE_CHECKING:
    from modelkit import adapters as adapters
    from modelkit import amp as amp
    from modelkit._checkpoint.load import load_state_dict
    from modelkit._checkpoint.report import CheckpointError, LoadReport
    from modelkit._checkpoint.save import state_dict
    from modelkit._tensors.concatenation import concatenate
    from modelkit._tensors.cutting import batch_size, split, take
    from modelkit._tensors.gathering import gather
    from modelkit._version import __version__ as __version__
else:
    _PLACES = {
        "CheckpointError": "_checkpoint.report",
        "LoadReport": "_checkpoint.report",
        "__version__": "_version",
        "adapters": "adapters",
        "amp": "amp",
        "batch_size": "_tensors.cutting",
        "concatenate": "_tensors.concatenation",
        "gather": "_tensors.gathering",
        "load_state_dict": "_checkpoint.load",
        "split": "_tensors.cutting",
        "state_dict": "_checkpoint.save",
        "take": "_tensors.cutting",
    }
    _load_on_first_use(__name__, _PLACES)


__all__ = [
    "CheckpointError",
    "LoadReport",
    "ModelOutput",
    "batch_size",
    "concatenate",
    "gather",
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
    "take",
    "tied_parameters",
    "unwrap",
]
