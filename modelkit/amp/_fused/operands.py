"""Which tensors a kernel may be given, and what class its result gets.

All but `copy_subclass` are called with `__torch_function__` off.
"""

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a, is_defined_in
from modelkit._torch.fakes import is_fake
from modelkit._torch.kernels import is_symbolic, memory_holds_values
from modelkit.amp._autocast import HALF, autocast_dtype
from modelkit.amp._fused import launch
from modelkit.amp._ops import is_ordinary


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel finds the tensor's values at its address."""
    return _has_known_class(tensor) and is_ordinary(tensor) and memory_holds_values(tensor)


def is_input(x: Tensor) -> bool:
    """Whether `x` is a batch in 1 to 3 dimensions, in the autocast dtype, on a GPU."""
    if not (is_readable(x) and 3 <= x.dim() <= 5 and x.dtype == autocast_dtype(x)):
        return False
    if is_fake(x):
        return x.device.type in ("cuda", launch.DEVICE_TYPE) and not is_symbolic(x)
    return x.device.type == launch.DEVICE_TYPE


def is_weight_for(x: Tensor, weight: object, *, may_be_shared: bool = False) -> bool:
    """Return whether a kernel can read `weight` as one value for each channel of `x`.

    With `may_be_shared`, one value for all channels also counts. For any other weight, the caller
    falls back to torch's op, which raises its own error if the weight is invalid.
    """
    if not (isinstance(weight, Tensor) and is_readable(weight) and weight.is_contiguous()):
        return False
    has_size = weight.shape == (x.shape[1],) or (may_be_shared and weight.shape == (1,))
    return has_size and weight.device == x.device and weight.dtype in (torch.float32, *HALF)


def copy_subclass(result: Tensor, source: Tensor) -> None:
    """Give `result` the class and the metadata that an op on a MetaTensor would.

    `as_subclass` would make it a view, for which a change in place costs a copy in backward.
    """
    if _is_meta_tensor(source):
        # MetaTensor's own new_empty leaves the metadata out.
        model = Tensor.new_empty(source, (0,))
        result.__class__ = type(model)
        vars(result).update(vars(model))


def _has_known_class(tensor: Tensor) -> bool:
    """Whether it is a plain tensor or a MetaTensor. Other subclasses may override a norm.

    The classes that watch or fake a tensor take their original's name, so this goes by name.
    """
    cls = type(tensor)
    if cls is Tensor or cls is nn.Parameter:
        return True
    is_torchs = cls.__name__ in ("Tensor", "FakeTensor") and is_defined_in(cls, "torch")
    return is_torchs or _is_meta_tensor(tensor)


def _is_meta_tensor(tensor: Tensor) -> bool:
    return is_a(tensor, "monai", "MetaTensor") and is_defined_in(type(tensor), "monai")
