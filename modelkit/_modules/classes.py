"""Recognise another package's classes by name, so that nothing is imported to do it."""


def is_a(value: object, package: str, *names: str) -> bool:
    """Whether `value` inherits from a class in `package` with one of `names`, or with any name."""
    for cls in type(value).__mro__[:-1]:
        if (not names or cls.__name__ in names) and f"{cls.__module__}.".startswith(f"{package}."):
            return True
    return False


def is_defined_in(definition: object, *packages: str) -> bool:
    """Whether this very class or function comes from one of `packages`. A subclass does not."""
    origin = f"{getattr(definition, '__module__', None)}."
    return any(origin.startswith(f"{package}.") for package in packages)
