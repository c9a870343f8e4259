"""Find and replace the tensors in a module's arguments and results, during a call of the module.

A module may change a cache or a record in place, and its caller has to see that. So, unlike
`map_tensors`, these functions do not look inside such an object.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from modelkit._tensors.kinds.containers import Container
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.walk import Mapper, tensor_leaves

T = TypeVar("T")


def map_arguments(fn: Callable[[Tensor], Any], data: T) -> T:
    result: T = Mapper(fn, _open).visit(data)
    return result


def find_tensors(data: object) -> list[Tensor]:
    """The tensors that `map_arguments` reaches, in its order."""
    return tensor_leaves(data, _open)


def _open(data: Any) -> Container | None:
    container = open_container(data)
    return None if container is None or container.has_identity else container
