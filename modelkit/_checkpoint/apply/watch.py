"""Follow the source's values through a model's own loading code, by the torch calls it makes."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import UntypedStorage
from torch.overrides import TorchFunctionMode

from modelkit._checkpoint.memory import pieces, tensors_in

# These take values out of torch, where they cannot be followed.
_EXITS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}


class Watch(TorchFunctionMode):
    """`before` is called with the arguments of each call, and may skip it by returning True."""

    def __init__(self, before: Callable[[str, Any], bool]) -> None:
        super().__init__()
        self._before = before
        self._origins: WeakKeyDictionary[UntypedStorage, set[str]] = WeakKeyDictionary()
        self.left_torch: set[str] = set()
        """The keys whose values became numbers or arrays."""

    def mark(self, value: Any, keys: set[str]) -> None:
        for storage in storages_in(value) if keys else ():
            self._origins.setdefault(storage, set()).update(keys)

    def origins(self, value: Any) -> set[str]:
        """The keys whose values `value` was computed or copied from."""
        return {key for storage in storages_in(value) for key in self._origins.get(storage, ())}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        # An attribute such as shape reads no values, and one such as data shares its storage.
        if name == "__get__":
            return func(*args)
        operands = (*args, *(kwargs or {}).values())
        if self._before(name, operands):
            return args[0]
        result = func(*args, **kwargs or {})
        keys = self.origins(operands)
        # A call that writes to a tensor returns it, apart from this one.
        self.mark(args[0] if name == "__setitem__" else result, keys)
        if name in _EXITS:
            self.left_torch |= keys
        return result


def storages_in(value: Any) -> Iterator[UntypedStorage]:
    return (piece.untyped_storage() for tensor in tensors_in(value) for piece in pieces(tensor))
