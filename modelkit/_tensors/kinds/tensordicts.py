"""`TensorDict`s, which are rebuilt by their own `apply`: they keep a device, a size and a cache."""

from typing import Any

from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Container, Values
from modelkit._tensors.kinds.mappings import WrapperContainer


class TensorDictContainer(Container):
    """Its `batch_size` and `device` follow those of its new tensors."""

    is_batch = True

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, dict(data.items()), {}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        data = self.data
        changed = {key: new for key, new in items.items() if new is not self.items[key]}
        batch_size = self._batch_size(changed or items)
        devices = {new.device for new in changed.values() if _has_shape(new)} or {data.device}
        return data.named_apply(
            lambda key, _: items[key],
            call_on_nested=True,
            filter_empty=False,
            batch_size=batch_size,
            device=devices.pop() if data.device is not None and len(devices) == 1 else None,
            names=data.names if len(batch_size) == data.batch_dims and any(data.names) else None,
        )

    def _batch_size(self, items: Values) -> list[int]:
        """Work out the new `batch_size`: the leading dimensions that all of `items` share.

        A value's trailing dimensions, which lay beyond the old `batch_size`, are left out.
        """
        shapes = []
        for key, new in items.items():
            if _has_shape(new):
                own = self.items[key].ndim - self.data.batch_dims
                is_kept = new.shape[: self.data.batch_dims] == self.data.batch_size
                shapes.append(
                    self.data.batch_size if is_kept else new.shape[: max(new.ndim - own, 0)]
                )
        if not shapes:
            return list(self.data.batch_size)
        shared = []
        for sizes in zip(*shapes, strict=False):
            if len(set(sizes)) > 1:
                break
            shared.append(sizes[0])
        return shared


class LazyStackContainer(Container):
    """A lazy stack of `TensorDict`s. Reading it by key would copy its tensors."""

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, dict(enumerate(data.tensordicts)), {}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        dim = self.data.stack_dim
        return type(self.data)(*items.values(), stack_dim=dim, stack_dim_name=self.data.names[dim])


def open_tensorclass(data: Any) -> Container:
    storage = data._tensordict
    kind = LazyStackContainer if is_lazy_stack(storage) else TensorDictContainer
    return WrapperContainer(data, "_tensordict", kind(storage))


def is_lazy_stack(value: Any) -> bool:
    return is_a(value, "tensordict", "LazyStackedTensorDict")


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) or is_a(value, "tensordict") or is_tensorclass(value)


def is_tensorclass(value: Any) -> bool:
    return hasattr(type(value), "from_tensordict") and hasattr(value, "_tensordict")


def is_non_tensor(value: Any) -> bool:
    """Whether this is the wrapper in which a `TensorDict` keeps a string or another object."""
    return is_a(value, "tensordict", "NonTensorDataBase", "NonTensorData", "NonTensorStack")
