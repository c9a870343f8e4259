"""Record where each storage of a forward pass came from, and which of them the graph keeps.

Saved-tensor hooks cannot tell: an inner pair, such as checkpointing's, hides tensors from an outer
one. So a storage counts as kept if it loses a user when the graph is let go.
"""

import dataclasses
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from modelkit._modules.walk import own_parameters
from modelkit._tensors import find_tensors
from modelkit._torch.autograd import no_torch_function
from modelkit._torch.modules import child_slots
from modelkit._torch.operators import OpMode, schema_of
from modelkit._torch.retention import packed_by, saves_changed_tensor, use_count
from modelkit._torch.simulation import IS_ALL_TRUE, is_fake
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.tracking import CallStack, Running
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in
from modelkit.amp._recompute import held_by
from modelkit.amp._steps.functional import REPLACEMENTS

Entries = weakref.WeakKeyDictionary[UntypedStorage, "Entry"]


# Elementwise ops whose backward needs none of their arguments.
_KEEP_NOTHING = {"add", "add_", "sub", "sub_", "rsub", "neg", "clone"}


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
    is_formula_step: bool = False
    """Whether the module that made it went on to give it to an elementwise op that keeps it."""


class Ledger(OpMode):
    def __init__(self, root: Running, device: str, is_sharded: bool) -> None:
        super().__init__()
        self.is_sharded = is_sharded
        self.root, self.stack = root, CallStack()
        self.calls = Calls(self, device)
        self.entries: Entries = weakref.WeakKeyDictionary()
        self.upcasts: dict[Site, None] = {}
        self.weights: set[Entry] = set()
        """The model's own tensors, as opposed to what the pass makes of them."""
        self.narrows_weights: dict[str, bool] = {}
        """Each module that ran -> whether a half copy of a weight was made there."""
        self.block_dtypes: list[torch.dtype] = []
        """Those of what the modules that hold other modules have returned, in order."""
        self.raised_in: Running | None = None
        """The innermost module that an error is on its way out of."""

    @property
    def place(self) -> Running:
        return self.stack.running[-1] if self.stack.running else self.root

    def enter(self, running: Running, args: Any) -> None:
        self.narrows_weights.setdefault(running.name, False)
        self.raised_in = None

    def leave(self, running: Running, kwargs: Any, output: Any) -> None:
        has_failed = output is None and sys.exc_info()[1] is not None
        self.raised_in = (self.raised_in or running) if has_failed else None
        if child_slots(running.module):
            with no_torch_function():
                self.block_dtypes += [tensor.dtype for tensor in find_tensors(output)]

    def add_weight(self, tensor: Tensor | None, owner: Running) -> None:
        if tensor is not None and is_ordinary(tensor):
            storage = tensor.untyped_storage()
            entry = self.entries.setdefault(storage, Entry(owner, tensor.dtype, storage.nbytes()))
            entry.is_weight = True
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
            # FSDP and offloading put a module's weights into other memory just before it runs.
            # FSDP1 registers its flat weight further out, and gives this module plain views.
            for running in self.stack.running[0 if self.is_sharded else -1 :]:
                for _, weight in own_parameters(running.module):
                    self.add_weight(weight, running)
            result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                if is_ordinary(tensor) and tensor.untyped_storage() not in self.entries:
                    self._add(tensor, func, tensors_in(*args, *kwargs.values()))
        return result

    def _add(self, output: Tensor, func: Any, inputs: list[Tensor]) -> None:
        place, op = self.place, schema_of(func).name
        storage = output.untyped_storage()
        entry = self.entries[storage] = Entry(place, output.dtype, storage.nbytes())
        sources = [(tensor, self.entry_of(tensor)) for tensor in inputs]
        entry.is_weight = bool(sources) and all(known and known.is_weight for _, known in sources)
        if entry.is_weight and output.dtype in HALF:
            self.narrows_weights[place.name] = True
        if torch.Tag.pointwise in getattr(func, "tags", ()) and op not in _KEEP_NOTHING:
            for _, known in sources:
                if known and known.place == place:
                    known.is_formula_step = True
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
            entry.cause = Site(place, self.calls.current or op)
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
        """What the nodes say they have saved, and whether none of it has been changed in place.

        Counting users misses a tensor that outlives the graph, such as a weight. This finds it.
        """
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
        """The name of the one that is running, or that has just raised an error."""
        self.saw_autocast = False
        self.replaceable: dict[str, None] = {}
        """The names of the modules that, under autocast, call what `functional=` replaces."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is IS_ALL_TRUE and is_fake(args[0]):
            return True
        self.current = getattr(func, "__name__", "").strip("_")
        if torch.is_autocast_enabled(self.device):
            self.saw_autocast = True
            if any(func is stock for stock, _ in REPLACEMENTS):
                self.replaceable[self.ledger.place.name] = None
        result = func(*args, **(kwargs or {}))
        self.current = ""
        return result


def _graph(ends: list[Any]) -> Iterator[Any]:
    seen = set(ends)
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        earlier = {child for child, _ in node.next_functions} - seen - {None}
        seen |= earlier
        pending += earlier
