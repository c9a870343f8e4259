"""Observe the torch calls that torch's loader and a model's own loading code make."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from modelkit._checkpoint.apply.plain import fill
from modelkit._checkpoint.memory import place_of, tensors_in

# These methods read no values.
_QUERIES = {"size", "dim", "numel", "__len__", "is_floating_point"}


class Postponed:
    """The plain copies. They have no backup, so they wait until the model's code has succeeded.

    torch's loader gets the model's own tensors in their place. If that code reaches outside its
    module, as a hook does that reads a sibling's weight, the waiting ends: the weights are backed
    up after all, and get their values in the order in which torch would have copied them.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        targets: Mapping[str, Tensor],
        outside: list[Tensor],
        back_up: Callable[[list[Tensor]], None],
    ) -> None:
        """`outside` has the tensors of the modules that have no loading code of their own."""
        self.waiting = dict(values)
        self.placeholders = {name: targets[name].detach() for name in values}
        self._names = {id(tensor): name for name, tensor in self.placeholders.items()}
        self._outside, self._back_up = {id(tensor): tensor for tensor in outside}, back_up
        self._passed: list[str] = []
        self._is_backed_up = False

    def before_call(self, operands: list[Tensor], *, uses_values: bool) -> None:
        names = [self._names[id(tensor)] for tensor in operands if id(tensor) in self._names]
        self._passed += names
        is_reached = uses_values and (names or any(id(t) in self._outside for t in operands))
        if is_reached and not self._is_backed_up:
            self._back_up([*self._outside.values(), *self.placeholders.values()])
            self._is_backed_up = True
        if self._is_backed_up:
            due = {name: self.waiting.pop(name) for name in self._passed if name in self.waiting}
            self._passed.clear()
            fill(self.placeholders, due)


class Observer(TorchFunctionMode):
    """Notes which tensors are read and which are written to."""

    def __init__(self, postponed: Postponed) -> None:
        super().__init__()
        self._postponed, self._is_paused = postponed, False
        self._read: set[int] = set()
        self._written: set[Hashable] = set()

    def note_read(self, tensors: list[Tensor]) -> None:
        self._read.update(map(id, tensors))

    def has_read(self, value: Any) -> bool:
        """`value` must have existed before the load, since it is recognised by its id."""
        return any(id(tensor) in self._read for tensor in tensors_in(value))

    def has_written(self, value: Any) -> bool:
        return bool(place := place_of(value)) and place in self._written

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # Reading an attribute uses the values only if it is a tensor, as `data` is.
        is_query = name in _QUERIES or (name == "__get__" and not isinstance(func(*args), Tensor))
        if is_query or self._is_paused:
            return func(*args, **kwargs)
        operands = [*tensors_in([args, kwargs])]
        places = {place_of(tensor) for tensor in operands} if name == "copy_" else set()
        copies_onto_itself = len(operands) == 2 and len(places) == 1 and all(places)
        self._postponed.before_call(operands, uses_values=not copies_onto_itself)
        if copies_onto_itself:
            return args[0]
        self.note_read(operands)
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            self._written.add(place_of(args[0]))
        return func(*args, **kwargs)
