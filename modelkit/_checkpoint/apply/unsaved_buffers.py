"""Have transformers compute the buffers that no checkpoint holds, such as Llama's `inv_freq`.

A model that was built on the meta device has no values for them, and none after `to_empty` either.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._checkpoint.match.layouts import transformers
from modelkit._checkpoint.match.layouts.conversion import failure_in
from modelkit._checkpoint.memory import is_dense, is_same
from modelkit._checkpoint.replica import replica_of
from modelkit._checkpoint.report import CheckpointError
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import walk
from modelkit._torch.modules import buffer_slots, is_unsaved_buffer, parameter_slots

# transformers sets this attribute on each module that it has initialised. It initialises no module
# on the meta device.
_INITIALISED = "_is_hf_initialized"


def computed_buffers(modules: Mapping[str, nn.Module]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each buffer without values that its library can compute, and those values."""
    models = {path for path, module in modules.items() if transformers.is_model(module)}
    wanted: dict[str, dict[tuple[str, str], Tensor]] = {path: {} for path in models}
    for path, module in modules.items() if models else ():
        owner = next((above for above in lineage(path) if above in models), None)
        for name, buffer in buffer_slots(module).items():
            if owner is None or buffer is None or not is_dense(buffer):
                continue
            is_empty = buffer.is_meta or not vars(modules[owner]).get(_INITIALISED)
            if is_empty and is_unsaved_buffer(module, name):
                wanted[owner][path.removeprefix(owner).removeprefix("."), name] = buffer
    for owner, buffers in wanted.items():
        if not buffers:
            continue
        try:
            # Initialise twice, starting from zeros and from ones. A buffer that transformers does
            # not compute keeps its starting value, so its two results differ.
            first, second = (_initialised(modules[owner], buffers, filler) for filler in (0, 1))
        except Exception as error:
            task = f"compute the buffers of {type(modules[owner]).__name__} that are not saved"
            raise CheckpointError(failure_in("transformers", task, error)) from error
        for place, buffer in buffers.items():
            if not first[place].is_meta and is_same(first[place], second[place]):
                yield buffer, first[place]


def mark_initialised(modules: Mapping[str, nn.Module]) -> None:
    """Mark each transformers model as initialised, as `from_pretrained` does.

    A later load then does not compute its buffers again.
    """
    for model in filter(transformers.is_model, modules.values()):
        vars(model)[_INITIALISED] = True


def _initialised(
    model: nn.Module, buffers: Mapping[tuple[str, str], Tensor], filler: int
) -> dict[tuple[str, str], Tensor]:
    """Run the library's initialisation on a replica, in which only `buffers` have memory."""
    replica: Any = replica_of(model)
    modules = dict(walk(replica, remove_duplicate=False))
    for module in modules.values():
        for slots in parameter_slots(module), buffer_slots(module):
            slots.update({k: _on_meta(v) for k, v in slots.items() if v is not None})
    for (path, name), buffer in buffers.items():
        filled = torch.full(buffer.shape, filler, dtype=buffer.dtype, device="cpu")
        buffer_slots(modules[path])[name] = filled
    # A module may initialise its children's buffers too. Children come first, as in the library.
    paths = {above for path, _ in buffers for above in lineage(path)}
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        for path in sorted(paths, reverse=True):
            replica._init_weights(modules[path])
    return {(path, name): getattr(modules[path], name) for path, name in buffers}


def _on_meta(tensor: Tensor) -> Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank
