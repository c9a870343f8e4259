"""Records of the user's, one for each way to declare one. Each has its value in `x`."""

import dataclasses
from typing import Any

import attrs
import pydantic
from torch.utils import _pytree as pytree


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


@attrs.frozen
class Attrs:
    x: object


class Pydantic(pydantic.BaseModel, frozen=True, extra="allow"):
    x: Any


class Registered:
    def __init__(self, x, unit="mm"):
        self.x, self.unit = x, unit


pytree.register_pytree_node(
    Registered,
    lambda record: ([record.x], record.unit),
    lambda values, unit: Registered(*values, unit),
    flatten_with_keys_fn=lambda record: ([(pytree.GetAttrKey("x"), record.x)], record.unit),
)

RECORDS = {
    "frozen dataclass": Frozen,
    "slotted dataclass": Slotted,
    "attrs": Attrs,
    "pydantic": lambda x: Pydantic(x=x),
    "pytree": Registered,
}
