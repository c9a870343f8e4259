"""The private parts of torch that stand in for a GPU: fake tensors, kernels and autocast."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributions import Distribution

T = TypeVar("T", bound=Tensor)

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What a fake tensor raises when it is asked for its values, or for a shape that they decide."""


def can_fake_a_missing_gpu() -> bool:
    """Where this is False, backward nodes for a fake GPU abort the process."""
    return hasattr(torch._C, "_ensureCUDADeviceGuardSet")


def fake_mode() -> Any:
    """A context in which each new tensor has a shape, a dtype and a device, and no data."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def fake_on_cuda(mode: Any, like: Tensor) -> Tensor:
    """A leaf, and a parameter if `like` is. Call it outside `mode`, where it needs no fake op."""
    shaped = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    fake: Any = FakeTensor(mode, shaped.requires_grad_(like.requires_grad), torch.device("cuda"))
    if isinstance(like, torch.nn.Parameter):
        fake._is_param = True
    return cast(Tensor, fake)


def is_fake(tensor: Tensor) -> bool:
    """False while compiling, where a fake tensor stands for a real one."""
    return not torch.compiler.is_compiling() and isinstance(tensor, FakeTensor)


def runs_as_fake(tensor: Tensor) -> bool:
    """Whether Python runs on a fake tensor: in a simulation, or an export that is not strict."""
    return not torch.compiler.is_dynamo_compiling() and isinstance(tensor, FakeTensor)


def fake_as_subclass(tensor: Tensor, cls: type[T]) -> T:
    """`as_subclass` raises for a fake tensor. This gives one that is both fake and a `cls`."""
    view: Any = tensor.view_as(tensor)
    view.__class__ = _also_fake(cls)
    return cast(T, view)


@functools.cache
def _also_fake(cls: Any) -> type:
    return type(cls.__name__, (cls, FakeTensor), {})


@contextlib.contextmanager
def cuda_attention(choose_kernel: Callable[..., Tensor]) -> Iterator[None]:
    """Answer `scaled_dot_product_attention` on CUDA with this function, below autocast."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", choose_kernel, "AutogradCUDA")
        yield


def attention_kernel(name: str) -> Any:
    """The op for "flash_attention", "efficient_attention" or "attention_math"."""
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}")


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """By default a distribution reads the values of its arguments, to check their range."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


@contextlib.contextmanager
def cuda_autocast_without_gpu(on_unknown: Callable[[Any], None]) -> Iterator[None]:
    """Stop `torch.autocast("cuda")` from switching itself off for want of a GPU.

    One that was made before this block is already off, and has not recorded whether it was asked
    to be. When such a one is entered, `on_unknown` is given what it decorates, or None.
    """
    cls: Any = torch.autocast
    construct, enter = cls.__init__, cls.__enter__

    def construct_as_asked(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        construct(self, device_type, dtype, enabled and device_type != "cuda", *args, **kwargs)
        if device_type == "cuda":
            self._enabled, self.is_as_asked = enabled, True

    def enter_if_known(self: Any) -> Any:
        if self.device == "cuda" and not (self._enabled or hasattr(self, "is_as_asked")):
            caller: Any = sys._getframe(1)
            # A subclass, such as torch.cuda.amp.autocast, has an __enter__ of its own.
            while caller.f_code.co_name == "__enter__":
                caller = caller.f_back
            is_decorator = caller.f_code.co_name == "decorate_autocast"
            on_unknown(caller.f_locals["func"] if is_decorator else None)
        return enter(self)

    cls.__init__, cls.__enter__ = construct_as_asked, enter_if_known
    try:
        yield
    finally:
        cls.__init__, cls.__enter__ = construct, enter
