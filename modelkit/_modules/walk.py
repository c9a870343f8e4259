"""The one walk over a module tree, and the tensors that each module holds itself."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from modelkit._modules.wrappers import SECOND_NAMES, wrapped_name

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
    # Every module so far; or, when duplicates are wanted, the ancestors, which ends a cycle.
    skipped = {root}
    # An explicit stack, so that depth is not bound by the recursion limit.
    stack = [(prefix, root, iter(root._modules.items()))]
    while stack:
        path, parent, children = stack[-1]
        inner = wrapped_name(parent) if unwrap or enter_once else None
        for key, child in children:
            if child is None or child in skipped or (inner and key == SECOND_NAMES.get(inner)):
                continue
            name = path if unwrap and key == inner else f"{path}.{key}" if path else key
            yield name, child
            skipped.add(child)
            stack.append((name, child, iter(child._modules.items())))
            break
        else:
            stack.pop()
            if not remove_duplicate:
                skipped.remove(parent)


def own_parameters(module: nn.Module) -> Members:
    # A DataParallel replica's weights are not leaves, so torch files them elsewhere. Read them
    # from the instance: a compiled wrapper would answer getattr with its child's. torch.compile
    # traces __dict__ in more versions than it does vars().
    replicated = module.__dict__.get("_former_parameters")
    if replicated:
        return [*module._parameters.items(), *replicated.items()]
    return module._parameters.items()


def own_buffers(module: nn.Module) -> Members:
    return module._buffers.items()


def own_attributes(module: nn.Module) -> Members:
    return [(name, value) for name, value in module.__dict__.items() if isinstance(value, Tensor)]
