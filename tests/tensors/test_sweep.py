"""Cut and join every producer's batches at sizes 1 to 8, and compare with what it gives itself."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL.Image import Image
from torch_geometric.data import Data
from transformers import Cache

from modelkit import batch_size, concatenate, split, take
from tests.tensors.helpers import advised
from tests.tensors.producers import PRODUCERS

SIZES = range(1, 9)
each_producer = pytest.mark.parametrize("name", PRODUCERS)


def equal(a, b):
    if isinstance(a, MetaTensor):
        a, b = ([x.as_tensor(), x.meta, list(map(len, x.applied_operations))] for x in (a, b))
    elif isinstance(a, Cache):
        a, b = ([(layer.keys, layer.values) for layer in x.layers] for x in (a, b))
    elif isinstance(a, Data):
        a, b = a.to_dict(), b.to_dict()
    if type(a) is not type(b):
        return False
    if isinstance(a, (torch.Tensor, np.ndarray, Image)):
        return np.shape(a) == np.shape(b) and np.allclose(np.asarray(a), np.asarray(b), atol=1e-4)
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a.keys())  # noqa: SIM118
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(equal, a, b))
    return a == b


def calls(make, size):
    """Each call on batches of this size: the function, its arguments and the right result."""

    def batches(total, size):
        return [make(tuple(range(total))[i : i + size]) for i in range(0, total, size)]

    for total in 2 * size, 2 * size + 1:
        yield concatenate, [batches(total, size)], make(tuple(range(total)))
    batch = make(tuple(range(size)))
    yield split, [batch, 2], batches(size, 2)
    yield take, [batch, [-1, 0]], make((size - 1, 0))
    yield batch_size, [batch], size


@each_producer
def test_without_options(name):
    make, promise, _ = PRODUCERS[name]
    refused, answered, wrong = set(), set(), set()
    for size in SIZES:
        for call, args, expected in calls(make, size):
            try:
                result = call(*args)
            except ValueError:
                refused.add(size)
            else:
                answered.add(size)
                wrong.update([] if equal(result, expected) else [size])
    if promise == "unruly":
        assert len(answered) <= 1
    else:
        assert not wrong
        assert promise == "untold" or len(refused) <= 1


def is_part_of(option, whole):
    if isinstance(option, dict):
        return option.items() <= whole.items()
    return {*np.atleast_1d(option)} <= {*np.atleast_1d(whole)}


@each_producer
def test_each_error_offers_the_option_that_gives_the_right_result(name):
    make, promise, needed = PRODUCERS[name]
    for size in SIZES:
        for call, args, expected in calls(make, size):
            assert equal(call(*args, **needed), expected)
            pasted = {}
            for _ in range(4):
                try:
                    result = call(*args, **pasted)
                    break
                except ValueError as error:
                    offered = [(key, value) for key in needed for value in advised(error, key)]
                    pasted.update([next(p for p in offered if is_part_of(p[1], needed[p[0]]))])
            assert equal(result, expected) or (promise == "unruly" and not pasted)
