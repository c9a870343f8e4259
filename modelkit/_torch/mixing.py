"""The private parts of torch that a cast model uses while it runs."""

from typing import Any

import torch
from torch import Tensor


def function_modes() -> list[Any]:
    """Each `TorchFunctionMode` that is on, with the innermost last."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call,no-any-return]


def are_subclasses_on() -> bool:
    """False while the `__torch_function__` of tensor subclasses is turned off."""
    return torch._C._is_torch_function_enabled()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def memory_of(tensor: Tensor) -> object:
    """An object that is the same for a tensor and all of its views."""
    if torch.compiler.is_compiling():
        # The compiler cannot ask a subclass for its base, but it can ask a view of one.
        return tensor.view_as(tensor)._base if tensor.layout == torch.strided else tensor
    # In inference mode, a view does not record its base.
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless `condition` holds. A CUDA device checks without a wait for it."""
    if condition.device.type not in ("cpu", "cuda", "meta"):
        condition = condition.cpu()
    torch._assert_async(condition, message)
