"""What holds for every batch: over all containers, and against the collation that made it."""

import enum
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor, list_data_collate
from torch.utils.data import default_collate
from transformers.modeling_outputs import CausalLMOutput

from modelkit import (
    batch_size,
    concatenate,
    gather,
    map_tensors,
    move_to,
    named_tensors,
    split,
    take,
)
from tests.samples import Net, assert_output, batch
from tests.tensors.batches import MAPPINGS, maker
from tests.tensors.helpers import advised, assert_same, plain, seeded

OTHERS = [lambda d: CausalLMOutput(logits=torch.Size([1]), loss=d)]
makers = st.randoms(use_true_random=False).map(lambda random: maker(random, MAPPINGS + OTHERS))


def chunks(items, size):
    return [items[start : start + size] for start in range(0, max(len(items), 1), size)]


@seeded
@given(makers, st.integers(0, 8), st.integers(1, 8))
def test_split_gives_each_parts_batch_and_concatenate_undoes_it(make, total, size):
    data = make(range(total))
    parts = split(data, size)
    assert_same(parts, [make(ids) for ids in chunks(range(total), size)])
    assert_same(concatenate(iter(parts)), data)
    assert batch_size(data) == total
    for part in parts:
        for (name, piece), whole in zip(named_tensors(part), named_tensors(data), strict=True):
            assert name == whole[0]
            assert piece.untyped_storage().data_ptr() == whole[1].untyped_storage().data_ptr()


@seeded
@given(makers, st.integers(1, 8), st.data())
def test_take_is_indexing_each_sample(make, total, draws):
    indices = draws.draw(st.lists(st.integers(-total, total - 1), max_size=8))
    mask = draws.draw(st.lists(st.booleans(), min_size=total, max_size=total))
    convert = draws.draw(st.sampled_from([list, tuple, torch.tensor, np.array]))
    data = make(range(total))
    assert_same(take(data, convert(indices)), make(i % total for i in indices))
    part = draws.draw(st.slices(total))
    assert_same(take(data, part), make(range(total)[part]))
    assert_same(take(data, convert(mask)), make(i for i in range(total) if mask[i]))


@settings(seeded, max_examples=60)
@given(makers, st.integers(1, 8))
def test_no_call_changes_its_input(make, total):
    data = make(range(total))
    before = plain(data)
    concatenate(split(data, 2), pad=0)
    concatenate([data, data])
    take(data, [0])
    gather(data, index="id")
    move_to(data, "meta", dtype=torch.float64)
    map_tensors(torch.zeros_like, data)
    assert plain(data) == before


@settings(seeded, max_examples=25)
@given(st.integers(1, 9), st.integers(1, 10))
def test_a_model_gives_on_the_parts_what_it_gives_on_the_whole(samples, size):
    net, x = Net(), batch(samples).requires_grad_()
    whole = net(x)
    joined = concatenate(net(**part) for part in split({"x": x}, size))
    assert_output(joined, whole)
    gradients = [torch.autograd.grad(o.loss.sum(), [x, *net.parameters()]) for o in (joined, whole)]
    torch.testing.assert_close(*gradients)


class Text(str):
    pass


Label = enum.IntEnum("Label", "CAT DOG", start=0)
Site = enum.Enum("Site", {"CT": "ct", "MR": "mr"}, type=str)
Pair = namedtuple("Pair", "first second")
VALUES = [
    lambda i: torch.full((2,), i),
    lambda i: i,
    lambda i: i / 2,
    lambda i: Label(i % 2),
    lambda i: np.float32(i),
    lambda i: f"s{i}",
    lambda i: "same",
    lambda i: Text(i),
    lambda i: np.str_(i),
    lambda i: list(Site)[i % 2],
    lambda i: bytes([i]),
]


