"""What `cast` knows of torch's ops, by their names. Any other op is run in float32."""

from typing import Any

import torch
from torch import Tensor

from modelkit.amp._autocast import HALF

STATISTICS_NORMS = {"batch_norm", "instance_norm"}
NORMS = {"group_norm", "layer_norm", "rms_norm", *STATISTICS_NORMS}
BOUNDED = {"normalize", "softmax", "sigmoid", "tanh", "sin", "cos"}
"""Their results are small, however large their inputs."""
SPREADS = {"rsqrt", "sqrt", "std", "norm", "linalg_norm", "linalg_vector_norm"}
"""A hand-written norm multiplies or divides its input by the result of one of these."""
SCALINGS = {"mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__"}
CASTS = {"to", "type", "type_as", "half"}
UNMIXED = {"expand_as", "view_as", "reshape_as", "backward", "grad", *CASTS}
"""They read no values of a second tensor, so its dtype may differ."""
COPIES = {"__setitem__", "copy_", "index_copy_"}
"""They write their source's values unchanged."""
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_PROMOTING = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "cat", "stack"}
# A layer's op -> the position of the argument, mostly a weight, that says what the layer runs in.
_LAYERS = {
    **{f"conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "linear": 1,
    "addmm": 2,
    "scaled_dot_product_attention": 2,
    "multi_head_attention_forward": 5,
}


def is_write(name: str) -> bool:
    """Whether the op changes its first argument in place."""
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def promotes(name: str, tensors: list[Tensor]) -> bool:
    """Whether torch computes the op in float32 by itself. It does not for a float32 scalar."""
    is_known = name.strip("_") in _PROMOTING
    return is_known and any(t.dtype == torch.float32 and t.dim() > 0 for t in tensors)


def layer_dtype(name: str, args: Any) -> torch.dtype | None:
    """The half dtype that the op runs in, if it is that of a layer with half weights."""
    weight = args[_LAYERS[name]] if name in _LAYERS and _LAYERS[name] < len(args) else None
    return weight.dtype if isinstance(weight, Tensor) and weight.dtype in HALF else None
