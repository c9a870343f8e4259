"""torchvision's `tv_tensors` and its `ImageList`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modelkit._tensors.kinds.containers import Container, Inside, Values
from modelkit._tensors.kinds.records import RecordContainer


class TVTensorContainer(Container):
    """Its one item is the plain tensor. Ops drop its class, and attributes such as `format`."""

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, {(): data.as_subclass(Tensor)}, {}
        self.keeps_class = True

    def rebuild(self, items: Values, attributes: Values) -> Any:
        if not self.keeps_class:
            return items[()]
        new = items[()].as_subclass(type(self.data))
        vars(new).update(vars(self.data))
        return new

    def align(self, name: str, batches: Sequence[Any]) -> str | None:
        for key, value in vars(self.data).items():
            if any(getattr(batch.data, key, None) != value for batch in batches):
                self.keeps_class = False
                return (
                    f"{name} is a {type(self.data).__name__} whose {key} differs between the "
                    "batches, so it is joined as a plain tensor. To ask for that, pass "
                    "its .as_subclass(torch.Tensor)."
                )
        return None


class ImageListContainer(RecordContainer):
    """A detector's padded images, beside a list with the size of each."""

    is_batch = True

    def inside(self, key: Any, value: Any) -> Inside | None:
        return Inside.SAMPLES if key == "image_sizes" else None
