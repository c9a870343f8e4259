"""Equality by value for what a batch may hold, where `==` alone would not give a bool."""

import dataclasses
from collections import UserList, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Opener
from modelkit._tensors.walk import leaves


def same_data(a: Any, b: Any, opener: Opener) -> bool:
    """Whether two values are copies of each other, so that here NaN equals NaN."""
    if a is b:
        return True

    def open_unless_a_set(value: Any) -> Any:
        return None if isinstance(value, (set, frozenset)) else opener(value)

    left, right = (dict(leaves(each, open_unless_a_set)) for each in (a, b))
    return left.keys() == right.keys() and all(_same_leaf(left[key], right[key]) for key in left)


def _same_leaf(a: Any, b: Any) -> bool:
    if is_a(a, "omegaconf"):  # Its own comparison does not resolve values, which may raise.
        return bool(a == b)
    if same_value(a, b):
        return True
    if isinstance(a, float) and isinstance(b, float):
        return a != a and b != b
    is_alike = type(a) is type(b) and hasattr(a, "dtype") and a.shape == b.shape
    return bool(is_alike and ((a == b) | ((a != a) & (b != b))).all())


def same_value(a: Any, b: Any) -> bool:
    """Like `==` inside a list: an object equals itself, even if it holds NaN."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and _same_tensor(a, b)
    if _is_record(a) and _is_record(b):
        return type(a) is type(b) and all(
            same_value(getattr(a, field.name), getattr(b, field.name))
            for field in dataclasses.fields(a)
            if field.compare
        )
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return len(a) == len(b) and all(key in b and same_value(a[key], b[key]) for key in a)
    if isinstance(a, SimpleNamespace) and isinstance(b, SimpleNamespace):
        return same_value(vars(a), vars(b))
    for kind in (tuple, (list, UserList), deque):
        if isinstance(a, kind) or isinstance(b, kind):
            both = isinstance(a, kind) and isinstance(b, kind)
            return both and len(a) == len(b) and all(map(same_value, a, b))
    # Arrays broadcast and compare element by element.
    if getattr(a, "shape", ()) != getattr(b, "shape", ()):
        return False
    if _is_object_array(a) and _is_object_array(b):
        return same_value(list(a.flat), list(b.flat))
    result = a == b
    while getattr(result, "ndim", 0):
        result = result.all()
    return bool(result)


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_object_array(value: Any) -> bool:
    return hasattr(value, "flat") and getattr(value, "dtype", None) == "object"


def _same_tensor(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_meta or b.is_meta:  # There are no values to compare.
        return False
    if a.is_nested or b.is_nested:
        return a.is_nested and b.is_nested and same_value(a.unbind(), b.unbind())
    if a.shape != b.shape:
        return False
    if a.device != b.device:
        a, b = a.cpu(), b.cpu()
    a, b = _plain(a), _plain(b)
    if a.dtype == b.dtype or (a.is_floating_point() and b.is_floating_point()):
        return torch.equal(a, b)
    # torch would round an integer to the float's dtype. Python compares the two exactly.
    return a.tolist() == b.tolist()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a form that `torch.equal` can compare with any other."""
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    is_float8 = tensor.is_floating_point() and tensor.dtype.itemsize == 1
    return tensor.float() if is_float8 else tensor
