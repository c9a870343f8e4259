"""torchvision's `tv_tensors` and its `ImageList`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modelkit._tensors.kinds.containers import Container, Holds, Values
from modelkit._tensors.kinds.records import RecordContainer


class TVTensorContainer(Container):
    """Its one item is the plain tensor. Ops drop its class, and attributes such as `format`."""

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, {(): data.as_subclass(Tensor)}, {}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        new = items[()].as_subclass(type(self.data))
        vars(new).update(vars(self.data))
        return new

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        for key, value in vars(self.data).items():
            for batch in batches:
                if (other := getattr(batch.data, key, None)) != value:
                    raise ValueError(
                        f"{name} is a {type(self.data).__name__} whose {key} is {value} in one "
                        f"batch and {other} in another. Transform them to one {key}, or keep one "
                        "for each sample in a list."
                    )


class ImageListContainer(RecordContainer):
    """A detector's padded images, beside a list with the size of each."""

    is_batch = True

    def holds(self, key: Any, value: Any) -> Holds | None:
        return Holds.SAMPLES if key == "image_sizes" else None
