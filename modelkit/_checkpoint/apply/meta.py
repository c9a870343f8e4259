"""Give memory to the tensors of a model that was built on the meta device."""

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from modelkit._checkpoint.memory import is_dense, is_dtensor, memory_of, pieces, place_of
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._torch.modules import parameter_slots
from modelkit._torch.storage import swap_contents


class MetaTensors:
    """Each stays the same object, so ties and an optimiser that holds it stay valid."""

    def __init__(self, plan: Plan, wanted: Collection[str]) -> None:
        """Refuses a plan that would leave the model partly without data.

        `wanted` has the keys that the plan leaves to the model's own code.
        """
        values = plan.target.values
        self.keys = [key for key in (*plan.loads, *wanted) if is_meta(values[key])]
        """The model's keys that are to be loaded and have no memory yet."""
        self._tensors: dict[int, Tensor] = {}
        self._parameters: list[tuple[dict[str, Any], str, Tensor]] = []
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self.device = torch.device("cpu")
        if not self.keys:
            return
        filled = {place_of(values[key]) for key in (*self.keys, *plan.covered)}
        left: dict[str, bool] = {}
        for path, module in walk(plan.target.state.root, unwrap=True):
            members = [*own_parameters(module), *own_buffers(module), *own_attributes(module)]
            for name, tensor in members:
                key = f"{path}.{name}" if path else name
                # An attribute that was computed from the weights, as by the old weight_norm, is
                # computed again on each call and so needs no memory from us.
                if tensor is None or tensor.grad_fn is not None:
                    continue
                if not is_meta(tensor):
                    self.device = self.device if tensor.is_cpu else tensor.device
                elif place_of(tensor) in filled or tensor.numel() == 0:
                    self._tensors[id(tensor)] = tensor
                    if name in parameter_slots(module) and is_dense(tensor):
                        self._parameters.append((parameter_slots(module), name, tensor))
                else:
                    left[key] = key in values
        if left:
            raise CheckpointError(stays_on_meta(plan.target.name, left), plan.report())

    def materialise(self) -> None:
        storages: dict[Hashable, Tensor] = {}
        with torch.inference_mode(False):
            for tensor in self._tensors.values():
                if is_dense(tensor):
                    memory = memory_of(tensor)
                    if memory not in storages:
                        size = tensor.untyped_storage().nbytes()
                        storages[memory] = torch.empty(size, dtype=torch.uint8, device=self.device)
                    real = torch.empty(0, dtype=tensor.dtype, device=self.device)
                    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                    real.set_(storages[memory].untyped_storage(), *layout).requires_grad_(
                        tensor.requires_grad
                    )
                else:
                    real = _empty_wrapper(tensor, self.device)
                _swap(tensor, real)
                self._swapped.append((tensor, real))

    def tie(self) -> None:
        """Make one parameter of those that name the same memory in the same way.

        accelerate's init_empty_weights wraps a parameter anew each time that it is assigned.
        """
        first: dict[Hashable, Any] = {}
        for slots, name, tensor in self._parameters:
            if slots.get(name) is tensor:
                slots[name] = first.setdefault((place_of(tensor), tensor.requires_grad), tensor)

    def undo(self) -> None:
        while self._swapped:
            _swap(*self._swapped.pop())


def is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and any(piece.is_meta for piece in pieces(value))


def _empty_wrapper(tensor: Any, device: torch.device) -> Tensor:
    """A tensor that wraps others, such as a DTensor, with new memory for those."""
    place = tensor.device_mesh.device_type if is_dtensor(tensor) else device
    real = torch.empty_like(tensor, device=place).requires_grad_(tensor.requires_grad)
    inner = vars(real) if hasattr(real, "__dict__") else {}
    inner.update({name: value for name, value in vars(tensor).items() if name not in inner})
    return real


def _swap(tensor: Tensor, other: Tensor) -> None:
    if is_dense(tensor):
        # swap_tensors would refuse a weight to which an RNN holds a weak reference.
        swap_contents(tensor, other)
    else:
        torch.utils.swap_tensors(tensor, other)  # type: ignore[no-untyped-call]


def stays_on_meta(model: str, left: dict[str, bool]) -> str:
    names = ", ".join([*left][:8]) + (f" and {len(left) - 8} more" if len(left) > 8 else "")
    lines = [
        f"Nothing was loaded into {model}, since these would stay on the meta device: {names}."
    ]
    if not all(left.values()):
        lines.append(
            "No checkpoint holds a buffer that is not saved. Build the model under "
            "accelerate.init_empty_weights(), which computes its buffers, or on a real device."
        )
    if any(left.values()):
        lines.append("Build the layers that are not loaded on a real device first.")
    return "\n".join(lines)
