"""transformers' caches, and their layers."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Container, Holds, Values
from modelkit._tensors.walk import tensor_leaves

_LAYERS = "CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer"
_BATCH_FIRST = *_LAYERS, "Cache", "ReformerDynamicCache", "xLSTMCache"
_PREALLOCATED_OR_PACKED = "StaticCache", "StaticLayer", "QuantizedCache", "BaseQuantizedLayer"


def is_cache(data: Any) -> bool:
    """Whether it is a cache or one of its layers. Some models' caches have no base class."""
    ends = "Cache", "CacheLayer"
    names = [cls.__name__ for cls in type(data).__mro__ if cls.__name__.endswith(ends)]
    return is_a(data, "transformers", *_LAYERS, *names)


class CacheContainer(Container):
    """A cache of transformers', or one of its layers.

    A model changes its cache in place, so a rebuilt cache shares nothing with the old one that the
    model would write to.
    """

    has_identity = is_batch = is_always_rebuilt = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        # `rebuild` sets the cache's device and dtype from its new tensors.
        self.placement = {k: self.attributes.pop(k, None) for k in ("device", "dtype")}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        before, after = (tensor_leaves(each, _open) for each in (self.attributes, attributes))
        placement = {
            key: getattr(new, key)
            for old, new in zip(before, after, strict=False)
            for key, was in self.placement.items()
            if old.ndim and getattr(old, key) == was
        }
        cache = super().rebuild({}, {**attributes, **placement})
        if is_a(cache, "transformers", *_LAYERS):
            return cache
        return _unshared(cache, {_memory(tensor) for tensor in before})

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        is_known = is_a(self.data, "transformers", *_BATCH_FIRST)
        if not is_known or is_a(self.data, "transformers", *_PREALLOCATED_OR_PACKED):
            raise ValueError(
                f"{name} is a {type(self.data).__name__}, which cannot be cut or joined by sample. "
                "Leave it out, or call the model with use_cache=False."
            )
        if is_a(self.data, "transformers", "CacheLayerMixin"):
            lengths = sorted({int(batch.data.get_seq_length()) for batch in batches})
            if len(lengths) > 1:
                raise ValueError(
                    f"{name} is a cache's {type(self.data).__name__} with {lengths[0]} tokens in "
                    f"one batch and {lengths[-1]} in another. Pad the inputs to one length, or "
                    "call the model with use_cache=False."
                )

    def holds(self, key: Any, value: Any) -> Holds:
        is_placeholder = isinstance(value, Tensor) and value.shape == (0,)
        return Holds.CONSTANT if is_placeholder or key == "seqlen_offset" else Holds.STATE


def _open(value: Any) -> Container | None:
    return CacheContainer(value) if is_cache(value) else None


def _memory(tensor: Tensor) -> object:
    """The same object for a tensor and for each view of it."""
    return tensor.untyped_storage()


def _unshared(value: Any, old: set[object]) -> Any:
    """A copy of a cache, with a clone of each tensor that lies in the `old` cache's memory.

    No other tensor is read, because a non-blocking move may still be filling it.
    """
    if isinstance(value, Tensor):
        return value.clone() if _memory(value) in old else value
    if type(value) in (list, tuple):
        return type(value)(_unshared(item, old) for item in value)
    if not (isinstance(value, dict) or is_cache(value)):
        return value
    # A dynamic layer replaces these, and never writes to them.
    shared = ("keys", "values") if is_a(value, "transformers", "DynamicLayer") else ()
    new = copy.copy(value)
    parts = new if isinstance(new, dict) else vars(new)
    parts.update({key: _unshared(part, old) for key, part in parts.items() if key not in shared})
    return new
