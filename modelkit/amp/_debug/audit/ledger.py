"""Record where each storage of a forward pass came from, and which of them the graph keeps.

Saved-tensor hooks cannot show what is kept, because inner hooks, such as checkpointing's, hide
tensors from outer ones. So a storage counts as kept if an autograd node lists it as saved, or if
its reference count drops when the graph is freed.
"""

import dataclasses
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from modelkit._modules.walk import own_parameters
from modelkit._torch.autograd import no_torch_function
from modelkit._torch.fakes import is_fake
from modelkit._torch.operators import OpMode, schema_of
from modelkit._torch.retention import (
    SHOWS_SAVED_TENSORS,
    holders_of,
    packed_by,
    saves_changed_tensor,
    use_count,
)
from modelkit._torch.simulation import IS_ALL_TRUE
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.tracking import CallStack, Running
from modelkit.amp._ops import is_ordinary, is_wrapper, tensors_in
from modelkit.amp._recompute import held_by
from modelkit.amp._steps.functional import REPLACEMENTS

# Elementwise ops whose backward needs none of their arguments.
_KEEP_NOTHING = {"add", "add_", "sub", "sub_", "rsub", "neg", "clone"}


@dataclasses.dataclass(eq=False)
class Allocation:
    """What is known of one storage."""

    place: str
    """The name of the module that made or owns it."""
    dtype: torch.dtype
    size: int
    is_weight: bool = False
    """Whether it is one of the model's own tensors, or was made from those alone."""
    is_own: bool = False
    """Whether it is one of the model's own tensors."""
    upcast: tuple[str, str] | None = None
    """For float32, the module and op at which half precision was widened on the way to it."""
    is_formula_step: bool = False
    """Whether the module that made it went on to give it to an elementwise op that keeps it."""
    half_sums: int = 0
    """How many additions in a row have rounded it to half precision, as on a residual path."""


Allocations = weakref.WeakKeyDictionary[UntypedStorage, Allocation]


