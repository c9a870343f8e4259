"""The table of wrappers: modules that run one other module and leave its weights as they are."""

from torch import nn

# (package, class name) -> the child that it wraps. Going by name means that nothing is imported
# to recognise a class, not even torch._dynamo.
_WRAPPERS = {
    ("torch", "DataParallel"): "module",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
}


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, or None if it is no wrapper."""
    for cls in type(module).__mro__:
        name = _WRAPPERS.get((cls.__module__.partition(".")[0], cls.__name__))
        if name is not None:
            return name
    return None


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, but got {type(module).__name__}. Pass the model itself, "
            "or for a pipeline or trainer, the model that it holds."
        )


def layers(module: nn.Module) -> list[nn.Module]:
    """Each wrapper from the outside in, and last the model."""
    found = [module]
    while (name := wrapped_name(found[-1])) is not None:
        inner = found[-1]._modules.get(name)
        if inner is None or any(inner is layer for layer in found):
            raise ValueError(
                f"{type(found[-1]).__name__}.{name} does not lead to a model: it is empty, or it "
                "wraps itself. Set it to the model."
            )
        found.append(inner)
    return found


def unwrap(module: nn.Module) -> nn.Module:
    """Return the model inside any nesting of DataParallel, DDP and `torch.compile`.

    The argument is not changed, and a module that is no wrapper is returned as it is.

    >>> model = nn.Sequential(nn.ReLU())
    >>> unwrap(nn.DataParallel(model)) is model
    True
    """
    check_module(module)
    return layers(module)[-1]
