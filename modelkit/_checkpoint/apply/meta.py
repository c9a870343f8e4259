"""Give memory to the tensors of a model that was built on the meta device."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._checkpoint.apply.unsaved_buffers import computed_buffers, mark_initialised
from modelkit._checkpoint.memory import is_dense, is_dtensor, is_meta, place_of, storage_key
from modelkit._checkpoint.plan.loaders import is_fsdp2_hook
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.fsdp import fsdp2_groups, sharded_device
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters
from modelkit._torch.modules import clean_load_result, hooks, parameter_slots
from modelkit._torch.storage import swap_contents


class MetaTensors:
    """Allocates memory for a model's meta tensors, and can undo that.

    Each tensor stays the same Python object, so tied weights and an optimiser that holds it stay
    valid.
    """

    def __init__(self, plan: Plan) -> None:
        """Refuses a plan that would leave the model partly without data."""
        values = plan.target.values
        self.keys = {key for key in (*plan.loads, *plan.wanted) if is_meta(values[key])}
        """The model's keys that are to be loaded and have no memory yet."""
        self._tensors: dict[int, Tensor] = {}
        self._parameters: list[tuple[dict[str, Any], str, Tensor]] = []
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._modules = plan.target.modules
        self._computed = {id(old): (old, new) for old, new in computed_buffers(self._modules)}
        if not (self.keys or self._computed):
            return
        self._devices = Devices(module for _, module in plan.target.state.modules)
        filled = {place_of(values[key]) for key in (*self.keys, *plan.covered)}
        left: dict[str, bool] = {}
        for path, module in plan.target.state.modules:
            members = [*own_parameters(module), *own_buffers(module), *own_attributes(module)]
            for name, tensor in members:
                key = f"{path}.{name}" if path else name
                # An attribute that was computed from the weights, as by the old weight_norm, is
                # computed again on each call and so needs no memory from us.
                if tensor is None or tensor.grad_fn is not None:
                    continue
                if not is_meta(tensor) or id(tensor) in self._computed:
                    continue
                if place_of(tensor) in filled or tensor.numel() == 0:
                    self._tensors[id(tensor)] = tensor
                    if name in parameter_slots(module) and is_dense(tensor):
                        self._parameters.append((parameter_slots(module), name, tensor))
                else:
                    left[key] = key in values
        if left and self.keys:
            raise CheckpointError(stays_on_meta(plan.target.name, left), plan.report())

    def materialise(self) -> None:
        storages: dict[Hashable, Tensor] = {}
        with torch.inference_mode(False):
            for tensor in self._tensors.values():
                device = self._devices.of(tensor)
                if is_dense(tensor):
                    self._swap(tensor, _empty_view(tensor, device, storages))
                else:
                    self._swap(tensor, _empty_wrapper(tensor, device))
            for buffer, values in self._computed.values():
                self._swap(buffer, values.to(self._devices.of(buffer), buffer.dtype, copy=True))

    def finish(self) -> None:
        """Call this once the load can no longer be undone."""
        if self._computed:
            mark_initialised(self._modules)
        # FSDP2 pads and pins its shards in a hook, which a plain copy has not run.
        for module in self._modules.values() if self.keys else ():
            for hook in filter(is_fsdp2_hook, hooks(module, "load_state_dict_post").values()):
                hook(module, clean_load_result())
        # accelerate's init_empty_weights wraps a parameter anew each time that it is assigned, so
        # the names of a tied weight have different objects. Make them one again.
        first: dict[Hashable, Any] = {}
        for slots, name, tensor in self._parameters:
            if slots.get(name) is tensor:
                slots[name] = first.setdefault((place_of(tensor), tensor.requires_grad), tensor)

    def undo(self) -> None:
        while self._swapped:
            _swap(*self._swapped.pop())

    def _swap(self, tensor: Tensor, real: Tensor) -> None:
        _swap(tensor, real)
        self._swapped.append((tensor, real))


class Devices:
    """Where a model's tensors belong, once they have memory."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._offloaded: set[int] = set()
        self._default = torch.device("cpu")
        sharded = None
        for module in modules:
            records = (record for group in fsdp2_groups(module) for record in group.fsdp_params)
            self._offloaded.update(id(r.sharded_param) for r in records if r.offload_to_cpu)
            sharded = sharded or sharded_device(module)
            for _, tensor in (*own_parameters(module), *own_buffers(module)):
                if is_dtensor(tensor):
                    sharded = sharded or _mesh_device(tensor)
                elif tensor is not None and not (tensor.is_cpu or tensor.is_meta):
                    self._default = tensor.device
        # Buffers are never sharded or offloaded. They lie where the model computes.
        self._default = sharded or self._default

    def of(self, tensor: Tensor) -> torch.device:
        if not is_meta(tensor):
            return tensor.device
        if id(tensor) in self._offloaded:
            return torch.device("cpu")
        return _mesh_device(tensor) if is_dtensor(tensor) else self._default


def _mesh_device(dtensor: Any) -> torch.device:
    return torch.device(dtensor.device_mesh.device_type)


def _empty_view(tensor: Tensor, device: torch.device, storages: dict[Hashable, Tensor]) -> Tensor:
    """Views of one storage on the meta device become views of one new storage in `storages`."""
    if (memory := storage_key(tensor)) not in storages:
        size = tensor.untyped_storage().nbytes()
        storages[memory] = torch.empty(size, dtype=torch.uint8, device=device)
    real = torch.empty(0, dtype=tensor.dtype, device=device)
    storage = storages[memory].untyped_storage()
    real.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return real.requires_grad_(tensor.requires_grad)


def _empty_wrapper(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor that wraps others, such as a DTensor, with new memory for those."""
    real = torch.empty_like(tensor, device=device).requires_grad_(tensor.requires_grad)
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
    """Write the error message for tensors that a load would leave on the meta device.

    `left` maps each tensor's name to whether it is in the model's state dict.
    """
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
