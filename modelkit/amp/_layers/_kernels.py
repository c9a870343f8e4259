"""What the norms share: which of torch's kernels they take, and what those have saved."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from modelkit._torch.autograd import has_autocast_rule, is_forward_mode
from modelkit.amp._recompute import Recipe, VersionChecked

_VIEWS_AND_CASTS = ("AliasBackward0", "ToCopyBackward0", "ViewBackward0", "SqueezeBackward1")

T = TypeVar("T", Tensor, Tensor | None)


def to_dtype(tensor: T, dtype: torch.dtype) -> T:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def is_cpu(tensor: Tensor) -> bool:
    """Return `tensor.is_cpu`. Tests replace this function, to run the GPU's path on the CPU."""
    return tensor.is_cpu


def can_stay(input: Tensor, dtype: torch.dtype | None) -> bool:
    """Whether `input` is in the half `dtype` already, and a norm may take it without a cast.

    False while compiling, where the casts cost nothing, and in forward mode, whose formula needs
    float32.
    """
    return input.dtype == dtype and not (torch.compiler.is_compiling() or is_forward_mode())


def stock_dtype(op: str, input: Tensor) -> torch.dtype:
    """What stock autocast returns for an op whose rule, on devices that have one, is float32."""
    is_widened = input.dtype != torch.float32 and has_autocast_rule(op, input.device.type)
    return torch.float32 if is_widened else input.dtype


def apply_function(function: Any, input: Tensor, *args: Any) -> Tensor:
    """`function.apply(input, *args)`, which a subclass such as MetaTensor sees as one op.

    If it saw the ops inside, the result would be a view, which autograd lets nobody change.
    """
    output: Tensor
    if type(input) is Tensor or not has_torch_function_unary(input):
        output = function.apply(input, *args)
    else:
        output = handle_torch_function(apply_function, (input,), function, input, *args)
    return output


def kernel_node(output: Tensor, names: Container[str]) -> Any:
    """The node of the kernel that made `output`, past views and casts, if it has one of `names`."""
    node: Any = output.grad_fn
    while (name := node.name()) in _VIEWS_AND_CASTS:
        node = node.next_functions[0][0]
    return node if name in names else None


def bias_for(weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """The bias that went with a kernel's saved `weight`. In a cast model both were converted."""
    return bias if weight is None else to_dtype(bias, weight.dtype)


def rerun_recipe(compute: Callable[..., Tensor], input: Tensor, *small: Tensor | None) -> Recipe:
    """A recipe that calls `compute(input, *small)`. Only the same kernel gives the same bits.

    The small tensors are copied, since FSDP frees its weights after the forward pass, and a later
    pass moves running statistics.
    """
    watched = VersionChecked(input)
    copies = [None if tensor is None else tensor.clone() for tensor in small]
    return lambda: compute(watched(), *copies)
