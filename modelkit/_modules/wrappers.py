"""The table of wrappers: modules that run one other module and leave its weights as they are."""

from torch import nn

from modelkit._torch.modules import child_slots

# A class, or its (package, name) -> the child that it wraps. Going by name means that nothing is
# imported to recognise a class, not even torch._dynamo.
Table = dict[type | tuple[str, str], str]
# These change where or how their model runs (on other devices, in other threads or through a
# compiler), but not what it computes and keeps for backward.
_EXECUTION_WRAPPERS: Table = {
    ("torch", "DataParallel"): "module",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
    ("deepspeed", "InferenceEngine"): "module",
}
_WRAPPERS: Table = {
    **_EXECUTION_WRAPPERS,
    ("torch", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("monai", "ActivationCheckpointWrapper"): "module",
}
# The wrapped child's name -> a second name under which the wrapper registers the same model.
SECOND_NAMES = {"_forward_module": "_original_module"}


def _entry(cls: type, table: Table = _WRAPPERS) -> str | None:
    return table.get(cls) or table.get((cls.__module__.partition(".")[0], cls.__name__))


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, or None if it is no wrapper."""
    # The last base is object, whose __module__ torch 2.8 cannot compile.
    for cls in type(module).__mro__[:-1]:
        name = _entry(cls)
        if name is not None:
            return name
    return None


def wrapped_names() -> set[str]:
    """Every name that some wrapper adds to its model's keys."""
    return {*_WRAPPERS.values(), *SECOND_NAMES.values()}


def register_wrapper(cls: type[nn.Module], attribute: str) -> None:
    """Have `cls` and its subclasses treated as wrappers of the child module called `attribute`.

    This holds for `unwrap`, the iterators and checkpoints, from now on and in this process.

    Args:
        cls: A module class that runs one other module and leaves its weights as they are.
        attribute: The name of the direct child that holds that module.

    Raises:
        TypeError: `cls` is no subclass of `nn.Module`, or `attribute` is no string.
        ValueError: `attribute` is empty or dotted, or `cls` is registered with another one.

    Examples:
        >>> class Timed(nn.Module):
        ...     def __init__(self, timed):
        ...         super().__init__()
        ...         self.timed = timed
        >>> register_wrapper(Timed, "timed")
        >>> unwrap(Timed(nn.ReLU()))
        ReLU()
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)) or cls is nn.Module:
        given = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise TypeError(
            f"Expected a subclass of torch.nn.Module, but got {given}. Pass the wrapper's class."
        )
    if not isinstance(attribute, str):
        raise TypeError(
            f"attribute must be a string, but got {type(attribute).__name__}. "
            "Pass the name of the child that holds the model."
        )
    if not attribute or "." in attribute:
        raise ValueError(
            f"attribute must name a direct child of {cls.__name__}, but got {attribute!r}. "
            "For a model that lies deeper, register each wrapper on the way."
        )
    known = _entry(cls)
    if known not in (None, attribute):
        raise ValueError(
            f"{cls.__name__} is already registered as the wrapper of {known!r}, so it cannot wrap "
            f"{attribute!r} too. Register a subclass instead."
        )
    _WRAPPERS[cls] = attribute


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, but got {type(module).__name__}. Pass the model itself, "
            "or for a pipeline, trainer or exported program, the module that it holds."
        )


def layers(module: nn.Module) -> list[nn.Module]:
    """Each wrapper from the outside in, and last the model."""
    found = [module]
    while (name := wrapped_name(found[-1])) is not None:
        inner = child_slots(found[-1]).get(name)
        if inner is None or any(inner is layer for layer in found):
            raise ValueError(
                f"{type(found[-1]).__name__}.{name} does not lead to a model: it is no child "
                "module, or it wraps itself. Set it to the model."
            )
        found.append(inner)
    return found


def without_execution_wrappers(module: nn.Module) -> nn.Module:
    """Peel the outer wrappers that have no say in what a forward pass computes and keeps."""
    return next(
        layer
        for layer in layers(module)
        if not any(_entry(cls, _EXECUTION_WRAPPERS) for cls in type(layer).__mro__)
    )


def unwrap(module: nn.Module) -> nn.Module:
    """Return the model inside any nesting of wrappers.

    Those are DataParallel, DDP, `torch.compile`, FSDP1, torch's and MONAI's checkpoint wrappers,
    Lightning Fabric, DeepSpeed, and what `register_wrapper` adds. The argument is not changed, and
    a module that is no wrapper is returned as it is.

    Args:
        module: A model, wrapped or not.

    Returns:
        The innermost module. Wrappers around its children stay.

    Raises:
        ValueError: A wrapper holds no module, or holds itself.
        TypeError: `module` is no `nn.Module`.

    Examples:
        >>> model = nn.Sequential(nn.ReLU())
        >>> unwrap(nn.DataParallel(model)) is model
        True
    """
    check_module(module)
    return layers(module)[-1]
