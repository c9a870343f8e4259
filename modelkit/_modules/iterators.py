"""Iterate over a model's modules, parameters and buffers by name.

These accept None children, cycles, DataParallel replicas and wrappers.
"""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from modelkit._modules.walk import Members, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import check_module, layers, wrapped_name


def named_modules(
    module: nn.Module | None,
    prefix: str = "",
    *,
    remove_duplicate: bool = True,
    unwrap: bool = False,
) -> Iterator[tuple[str, nn.Module]]:
    """Iterate over a module and its descendants, with torch's names and in torch's order.

    None is skipped, as a child or as `module`. `unwrap=True` leaves wrappers out, at any depth.

    Args:
        module: The root. None has no members.
        prefix: What to put before each name.
        remove_duplicate: Whether a shared module is given only under its first name.
        unwrap: Whether to leave wrappers out of the names.

    Returns:
        An iterator of (name, module) pairs.

    Raises:
        TypeError: `module` is no `nn.Module` or None, or `prefix` is no string.

    Examples:
        >>> model = nn.DataParallel(nn.Sequential(nn.ReLU()))
        >>> [name for name, _ in named_modules(model)]
        ['', 'module', 'module.0']
        >>> [name for name, _ in named_modules(model, unwrap=True)]
        ['', '0']
    """
    _check_arguments(module, prefix)
    modules = walk(module, prefix, remove_duplicate=remove_duplicate, unwrap=unwrap)
    if unwrap:
        return ((name, child) for name, child in modules if wrapped_name(child) is None)
    return modules


def named_parameters(
    module: nn.Module | None,
    prefix: str = "",
    *,
    recurse: bool = True,
    remove_duplicate: bool = True,
    unwrap: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Iterate over parameters, with torch's names and in torch's order.

    None is skipped, and a DataParallel replica's weights are found. `unwrap=True` drops wrappers
    from the names, at any depth. What a wrapper holds itself is then listed under its model's name.

    Args:
        module: The root. None has no members.
        prefix: What to put before each name.
        recurse: Whether to include the parameters of its descendants.
        remove_duplicate: Whether a shared parameter is given only under its first name.
        unwrap: Whether to leave wrappers out of the names.

    Returns:
        An iterator of (name, parameter) pairs.

    Raises:
        TypeError: `module` is no `nn.Module` or None, or `prefix` is no string.

    Examples:
        >>> model = nn.Sequential(nn.DataParallel(nn.Linear(2, 2, bias=False)))
        >>> [name for name, _ in named_parameters(model, unwrap=True)]
        ['0.weight']
    """
    _check_arguments(module, prefix)
    return _named_members(own_parameters, module, prefix, recurse, remove_duplicate, unwrap)


def named_buffers(
    module: nn.Module | None,
    prefix: str = "",
    *,
    recurse: bool = True,
    remove_duplicate: bool = True,
    unwrap: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Iterate over buffers, as `named_parameters` does over parameters.

    Args:
        module: The root. None has no members.
        prefix: What to put before each name.
        recurse: Whether to include the buffers of its descendants.
        remove_duplicate: Whether a shared buffer is given only under its first name.
        unwrap: Whether to leave wrappers out of the names.

    Returns:
        An iterator of (name, buffer) pairs.

    Raises:
        TypeError: `module` is no `nn.Module` or None, or `prefix` is no string.

    Examples:
        >>> [name for name, _ in named_buffers(nn.BatchNorm1d(2), "norm")]
        ['norm.running_mean', 'norm.running_var', 'norm.num_batches_tracked']
    """
    _check_arguments(module, prefix)
    return _named_members(own_buffers, module, prefix, recurse, remove_duplicate, unwrap)


def tied_parameters(module: nn.Module | None) -> list[list[str]]:
    """List the names of each parameter that has several, whether it or its layer is shared.

    The names are those of `named_parameters`, and groups and names are in its order.

    Args:
        module: The root. None has no parameters.

    Returns:
        A list of names for each tied parameter.

    Raises:
        TypeError: `module` is no `nn.Module` or None.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
        >>> model[1].weight = model[0].weight
        >>> tied_parameters(model)
        [['0.weight', '1.weight']]
    """
    _check_arguments(module, "")
    modules = walk(module, remove_duplicate=False, enter_once=True)
    # Holding each tensor keeps its id in use: a scripted module hands out temporary ones.
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for path, child in modules:
        for key, tensor in own_parameters(child):
            if tensor is not None:
                _, names = groups.setdefault(id(tensor), (tensor, []))
                names.append(f"{path}.{key}" if path else key)
    return [names for _, names in groups.values() if len(names) > 1]


def _check_arguments(module: object, prefix: object) -> None:
    if module is not None:
        check_module(module)
    if not isinstance(prefix, str):
        raise TypeError(
            f"prefix must be a string, but got {type(prefix).__name__}. "
            "Pass the other options by keyword."
        )


def _named_members(
    members: Callable[[nn.Module], Members],
    root: nn.Module | None,
    prefix: str,
    recurse: bool,
    remove_duplicate: bool,
    unwrap: bool,
) -> Iterator[tuple[str, Tensor]]:
    modules: Iterable[tuple[str, nn.Module]]
    if recurse or root is None:
        modules = walk(root, prefix, remove_duplicate=remove_duplicate, unwrap=unwrap)
    else:
        modules = [(prefix, layer) for layer in (layers(root) if unwrap else [root])]
    # Holding each tensor keeps its id from being reused if the caller replaces it on the way.
    seen: dict[int, Tensor] = {}
    for path, module in modules:
        for key, tensor in members(module):
            if tensor is None or id(tensor) in seen:
                continue
            if remove_duplicate:
                seen[id(tensor)] = tensor
            yield f"{path}.{key}" if path else key, tensor
