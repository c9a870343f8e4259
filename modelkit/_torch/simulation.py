"""The private parts of torch that stand in for a GPU: fake tensors, kernels and autocast."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What a fake tensor raises when it is asked for its values, or for a shape that they decide."""
IS_ALL_TRUE = torch._is_all_true
"""The function by which a distribution reads whether its arguments are in range."""
_ONE_AT_A_TIME = threading.RLock()


def can_fake_a_missing_gpu() -> bool:
    """Whether torch can fake a GPU that is absent. If not, its backward nodes abort the process."""
    return hasattr(torch._C, "_ensureCUDADeviceGuardSet")


def fake_mode() -> Any:
    """A context in which each new tensor has a shape, a dtype and a device, and no data."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def fake_on_cuda(mode: Any, like: Tensor) -> Tensor:
    """Make a fake CUDA leaf tensor with the shape, strides and dtype of `like`.

    It is a parameter if `like` is. Call this outside `mode`, where building it needs no fake op.
    """
    shaped = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    fake: Any = FakeTensor(mode, shaped.requires_grad_(like.requires_grad), torch.device("cuda"))
    if isinstance(like, torch.nn.Parameter):
        fake._is_param = True
    return cast(Tensor, fake)


def attention_kernel(name: str) -> Any:
    """The op for "flash_attention", "efficient_attention" or "attention_math"."""
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}")


@contextlib.contextmanager
def as_with_a_gpu(
    attention: Callable[..., Tensor], on_unknown: Callable[[], None]
) -> Iterator[None]:
    """Have this thread's CUDA autocast and attention act as if there were a GPU.

    `attention` replaces `scaled_dot_product_attention`, and runs after autocast has cast the
    arguments. Without a GPU, torch disables a CUDA `torch.autocast` in its constructor. So for a
    disabled one that was built before this block, it is unknown whether the user enabled it, and
    entering it calls `on_unknown`.

    torch has no setting for any of this, so its functions are patched. In every other thread, the
    patches only call the originals.
    """
    cls: Any = torch.autocast
    home = threading.get_ident()

    def construct_as_asked(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        is_faked = device_type == "cuda" and threading.get_ident() == home
        construct(self, device_type, dtype, enabled and not is_faked, *args, **kw)
        if is_faked:
            self._enabled, self.is_as_asked = enabled, True

    def enter_and_tell(self: Any) -> Any:
        is_known = self.device != "cuda" or self._enabled or hasattr(self, "is_as_asked")
        if not is_known and threading.get_ident() == home:
            on_unknown()
        return enter(self)

    def attend(*args: Any, **kwargs: Any) -> Any:
        stock = torch.ops.aten.scaled_dot_product_attention.default.decompose
        return (attention if threading.get_ident() == home else stock)(*args, **kwargs)

    with _ONE_AT_A_TIME, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
        construct, enter = cls.__init__, cls.__enter__
        cls.__init__, cls.__enter__ = construct_as_asked, enter_and_tell
        try:
            yield
        finally:
            cls.__init__, cls.__enter__ = construct, enter
