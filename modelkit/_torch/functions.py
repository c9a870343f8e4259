"""Recognise torch's own ops among the functions that `__torch_function__` is given."""

from typing import Any

from modelkit._torch.graphs import called_not_traced


@called_not_traced
def op_name(func: Any) -> str:
    """torch's name for an op, or "" for a custom op or function, whatever its author called it."""
    # The methods of Tensor that are written in C have no module.
    origin = f"{getattr(func, '__module__', None) or 'torch'}."
    is_custom_op = origin.startswith("torch._ops.") and origin != "torch._ops.aten."
    if is_custom_op or not origin.startswith("torch."):
        return ""
    # An overload's name goes on after a dot, as in "add_.Tensor".
    return str(getattr(func, "__name__", "")).partition(".")[0]
