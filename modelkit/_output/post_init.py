"""Refuse to rebuild an output if its `__post_init__` would change the values a second time.

accelerate and `nn.DataParallel` rebuild an output as `type(output)(fields)`, which cannot be told
from building a new one. So the first such call repeats `__post_init__` on copies of the values.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from modelkit._output.storage import values_of
from modelkit._tensors.equality import same_value
from modelkit._torch.graphs import called_not_traced
from modelkit._torch.tracing import is_being_traced, sizes_without_guards

Build = Callable[[Any, dict[str, Any]], Any]
"""Makes an output of a class from its fields, without this check."""

Names = tuple[str, ...]
Vary = Literal["nothing", "floats", "all numbers"]

# The fields that a class's `__post_init__` was seen to change twice.
_unsafe: WeakKeyDictionary[type, Names] = WeakKeyDictionary()
# For each class, the combinations of present fields for which `__post_init__` was safe to repeat.
# Each combination is tried, since it may change an optional field only when that is set.
_passed: WeakKeyDictionary[type, set[Names]] = WeakKeyDictionary()


def check_safe_to_repeat(cls: type, values: dict[str, Any], build: Build) -> None:
    if torch.compiler.is_dynamo_compiling():
        outlines = tuple((name, _outline(value)) for name, value in values.items())
        changed = _check_stand_ins(cls, outlines, build)
    else:
        changed = _check_values(cls, values, build)
    if changed:
        raise TypeError(
            f"{cls.__name__}.__post_init__ changes {', '.join(changed)} each time it runs, and "
            f"building a {cls.__name__} from a mapping or pairs runs it again. That is how "
            "accelerate and DataParallel rebuild an output. Compute the value before you build "
            "the output, or put it in a field(init=False) of its own."
        )


def _check_values(cls: type, values: dict[str, Any], build: Build) -> Names | None:
    if cls not in _unsafe and not is_being_traced():
        present = tuple(name for name, value in values.items() if not _holds_nothing(value))
        passed = _passed.setdefault(cls, set())
        if present not in passed and _passes_trial(cls, values, build):
            passed.add(present)
    return _unsafe.get(cls)


@called_not_traced
def _check_stand_ins(cls: type, outlines: Any, build: Build) -> Names | None:
    """Run the trial on dummy values, for torch.compile, and return the fields that change twice.

    The compiler has no real values. It calls this while it compiles, so no op is added to the
    graph.
    """
    if cls not in _unsafe:
        _passes_trial(cls, {name: _stand_in(outline) for name, outline in outlines}, build)
    return _unsafe.get(cls)


def _holds_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, Tensor) and value.numel() == 0)


def _passes_trial(cls: type, values: dict[str, Any], build: Build) -> bool:
    """Whether a second run of `__post_init__`, on copies of `values`, changes no field.

    Fields that change are recorded in `_unsafe`. The result is also False if the trial raises with
    the given values.
    """

    def changed_fields(vary: Vary) -> Names | None:
        try:
            with torch.no_grad():
                once = values_of(build(cls, _copied(values, vary)))
                twice = values_of(build(cls, _copied(once, "nothing")))
                return tuple(name for name in once if not _is_close(once[name], twice[name]))
        except Exception:
            # A meta tensor has no values to compare. And if `__post_init__` refuses the real
            # values, it says so itself when the output is built.
            return None

    # A new model often returns zeros, which doubling leaves as they are. So try other values too.
    with_real_values = changed_fields("nothing")
    if changed := with_real_values or changed_fields("floats") or changed_fields("all numbers"):
        _unsafe[cls] = changed
    return with_real_values is not None and not changed


def _copied(value: Any, vary: Vary) -> Any:
    """Make a copy that `__post_init__` may write to, with other values for what `vary` names."""
    varies_floats, varies_integers = vary != "nothing", vary == "all numbers"
    if isinstance(value, Tensor):
        # Integers may be indices, and one that is out of range would be fatal on a GPU.
        duplicate = value.detach().to("cpu" if varies_integers else value.device, copy=True)
        if varies_floats and value.is_floating_point():
            duplicate.random_(2, 5, generator=torch.Generator(duplicate.device))
        elif varies_integers and not duplicate.any():
            duplicate.fill_(1)  # It may be a mask, which is safe to apply twice only with 0 and 1.
        return duplicate.requires_grad_(value.requires_grad)
    if (varies_floats and type(value) is float) or (varies_integers and type(value) is int):
        return type(value)(2)
    if type(value) in (list, tuple):
        return type(value)(_copied(item, vary) for item in value)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _copied(item, vary)
        return mapping
    return copy.copy(value) if hasattr(value, "__array_interface__") else value


def _is_close(a: Any, b: Any) -> bool:
    """Equal but for rounding, so that normalising twice passes. Objects compare by attributes."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return _is_close_tensor(a, b)
    if isinstance(a, float) or getattr(getattr(a, "dtype", None), "kind", None) == "f":  # NumPy's
        return _is_close_tensor(torch.tensor(a), torch.tensor(b))
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_is_close(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_close, a, b))
    if hasattr(a, "__dict__"):
        return _is_close(vars(a), vars(b))
    return same_value(a, b)


def _is_close_tensor(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if torch.equal(a, b):
        return True
    if not a.is_floating_point() or a.dtype != b.dtype:
        return False
    tolerance = max(1e-4, 2 * torch.finfo(a.dtype).eps)
    scale = min(1.0, a.nan_to_num().abs().max().item())
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _outline(value: Any) -> tuple[Any, ...]:
    """Describe a value with compile-time constants only, from which `_stand_in` builds a dummy."""
    if isinstance(value, Tensor):
        return "tensor", sizes_without_guards(value), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return "list" if isinstance(value, list) else "tuple", *map(_outline, value)
    if isinstance(value, (bool, str)):
        return "constant", value
    # A number may be symbolic, and any other object is no constant to the compiler.
    return "constant", 0 if isinstance(value, int) else 0.0 if isinstance(value, float) else None


def _stand_in(outline: tuple[Any, ...]) -> Any:
    kind, *parts = outline
    if kind == "tensor":
        return torch.zeros((), dtype=parts[1], device=parts[2]).expand(parts[0])
    if kind == "constant":
        return parts[0]
    return (list if kind == "list" else tuple)(map(_stand_in, parts))
