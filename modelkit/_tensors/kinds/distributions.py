"""Distributions of torch's and diffusers', and the transforms inside them.

A distribution has no public way to be rebuilt, so its private attributes are named here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Container, Holds, Values
from modelkit._tensors.walk import Mapper

# Parameters that are stored without the batch dimensions if all samples share them, and the
# number of dimensions that each has for one sample.
_UNBROADCAST = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}


class DistributionContainer(Container):
    """Its `batch_shape` and `event_shape` follow the shapes of its new tensors."""

    is_batch = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        for name in "_batch_shape", "_event_shape":
            self.attributes.pop(name, None)
        # `_param` is a second name for whichever of these the distribution was given.
        self.given = [
            name
            for name in ("logits", "probs")
            if name in self.attributes and self.attributes[name] is self.attributes.get("_param")
        ]
        self.dropped: list[str] = []
        if self.given:
            del self.attributes["_param"]

    def rebuild(self, items: Values, attributes: Values) -> Any:
        param = {"_param": attributes[self.given[0]]} if self.given else {}
        new = super().rebuild({}, {**attributes, **param, **self._shapes(attributes)})
        for name in self.dropped:
            object.__delattr__(new, name)
        return new

    def holds(self, key: Any, value: Any) -> Holds:
        return Holds.STATE if self.data.batch_shape else Holds.CONSTANT

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        self._drop_cached(batches)
        for batch in batches:
            batch._drop_cached([self])
            batch._expand_shared()

    def _drop_cached(self, others: Sequence[Container]) -> None:
        """Leave out what it has computed on demand, such as `probs`, and `others` have not."""
        for name in list(self.attributes):
            declared = (base.__dict__.get(name) for base in type(self.data).__mro__)
            is_lazy = name not in self.given and any(isinstance(d, lazy_property) for d in declared)
            if is_lazy and not all(name in other.attributes for other in others):
                del self.attributes[name]
                self.dropped.append(name)

    def _shapes(self, attributes: Values) -> Values:
        batch, event = self.data.batch_shape, self.data.event_shape
        for name, value in attributes.items():
            old, new = _shape(self.attributes[name]), _shape(value)
            if old is None or new is None or name in _UNBROADCAST or old[: len(batch)] != batch:
                continue
            end = max(len(new) - (len(old) - len(batch)), 0)
            return {
                "_batch_shape": torch.Size(new[:end]),
                "_event_shape": torch.Size(new[end:]) if old[len(batch) :] == event else event,
            }
        return {}

    def _expand_shared(self) -> None:
        """Repeat, as views, the parameters that all samples share, so that each has its own."""
        batch, event = self.data.batch_shape, self.data.event_shape
        if not batch:
            return
        for key, dims in _UNBROADCAST.items():
            if key in self.attributes:
                tensor = self.attributes[key]
                self.attributes[key] = tensor.expand(*batch, *tensor.shape[-dims:])

        def expand(tensor: Tensor) -> Tensor:
            shape = (1,) * (len(batch) + len(event) - tensor.dim()) + tensor.shape
            return tensor.expand(batch[0], *shape[1:]) if tensor.dim() and shape[0] == 1 else tensor

        if "transforms" in self.attributes:
            self.attributes["transforms"] = Mapper(expand, _open_transform).visit(
                self.attributes["transforms"]
            )


class LatentContainer(Container):
    """One of diffusers' distributions, such as a VAE's posterior."""

    is_batch = True

    def holds(self, key: Any, value: Any) -> Holds:
        return Holds.STATE


def is_distribution(data: Any) -> bool:
    """Whether it is one of torch's, or one of diffusers', which have no base class in common."""
    names = [cls.__name__ for cls in type(data).__mro__ if cls.__name__.endswith("Distribution")]
    return isinstance(data, Distribution) or (bool(names) and is_a(data, "diffusers", *names))


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Distribution):
        return (*value.batch_shape, *value.event_shape)
    return tuple(value.shape) if isinstance(value, Tensor) else None


class TransformContainer(Container):
    """A transform and its inverse point at each other. Only the inverse's pointer is followed."""

    is_always_rebuilt = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        if type(data).__name__ != "_InverseTransform":
            self.attributes["_inv"] = None

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        """Leave out the last input and output, which a transform with a cache keeps."""
        for batch in batches:
            if "_cached_x_y" in batch.attributes:
                batch.attributes["_cached_x_y"] = (None, None)


def _open_transform(value: Any) -> Container | None:
    return TransformContainer(value) if isinstance(value, Transform) else None
