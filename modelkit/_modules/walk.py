"""The one walk over a module tree, and the tensors that each module holds itself."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from modelkit._modules.wrappers import SECOND_NAMES, wrapped_name
from modelkit._torch.modules import (
    buffer_slots,
    child_slots,
    parameter_slots,
    replicated_parameters,
)

Members = Iterable[tuple[str, Tensor | None]]


def walk(
    root: nn.Module | None,
    prefix: str = "",
    *,
    remove_duplicate: bool = True,
    unwrap: bool = False,
    enter_once: bool = False,
) -> Iterator[tuple[str, nn.Module]]:
    """Yield `root` and its descendants lazily, depth first and in registration order.

    With `unwrap`, a wrapper is still yielded, but the module inside it takes the same name.
    With that or `enter_once`, a wrapper that registers its model twice is entered by one name.
    """
    if root is None:
        return
    yield prefix, root
    # With remove_duplicate, this holds every module so far. Without, it holds only the current
    # ancestors, so that a shared module is repeated but a cycle still ends.
    skipped = {root}
    # An explicit stack, so that depth is not bound by the recursion limit.
    stack = [(prefix, root, iter(child_slots(root).items()))]
    while stack:
        path, parent, children = stack[-1]
        inner = wrapped_name(parent) if unwrap or enter_once else None
        for key, child in children:
            if child is None or child in skipped or (inner and key == SECOND_NAMES.get(inner)):
                continue
            name = path if unwrap and key == inner else f"{path}.{key}" if path else key
            yield name, child
            skipped.add(child)
            stack.append((name, child, iter(child_slots(child).items())))
            break
        else:
            stack.pop()
            if not remove_duplicate:
                skipped.remove(parent)


def own_parameters(module: nn.Module) -> Members:
    replicated = replicated_parameters(module)
    if replicated:
        return [*parameter_slots(module).items(), *replicated.items()]
    return parameter_slots(module).items()


def own_buffers(module: nn.Module) -> Members:
    return buffer_slots(module).items()


def own_attributes(module: nn.Module) -> Members:
    return [(name, value) for name, value in module.__dict__.items() if isinstance(value, Tensor)]


def is_lazy(tensor: Tensor) -> bool:
    """Whether it has no shape yet. The compiler cannot trace torch's own `is_lazy`."""
    return isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer))
