"""Move the tensors in nested containers to a device."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from modelkit._modules.placement import module_device
from modelkit._tensors.kinds.containers import ATOMS
from modelkit._tensors.options import Option, covering
from modelkit._tensors.own_to import (
    contents,
    has_method_to,
    has_own_to,
    move_a_copy,
    open_unless_it_moves_itself,
)
from modelkit._tensors.walk import Keys, Walk, name_below

T = TypeVar("T")


def move_to(
    data: T,
    target: nn.Module | torch.device | str | int,
    *,
    dtype: torch.dtype | None = None,
    keep_dtype: str | Iterable[str] = (),
    non_blocking: bool = False,
) -> T:
    """Return `data` with its tensors on a device, or on the device that a module computes on.

    Nothing is cast unless `dtype` is given, and then only floating tensors. A tensor that is
    referenced twice is moved once. NumPy arrays and modules are left alone.

    An object with its own `.to(device)`, such as one of mmengine's, is moved by that, on a shallow
    copy. `dtype` applies to the tensors that the method moves. If the method moves a module that
    the object holds, the original's module moves too.

    It works under `torch.compile(fullgraph=True)` for lists, tuples, dicts and outputs. From torch
    2.14 it also does for dataclasses, distributions and a device given as an integer. There, a
    container is always moved field by field, even if it has a `.to`. Any other object with a `.to`
    breaks the graph.

    Args:
        data: A tensor, or any nesting of the containers that `map_tensors` reaches.
        target: A device, its name or index, or a module.
        dtype: The floating dtype to cast floating tensors to.
        keep_dtype: Names or globs of the fields that are moved but not cast, such as a timestep.
            Those that an output's class declares are not cast either.
        non_blocking: As in `Tensor.to`.

    Returns:
        A value of the same structure and types. `data` is not changed.

    Raises:
        TypeError: `data` is a module, `target` is no device or module, or `dtype` is not floating.
        ValueError: The module holds no tensor, a pattern matches no field, or `data` holds itself
            or is nested too deeply.

    Examples:
        >>> batch = {"image": torch.ones(1), "time": torch.tensor([999.5])}
        >>> move_to(batch, nn.Linear(1, 1), dtype=torch.bfloat16, keep_dtype="time")
        {'image': tensor([1.], dtype=torch.bfloat16), 'time': tensor([999.5000])}
    """
    if isinstance(data, nn.Module):
        raise TypeError(
            f"data is a module ({type(data).__name__}), which move_to does not move. "
            "Call move_to(batch, model), or model.to(device)."
        )
    device = target if isinstance(target, torch.device) else device_of(target)
    return move_and_cast(data, device, dtype, keep_dtype, non_blocking)


def move_and_cast(
    data: T,
    device: torch.device | None,
    dtype: torch.dtype | None,
    keep_dtype: str | Iterable[str],
    non_blocking: bool,
) -> T:
    """`move_to`, with the device resolved. With None, each tensor stays on its own device."""
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ):
        raise TypeError(
            f"dtype must be a floating torch.dtype, but got {dtype!r}. Pass one such as "
            "module_dtype(model), or use map_tensors for any other cast."
        )
    kept = None if keep_dtype == () else Option("keep_dtype", keep_dtype, '"*.timestep"')
    result: T = _Mover(device, dtype, kept, non_blocking).visit(data)
    if kept is not None:
        kept.check_all_used("field", data)
    return result


class _Mover(Walk):
    def __init__(
        self,
        device: torch.device | None,
        dtype: torch.dtype | None,
        kept: Option | None,
        non_blocking: bool,
    ) -> None:
        super().__init__(open_unless_it_moves_itself)
        self.device, self.dtype, self.kept, self.non_blocking = device, dtype, kept, non_blocking
        # Each original is kept with its result, so that no other tensor can take over its id.
        self.moved: dict[Any, tuple[Tensor, Tensor]] = {}
        self.is_compiling = torch.compiler.is_compiling()

    def on_tensor(self, tensor: Tensor) -> Tensor:
        dtype = None if self.dtype is None and self.kept is None else self._dtype_for(tensor)
        if self.is_compiling:
            # The compiler can compare tensors by identity, but cannot trace id().
            same = [key for key, pair in self.moved.items() if pair[0] is tensor]
            key = (same[0][0] if same else len(self.moved)), dtype
        else:
            key = id(tensor), dtype
        if key in self.moved:
            return self.moved[key][1]
        new = tensor.to(self.device, dtype, self.non_blocking)
        self.moved[key] = tensor, new
        return new

    def on_other(self, value: Any) -> Any:
        if self.kept is not None:
            self._is_kept(())  # A pattern may name a field that is None in this batch.
        if type(value) in ATOMS or not has_method_to(value):
            return value
        # The compiler cannot trace the copy, so it has to break its graph here, or raise.
        if self.is_compiling:
            return torch.compiler.disable(self._move_by_own_to)(value)  # type: ignore[no-untyped-call]
        return self._move_by_own_to(value)

    def _move_by_own_to(self, value: Any) -> Any:
        if not has_own_to(value):
            return value
        dtypes = {}
        if self.dtype is not None or self.kept is not None:
            for below, leaf in contents(value):
                if isinstance(leaf, Tensor):
                    dtypes[id(leaf)] = self._dtype_for(leaf, below)
                else:
                    self._is_kept(below)
        self.reached += 1
        self.replaced += 1
        return move_a_copy(value, self.device, dtypes, self.non_blocking)

    def _dtype_for(self, tensor: Tensor, below: Keys = ()) -> torch.dtype | None:
        if self._is_kept(below) or self.dtype is None:
            return None
        # A real dtype would drop the imaginary part.
        casts = tensor.is_floating_point() or (tensor.is_complex() and self.dtype.is_complex)
        return self.dtype if casts else None

    def _is_kept(self, below: Keys) -> bool:
        """Whether `keep_dtype` covers the value that is being visited, or a value inside it.

        `below` has the keys of that inner value, within an object that has its own `to`.
        """
        keys = (*self.keys, *below)
        if self.kept is not None and self.kept.covering(name_below("", keys)):
            return True
        for depth, declared in self.declared:
            if covering(tuple(declared.get("keep_dtype", ())), name_below("", keys[depth:])):
                return True
        return False


def device_of(target: object) -> torch.device:
    if isinstance(target, torch.device):
        return target
    if isinstance(target, (str, int)):
        return torch.device(target)
    if not isinstance(target, nn.Module):
        raise TypeError(
            f"target must be a module or a device, but got {type(target).__name__}. "
            "Call move_to(data, target), and pass a dtype by keyword."
        )
    device = module_device(target, default=None)
    if device is None:
        raise ValueError(
            f"{type(target).__name__} holds no tensor, so it has no device. "
            "Pass a device as the target."
        )
    return device