class Ledger(OpMode):
    """Watches the ops of one pass, and adds what they allocate to `allocations`."""

    def __init__(self, allocations: Allocations, device: str, in_place: bool) -> None:
        super().__init__()
        self.allocations, self.in_place = allocations, in_place
        self.stack, self.calls = CallStack(), Calls(self, device)
        self.made: set[Allocation] = set()
        """The allocations that this pass made. `allocations` also has those of earlier passes."""
        self.upcasts: dict[tuple[str, str], None] = {}
        self.narrows_weights: dict[str, bool] = {}
        """Each module that ran -> whether a half copy of a weight was made there."""
        self.half_sums: dict[str, int] = defaultdict(int)
        """Each module that adds tensors -> the largest `half_sums` of its results."""
        self.raised_in: str | None = None
        """The innermost module that an error is on its way out of."""

    @property
    def place(self) -> str:
        return self.stack.running[-1].name if self.stack.running else ""

    def enter(self, running: Running, args: Any) -> None:
        self.narrows_weights.setdefault(running.name, False)
        self.raised_in = None

    def leave(self, running: Running, kwargs: Any, output: Any) -> None:
        has_failed = output is None and sys.exc_info()[1] is not None
        self.raised_in = (self.raised_in or running.name) if has_failed else None

    def add_weight(self, tensor: Tensor | None, owner: str) -> None:
        if tensor is not None and is_ordinary(tensor):
            known = self.allocations.setdefault(
                tensor.untyped_storage(), Allocation(owner, tensor.dtype, 0)
            )
            known.is_weight = known.is_own = True

    def find(self, tensor: Tensor) -> Allocation | None:
        return self.allocations.get(tensor.untyped_storage()) if is_ordinary(tensor) else None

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
            for running in self.stack.running[0 if self.in_place else -1 :]:
                for _, weight in own_parameters(running.module):
                    self.add_weight(weight, running.name)
            result = func(*args, **kwargs)
            sources = [(t, self.find(t)) for t in tensors_in(*args, *kwargs.values())]
            for output in filter(is_ordinary, tensors_in(result)):
                made = self.find(output) or self._add(output, schema_of(func).name, sources)
                if torch.Tag.pointwise in getattr(func, "tags", ()):
                    self._note_elementwise(made, schema_of(func).name, sources)
        return result

    def _add(self, output: Tensor, op: str, sources: list[Any]) -> Allocation:
        """`sources` has each of the op's tensors, with its allocation or None."""
        made = self.allocations[output.untyped_storage()] = Allocation(self.place, output.dtype, 0)
        self.made.add(made)
        made.is_weight = bool(sources) and all(known and known.is_weight for _, known in sources)
        if made.is_weight and output.dtype in HALF:
            self.narrows_weights[made.place] = True
        if not made.is_weight and output.dtype == torch.float32:
            widened = [(t.numel(), known.upcast) for t, known in sources if known and known.upcast]
            widened_size, made.upcast = max(widened, key=lambda pair: pair[0], default=(0, None))
            halves = [t.numel() for t, k in sources if t.dtype in HALF and not (k and k.is_weight)]
            # Blame this op only if its output is as large as its half input, which a statistic is
            # not, and no input of that size is already float32 because of an earlier upcast.
            if halves and widened_size < max(halves) <= output.numel():
                made.upcast = made.place, self.calls.current or op
                self.upcasts[made.upcast] = None
        return made

    def _note_elementwise(self, made: Allocation, op: str, sources: list[Any]) -> None:
        inputs = [known for _, known in sources if known]
        for known in inputs:
            is_local = known is not made and known.place == self.place
            known.is_formula_step |= is_local and op not in _KEEP_NOTHING
        is_sum = op in ("add", "add_") and len(sources) == 2
        if made.dtype in HALF:
            made.half_sums = is_sum + max((known.half_sums for known in inputs), default=0)
        if is_sum:
            self.half_sums[self.place] = max(self.half_sums[self.place], made.half_sums)

    def kept_by(self, ends: list[Any], weights: list[Tensor]) -> tuple[list[Allocation], bool]:
        """What the graph with these last nodes keeps, and whether backward can use all of it.

        Empties the list, to free the graph.
        """
        saved, is_usable = self._saved_by(ends)
        with_graph = self._count_users()
        # Saving a weight adds no user to its storage. If nodes do not show what they have saved,
        # count the weight's own holders, apart from the node that accumulates its gradient.
        weights = [] if SHOWS_SAVED_TENSORS else weights
        nodes = _graph(ends) if weights else ()
        accumulated = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        holders = [holders_of(weight) - (id(weight) in accumulated) for weight in weights]
        ends.clear()
        without = self._count_users()
        saved |= {self.find(w) for w, n in zip(weights, holders, strict=True) if holders_of(w) < n}
        kept = [a for a, users in with_graph.items() if a in saved or without.get(a, 0) < users]
        return [allocation for allocation in kept if allocation.size], is_usable

    def _saved_by(self, ends: list[Any]) -> tuple[set[Allocation | None], bool]:
        """What the nodes say they have saved, and whether none of it has been changed in place."""
        nodes = list(_graph(ends))
        saved = tensors_in(*(held_by(packed) for node in nodes for packed in packed_by(node)))
        return set(map(self.find, saved)), not any(map(saves_changed_tensor, nodes))

    def _count_users(self) -> dict[Allocation, int]:
        gc.collect()
        for storage, allocation in self.allocations.items():
            # Sizes are read last, since FSDP shrinks a storage to nothing when it has done with it.
            allocation.size = storage.nbytes()
        return {allocation: use_count(storage) for storage, allocation in self.allocations.items()}


class Calls(TorchFunctionMode):
    """Tracks which torch function is running, so that an upcast can be attributed to it.

    `Ledger` sees ops after autocast has acted, where an upcast looks like any other copy.
    """

    def __init__(self, ledger: Ledger, device: str) -> None:
        super().__init__()
        self.ledger, self.device = weakref.proxy(ledger), device
        self.current = ""
        """The name of the function that is running, or that has just raised an error."""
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
                self.replaceable[self.ledger.place] = None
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
