"""What the tests of batches share, also with their subprocesses."""

import ast
import re
import warnings
from collections import UserList, deque
from collections.abc import Mapping

import numpy as np
import torch
from hypothesis import HealthCheck, settings

seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def rows(count, *shape, **options):
    return torch.ones(count, *shape, **options)


def plain(value):
    """Nested lists of types and values that `==` can compare, made without the code under test."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, UserList, deque)):
        return type(value), [plain(item) for item in value]
    return type(value), plain(value.x) if hasattr(value, "x") else value


def assert_same(a, b):
    assert plain(a) == plain(b), f"{a}\n{b}"


def advised(message, option):
    """Each value that a warning or an error prints for an option, as Python would read it."""
    found = re.findall(rf"\b{option}=(\{{.*?\}}|\(.*?\)|'.*?')", str(message))
    return [ast.literal_eval(text) for text in found]


def with_warnings(call, *args, **options):
    """Its result, and the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **options)
    return result, [str(warning.message) for warning in caught]
