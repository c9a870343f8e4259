"""Note which tensors a model's own loading code reads, and which it writes to.

A comparison with the snapshot cannot tell that. Code that converts a value changes nothing when it
loads the same source again, and code that drops a key changes nothing either.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from modelkit._checkpoint.memory import nested_tensors, place_of

# These methods read no values.
_QUERIES = {"size", "dim", "numel", "__len__", "is_floating_point"}


class Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._is_paused = False
        self._read: set[int] = set()
        self._written: set[Hashable] = set()

    def note_read(self, tensors: list[Tensor]) -> None:
        self._read.update(map(id, tensors))

    def has_read(self, value: Any) -> bool:
        """`value` must have existed before the load, since it is recognised by its id."""
        return any(id(tensor) in self._read for tensor in nested_tensors(value))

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
        operands = [*nested_tensors([args, kwargs])]
        places = {place_of(tensor) for tensor in operands} if name == "copy_" else set()
        # A copy of a tensor onto itself loads nothing.
        if len(operands) == 2 and len(places) == 1 and all(places):
            return args[0]
        self.note_read(operands)
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            self._written.add(place_of(args[0]))
        return func(*args, **kwargs)
