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
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from modelkit._modules.walk import own_parameters
from modelkit._torch.autograd import no_torch_function
from modelkit._torch.operators import OpMode
from modelkit._torch.retention import packed_by, saves_changed_tensor, use_count
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.ops import op_name, written_by
from modelkit.amp._debug.tracking import CallStack, Running
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in
from modelkit.amp._recompute import held_by
from modelkit.amp._steps.functional import REPLACEMENTS

Entries = weakref.WeakKeyDictionary[UntypedStorage, "Entry"]


class Site(NamedTuple):
    place: Running
    op: str


@dataclasses.dataclass(eq=False)
class Entry:
    """One storage."""

    place: Running
    dtype: torch.dtype
    size: int
    is_weight: bool = False
    cause: Site | None = None
    """For float32, the upcast that it goes back to."""


class Ledger(OpMode):
    def __init__(self, root: Running, device: str) -> None:
        super().__init__()
        self.root, self.stack = root, CallStack()
        self.calls = Calls(self, device)
        self.entries: Entries = weakref.WeakKeyDictionary()
        self.upcasts: dict[Site, None] = {}
        self.weights: set[Entry] = set()
        """The model's own tensors, as opposed to what the pass makes of them."""
        self.backups: dict[UntypedStorage, UntypedStorage | None] = {}
        """The storages whose writes are to be undone -> their contents before the first."""

        self.is_sharded = False

    @property
    def place(self) -> Running:
        return self.stack.running[-1] if self.stack.running else self.root

    def add_weight(self, tensor: Tensor, owner: Running) -> None:
        if is_ordinary(tensor) and self.entry_of(tensor) is None:
            entry = Entry(owner, tensor.dtype, tensor.untyped_storage().nbytes(), is_weight=True)
            self.entries[tensor.untyped_storage()] = entry
            self.weights.add(entry)

    def entry_of(self, tensor: Tensor) -> Entry | None:
        return self.entries.get(tensor.untyped_storage()) if is_ordinary(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            # The subclass then runs ops on the tensors inside it, and those are seen.
            return NotImplemented
        kwargs = kwargs or {}
        if func.__name__ == "device.default":
            # A fake tensor is asked for its device several times in each op.
            return args[0].device
        with no_torch_function():
            self._note_fetched_weights()
            for tensor in written_by(func, args, kwargs) if self.backups else ():
                self._back_up(tensor)
            result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                if is_ordinary(tensor) and tensor.untyped_storage() not in self.entries:
                    self._add(tensor, func, tensors_in(*args, *kwargs.values()))
        return result

    def _note_fetched_weights(self) -> None:
        """FSDP and offloading put a module's weights into other memory just before it runs.

        FSDP1 registers its flat weight on a module further out, and gives this one plain views.
        """
        for place in self.stack.running if self.is_sharded else [self.place]:
            for _, weight in own_parameters(place.module):
                if weight is not None and is_ordinary(weight):
                    if weight.untyped_storage() not in self.entries:
                        self.add_weight(weight, place)
                    self.entries[weight.untyped_storage()].is_weight = True

    def guard(self, tensor: Tensor) -> None:
        """Have `undo_writes` cover a sharded weight, which has no stand-in to change."""
        self.is_sharded = True
        if is_ordinary(tensor) and tensor.untyped_storage().nbytes():
            self.backups[tensor.untyped_storage()] = None

    def _back_up(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage() if is_ordinary(tensor) else None
        if storage is not None and storage in self.backups and self.backups[storage] is None:
            self.backups[storage] = storage.clone()  # type: ignore[no-untyped-call]

    def undo_writes(self) -> None:
        for storage, backup in self.backups.items():
            # FSDP shrinks a storage to nothing when it has done with it.
            if backup is not None and backup.nbytes() == storage.nbytes():
                storage.copy_(backup)
        self.backups.clear()

    def _add(self, output: Tensor, func: Any, inputs: list[Tensor]) -> None:
        storage = output.untyped_storage()
        entry = self.entries[storage] = Entry(self.place, output.dtype, storage.nbytes())
        sources = [(tensor, self.entry_of(tensor)) for tensor in inputs]
        entry.is_weight = bool(sources) and all(known and known.is_weight for _, known in sources)
        if entry.is_weight or output.dtype != torch.float32:
            return
        upcast_inputs = [
            (tensor.numel(), known.cause) for tensor, known in sources if known and known.cause
        ]
        upcast_size, entry.cause = max(upcast_inputs, key=lambda pair: pair[0], default=(0, None))
        half_sizes = [
            tensor.numel()
            for tensor, known in sources
            if tensor.dtype in HALF and not (known and known.is_weight)
        ]
        # Blame this op only if its output is as large as its half input, which a statistic is not,
        # and no input of that size is already float32 because of an earlier upcast.
        if half_sizes and upcast_size < max(half_sizes) <= output.numel():
            entry.cause = Site(self.place, self.calls.current or op_name(func))
            self.upcasts[entry.cause] = None

    def kept_by(self, ends: list[Any]) -> tuple[list[Entry], bool]:
        """What the graph with these last nodes keeps, and whether backward can use all of it.

        Empties the list, to let go of the graph.
        """
        saved, is_usable = self._inspect(ends)
        with_graph = self._count_users()
        ends.clear()
        without = self._count_users()
        kept = [e for e, users in with_graph.items() if e in saved or without.get(e, 0) < users]
        return kept, is_usable

    def _inspect(self, ends: list[Any]) -> tuple[set[Entry | None], bool]:
        """A tensor that something else holds too, as a weight is held, shows only in this way."""
        saved, is_usable = set(), True
        for node in _graph(ends):
            saved |= set(map(self.entry_of, tensors_in(*map(held_by, packed_by(node)))))
            is_usable = is_usable and not saves_changed_tensor(node)
        return saved, is_usable

    def survivors(self) -> Entries:
        """What the forward pass made and something outside the model still holds."""
        made = {storage: e for storage, e in self.entries.items() if e not in self.weights}
        return weakref.WeakKeyDictionary(made)

    def _count_users(self) -> dict[Entry, int]:
        gc.collect()
        for storage, entry in self.entries.items():
            # FSDP shrinks a storage to nothing when it has done with it.
            entry.size = storage.nbytes()
        return {entry: use_count(storage) for storage, entry in self.entries.items()}


class Calls(TorchFunctionMode):
    """The torch functions that the model calls. Below autocast, every upcast is just a copy."""

    def __init__(self, ledger: Ledger, device: str) -> None:
        super().__init__()
        self.ledger, self.device = weakref.proxy(ledger), device
        self.current = ""
        """The name of the one that is running."""
        self.failure: tuple[int, str] = 0, ""
        """The id of the last error that one raised, and that function's name."""
        self.saw_autocast = False
        self.replaceable: dict[Running, None] = {}
        """The modules that, under autocast, call a function which `functional=` replaces."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.current = getattr(func, "__name__", "").strip("_")
        if torch.is_autocast_enabled(self.device):
            self.saw_autocast = True
            if any(func is stock for stock, _ in REPLACEMENTS):
                self.replaceable[self.ledger.place] = None
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            self.failure = id(error), self.current
            raise
        finally:
            self.current = ""


def _graph(ends: list[Any]) -> Iterator[Any]:
    seen = set(ends)
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        earlier = {child for child, _ in node.next_functions} - seen - {None}
        seen |= earlier
        pending += earlier
