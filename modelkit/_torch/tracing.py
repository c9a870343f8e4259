"""Whether a tensor's values can be read now, with no error and no mark on a graph."""

import torch
from torch import Tensor


def is_being_traced() -> bool:
    """Whether a compiler, a tracer, a fake mode or a CUDA graph sees the operations that run."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or _is_capturing_a_cuda_graph()
    )


def _is_capturing_a_cuda_graph() -> bool:
    has_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(has_started and torch.cuda.is_current_stream_capturing())


def has_readable_values(tensor: Tensor) -> bool:
    """False also for a subclass that runs its own operators, as a fake tensor or a DTensor does."""
    return (
        not is_being_traced()
        and not tensor.is_meta
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def sizes_without_guards(tensor: Tensor) -> tuple[int, ...]:
    """The shape as `torch.compile` knows it, with 2 for each size that it keeps dynamic."""
    from torch.fx.experimental import symbolic_shapes  # It imports sympy, which is slow.

    if not hasattr(symbolic_shapes, "has_static_value"):  # torch 2.7
        return (2,) * tensor.ndim
    return tuple(size if symbolic_shapes.has_static_value(size) else 2 for size in tensor.shape)
