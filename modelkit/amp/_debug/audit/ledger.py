"""Record where each storage of a forward pass came from, and which of them the graph keeps.

Saved-tensor hooks cannot tell: an inner pair, such as checkpointing's, hides tensors from an outer
one. So a storage counts as kept if it loses a user when the graph is let go.
"""

import dataclasses
import gc
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from modelkit._modules.walk import own_parameters
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.ops import op_name, written_by
from modelkit.amp._debug.tracking import CallStack, Running
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in
from modelkit.amp._recompute import held_by
from modelkit.amp._rules import is_norm


class Site(NamedTuple):
    place: Running
    op: str


@dataclasses.dataclass(eq=False)
class Entry:
    place: Running
    dtype: torch.dtype
    size: int
    is_weight: bool = False
    is_norm_output: bool = False
    cause: Site | None = None
    """For float32, the upcast that it goes back to."""


class Ledger(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, root: Running, stack: CallStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.root, self.stack, self.caller = root, stack, Caller()
        self.entries: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()
        self.sites: dict[Site, None] = {}
        self.held: dict[Entry, Tensor] = {}
        """The model's own tensors."""
        self.backups: dict[Entry, Tensor] = {}
        self.place = root
        """Where the last op ran."""

    def add_weight(self, tensor: Tensor, owner: Running) -> None:
        if is_ordinary(tensor) and self.entry_of(tensor) is None:
            entry = Entry(owner, tensor.dtype, tensor.untyped_storage().nbytes(), is_weight=True)
            self.entries[tensor.untyped_storage()], self.held[entry] = entry, tensor

    def entry_of(self, tensor: Tensor) -> Entry | None:
        return self.entries.get(tensor.untyped_storage()) if is_ordinary(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            # The subclass then runs ops on the tensors inside it, and those are seen.
            return NotImplemented
        kwargs = kwargs or {}
        self.place = self.stack.running[-1] if self.stack.running else self.root
        with torch._C.DisableTorchFunction():
            # FSDP gathers a module's weights into new memory just before it runs.
            for _, weight in own_parameters(self.place.module):
                if weight is not None and (entry := self.entry_of(weight)) is not None:
                    entry.is_weight = True
            for tensor in written_by(func, args, kwargs):
                self._back_up(self.entry_of(tensor))
            result = func(*args, **kwargs)
            inputs = tensors_in(*args, *kwargs.values())
            for tensor in tensors_in(result):
                if is_ordinary(tensor) and self.entry_of(tensor) is None:
                    self._add(tensor, func, inputs)
        return result

    def _back_up(self, entry: Entry | None) -> None:
        if entry in self.held and entry not in self.backups:
            self.backups[entry] = self.held[entry].clone()

    def undo_writes(self) -> None:
        """A forward pass may change a weight, as `Embedding(max_norm=...)` does."""
        for entry, backup in self.backups.items():
            self.held[entry].data.copy_(backup)

    def _add(self, output: Tensor, func: Any, inputs: list[Tensor]) -> None:
        storage = output.untyped_storage()
        entry = self.entries[storage] = Entry(self.place, output.dtype, storage.nbytes())
        sources = [(tensor, self.entry_of(tensor)) for tensor in inputs]
        entry.is_weight = bool(sources) and all(known and known.is_weight for _, known in sources)
        if entry.is_weight:
            return
        is_cast = func is torch.ops.aten._to_copy.default
        is_widening = is_cast and output.dtype == torch.float32
        entry.is_norm_output = (is_norm(self.place.module) and not is_widening) or (
            is_cast and any(known and known.is_norm_output for _, known in sources)
        )
        if output.dtype != torch.float32:
            return
        caused = [
            (tensor.numel(), known.cause) for tensor, known in sources if known and known.cause
        ]
        size, entry.cause = max(caused, key=lambda pair: pair[0], default=(0, None))
        halves = [
            tensor.numel()
            for tensor, known in sources
            if tensor.dtype in HALF and not (known and known.is_weight)
        ]
        # A statistic is no upcast. And where float32 of this size comes in, it is upstream's doing.
        if halves and size < max(halves) <= output.numel():
            entry.cause = Site(self.place, self.caller.name or op_name(func))
            self.sites[entry.cause] = None

    def kept_by(self, nodes: list[Any]) -> list[Entry]:
        """What the graph that ends in `nodes` keeps. Empties the list, to let go of the graph."""
        saved = {self.entry_of(tensor) for tensor in _saved_tensors(nodes)}
        with_graph = self._count_users()
        nodes.clear()
        without = self._count_users()
        return [e for e, users in with_graph.items() if e in saved or without.get(e, 0) < users]

    def survivors(self) -> list[Entry]:
        """What the forward pass made and something still holds."""
        own = {*self.held, *map(self.entry_of, self.held.values())}
        return [entry for entry in self._count_users() if entry not in own]

    def _count_users(self) -> dict[Entry, int]:
        gc.collect()
        for storage, entry in self.entries.items():
            # FSDP shrinks a storage to nothing when it has done with it.
            entry.size = storage.nbytes()
        count: Any = torch._C._storage_Use_Count
        return {entry: count(storage._cdata) for storage, entry in self.entries.items()}


class Caller(TorchFunctionMode):
    """The function that the model called. Below autocast, every upcast is just a copy."""

    name = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.name = getattr(func, "__name__", "").strip("_")
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.name = ""


def _saved_tensors(nodes: list[Any]) -> Iterator[Tensor]:
    """What nodes hold in plain sight, such as the weights themselves. Needs torch 2.10."""
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for name in dir(node):
            slots = getattr(node, name) if name.startswith("_raw_saved_") else ()
            for slot in slots if isinstance(slots, tuple) else [slots]:
                yield from tensors_in(held_by(getattr(slot, "data", None)))
        following = {child for child, _ in node.next_functions} - seen - {None}
        seen |= following
        pending += following
