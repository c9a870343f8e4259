"""What the tests of batches share, also with their subprocesses."""

import ast
import re
from collections import UserList, deque
from collections.abc import Mapping

import numpy as np
import pytest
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


def advised(message, option, filler=None):
    """Each value that an error prints for an option, as Python would read it.

    `filler` takes the place of the `...` that the user is to fill in.
    """
    found = re.findall(rf"\b{option}=(\{{.*?\}}|\(.*?\)|'.*?')", str(message))
    return [ast.literal_eval(text.replace("...", repr(filler))) for text in found]


def refusal(call, *args, **options):
    """The message of the ValueError that the call raises."""
    with pytest.raises(ValueError, match=r"\w") as caught:
        call(*args, **options)
    return str(caught.value)