def nestings(lengths):
    """Functions from a sample's number to the sample. Its lists have one of `lengths`."""

    def extend(inner):
        items = st.sampled_from(lengths).flatmap(lambda n: st.lists(inner, min_size=n, max_size=n))
        # Most lists hold one sort of thing.
        items |= st.builds(lambda make, n: [make] * n, inner, st.sampled_from(lengths))
        return st.one_of(
            items.map(lambda fs: lambda i: [f(i) for f in fs]),
            items.map(lambda fs: lambda i: tuple(f(i) for f in fs)),
            items.map(lambda fs: lambda i: {f"k{k}": f(i) for k, f in enumerate(fs)}),
            st.builds(lambda f, g: lambda i: Pair(f(i), g(i)), inner, inner),
        )

    return st.recursive(st.sampled_from(VALUES), extend, max_leaves=6)


def right_or_refused(call, args, expected):
    """Whether the call was refused. If so, the option for a collated list has to make it right."""
    dims = None
    while True:
        try:
            result = call(*args, dims=dims)
        except ValueError as error:
            assert "can be read in more than one way" in str(error)  # noqa: PT017
            dims = advised(error, "dims")[0]
        else:
            assert_same(result, expected)
            return dims is not None


@pytest.mark.parametrize("collate", [default_collate, list_data_collate])
class TestCollation:
    def refusals(self, collate, samples, size):
        whole, batches = collate(samples), [collate(each) for each in chunks(samples, size)]
        return [
            right_or_refused(split, (whole, size), batches),
            right_or_refused(concatenate, (batches,), whole),
            right_or_refused(take, (whole, [-1, 0]), collate([samples[-1], samples[0]])),
        ]

    @seeded
    @given(nestings([1, 2, 3]), st.sampled_from([int, str, None]), *[st.integers(1, 5)] * 2)
    def test_the_result_is_the_collations_or_an_error_leads_to_it(
        self, collate, make, id_type, total, size
    ):
        samples = [{"data": make(i), "empty": []} for i in range(total)]
        for index, sample in enumerate(samples):
            sample.update({"id": id_type(index)} if id_type else {})
        self.refusals(collate, samples, size)

    @settings(seeded, max_examples=60)
    @given(nestings([1, 2, 3]), st.integers(5, 13))
    def test_nothing_is_refused_where_no_lengths_collide(self, collate, make, total):
        samples = [{"id": i, "data": make(i)} for i in range(total)]
        assert not any(self.refusals(collate, samples, 4))


@seeded
@given(nestings([1, 2, 3]), st.integers(1, 6), st.integers(1, 4))
def test_a_list_of_any_samples_is_right_or_refused(make, total, size):
    def collate(ids):
        return {"id": torch.tensor(ids), "data": [make(i) for i in ids]}

    whole, batches = collate(range(total)), [collate(each) for each in chunks(range(total), size)]
    for call, args, expected in (split, (whole, size), batches), (concatenate, (batches,), whole):
        try:
            assert_same(call(*args), expected)
        except ValueError as error:
            assert advised(error, "per_sample")[0] == "data"  # noqa: PT017
        assert_same(call(*args, per_sample="data"), expected)


@settings(seeded, max_examples=60)
@given(nestings([1, 2, 3]), st.integers(1, 5), st.integers(1, 3))
def test_a_meta_tensors_metadata_follows_its_samples(make, total, size):
    def metadata(image):
        return image.as_tensor(), image.meta["data"], image.applied_operations

    samples = [MetaTensor(torch.full((1, 2), i), meta={"data": make(i)}) for i in range(total)]
    whole, batches = list_data_collate(samples), list(map(list_data_collate, chunks(samples, size)))
    assert_same(list(map(metadata, split(whole, size))), list(map(metadata, batches)))
    assert_same(metadata(concatenate(batches)), metadata(whole))
    assert_same(metadata(take(whole, [-1])), metadata(list_data_collate(samples[-1:])))
    assert_same(metadata(concatenate([take(whole, []), whole])), metadata(whole))
