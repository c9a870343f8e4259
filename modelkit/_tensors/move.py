"""Move the tensors in nested containers to a device."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from modelkit._modules.placement import module_device
from modelkit._tensors.walk import map_tensors

T = TypeVar("T")


def move_to(
    data: T,
    target: nn.Module | torch.device | str | int,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> T:
    """Return `data` with its tensors on a device, or on the device that a module computes on.

    Nothing is cast unless `dtype` is given, and then only floating tensors. A tensor that is
    referenced twice is moved once.

    Args:
        data: A tensor, or any nesting of the containers that `map_tensors` reaches.
        target: A device, its name or index, or a module.
        dtype: The floating dtype to cast floating tensors to.
        non_blocking: As in `Tensor.to`.

    Returns:
        A value of the same structure and types. `data` is not changed.

    Raises:
        TypeError: `data` is a module, `target` is no device or module, or `dtype` is not floating.
        ValueError: The module holds no tensor, or `data` holds itself or is nested too deeply.

    Examples:
        >>> batch = {"image": torch.ones(1), "step": torch.tensor([750])}
        >>> move_to(batch, nn.Linear(1, 1), dtype=torch.bfloat16)
        {'image': tensor([1.], dtype=torch.bfloat16), 'step': tensor([750])}
    """
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ):
        raise TypeError(
            f"dtype must be a floating torch.dtype, but got {dtype!r}. Pass one such as "
            "module_dtype(model), or use map_tensors for any other cast."
        )
    if isinstance(data, nn.Module):
        raise TypeError(
            f"data is a module ({type(data).__name__}), which move_to does not move. "
            "Call move_to(batch, model), or model.to(device)."
        )
    device = _device_of(target)

    def move(tensor: Tensor) -> Tensor:
        # A real dtype would drop the imaginary part.
        casts = dtype is not None and (
            tensor.is_floating_point() or (tensor.is_complex() and dtype.is_complex)
        )
        return tensor.to(device, dtype if casts else None, non_blocking)

    # Each original is kept with its result, so that no other tensor can take over its id.
    moved: dict[int, tuple[Tensor, Tensor]] = {}

    def move_once(tensor: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # The compiler can compare tensors by identity, but cannot trace id().
            same = [key for key, pair in moved.items() if pair[0] is tensor]
            key = same[0] if same else len(moved)
        else:
            key = id(tensor)
        if key not in moved:
            moved[key] = tensor, move(tensor)
        return moved[key][1]

    return map_tensors(move_once, data)


def _device_of(target: object) -> torch.device:
    if isinstance(target, nn.Module):
        device = module_device(target, default=None)
        if device is None:
            raise ValueError(
                f"{type(target).__name__} holds no tensor, so it has no device. "
                "Pass a device as the target."
            )
        return device
    if isinstance(target, (torch.device, str, int)):
        return torch.device(target)
    raise TypeError(
        f"target must be a module or a device, but got {type(target).__name__}. "
        "Call move_to(data, target), and pass a dtype by keyword."
    )
