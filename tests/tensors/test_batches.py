"""concatenate and split."""

import dataclasses
from collections import OrderedDict, UserDict, UserList
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import default_collate
from transformers import BatchEncoding, BatchFeature
from transformers.modeling_outputs import CausalLMOutput

from modelkit import concatenate, move_to, named_tensors, split
from tests.checkpoint.models import advised
from tests.samples import Net, Optionals, Out, assert_output, batch
from tests.tensors.test_map_and_move import Frozen, Point, Slotted

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def assert_same(a, b):
    """Type for type, and without the code under test."""
    assert type(a) is type(b)
    if isinstance(a, (torch.Tensor, np.ndarray)):
        assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())
    elif isinstance(a, Mapping):
        assert list(a) == list(b)
        assert_same(list(a.values()), list(b.values()))
    elif isinstance(a, (list, tuple, UserList)):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(a) or isinstance(a, SimpleNamespace):
        assert_same(a.x, b.x)
    else:
        assert a == b


def batches_of(size):
    def tensor(shape, dtype):
        return (torch.rand(size, *shape) * 9).to(dtype)

    shapes = st.lists(st.integers(0, 3), max_size=2)
    tensors = st.builds(tensor, shapes, st.sampled_from([torch.float32, torch.int64, torch.bool]))
    plain = st.sampled_from(["a", "b", 1, None, Path("c"), (1, 2), {"k": [1]}])
    leaves = st.one_of(
        tensors,
        tensors.map(torch.Tensor.numpy),
        st.lists(plain, min_size=size, max_size=size),
        # Constants, among them lists that are as long as some part.
        st.lists(plain, max_size=4),
        st.lists(st.text("ab"), max_size=4).map(tuple),
        st.sampled_from([None, "text", 0.5, (224, 224), torch.Size([2, 2]), torch.float16]),
    )

    def containers(inner):
        dicts = st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
        mappings = dict, OrderedDict, UserDict, BatchEncoding, BatchFeature, Optionals
        return st.one_of(
            *(dicts.map(cls) for cls in mappings),
            *(st.tuples(tensors, inner).map(cls) for cls in (list, tuple, UserList, Point._make)),
            *(inner.map(cls) for cls in (Frozen, Slotted, lambda x: SimpleNamespace(x=x))),
            st.builds(CausalLMOutput, logits=tensors, hidden_states=st.tuples(tensors, inner)),
        )

    return st.tuples(tensors, st.recursive(leaves, containers, max_leaves=8))


@seeded
@given(st.one_of(*map(batches_of, range(7))), st.integers(1, 7))
def test_concatenate_undoes_split(data, size):
    parts = split(data, size)
    assert [len(part[0]) for part in parts] == [len(rows) for rows in data[0].split(size)]
    assert_same(concatenate(iter(parts)), data)
    for part in parts:
        for (name, piece), whole in zip(named_tensors(part), named_tensors(data), strict=True):
            assert name == whole[0]
            assert piece.untyped_storage().data_ptr() == whole[1].untyped_storage().data_ptr()


@settings(seeded, max_examples=25)
@given(st.integers(1, 9), st.integers(1, 10))
def test_a_model_gives_on_the_parts_what_it_gives_on_the_whole(samples, size):
    net, x = Net(), batch(samples).requires_grad_()
    whole = net(x)
    joined = concatenate(net(**part) for part in split({"x": x}, size))
    assert_output(joined, whole)
    gradients = [torch.autograd.grad(o.loss.sum(), [x, *net.parameters()]) for o in (joined, whole)]
    torch.testing.assert_close(*gradients)


def rows(count, *shape, **options):
    return torch.ones(count, *shape, **options)


class TestConcatenate:
    def test_a_scalar_becomes_one_value_for_each_batch(self):
        w = torch.tensor(1.0, requires_grad=True)
        joined = concatenate(Out(rows(n), loss=w * n) for n in (3, 1))
        assert joined.loss.tolist() == [3, 1]
        joined.loss.sum().backward()
        assert w.grad == 4
        assert concatenate([np.array(1), np.array(2)]).tolist() == [1, 2]
        assert concatenate([Out(rows(2), loss=w)]).loss.shape == (1,)

    @pytest.mark.parametrize("cls", [list, tuple])
    def test_a_list_of_tensors_is_structure_unless_it_is_named(self, cls):
        batches = [{"x": rows(2), "boxes": cls([rows(2, 4) * i, rows(2, 4)])} for i in range(3)]
        assert [t.shape for t in concatenate(batches)["boxes"]] == [(6, 4)] * 2
        boxes = concatenate(batches, per_sample="boxes")["boxes"]
        assert (type(boxes), len(boxes), boxes[4] is batches[2]["boxes"][0]) == (cls, 6, True)

    @pytest.mark.parametrize("pattern", ["found", "found.*", "*.boxes", ["found.boxes"], ""])
    def test_patterns(self, pattern):
        data = {"x": rows(3), "found": {"boxes": [rows(n, 4) for n in (0, 5, 1)]}}
        parts = split(data, 2, per_sample=pattern)
        assert [[len(t) for t in part["found"]["boxes"]] for part in parts] == [[0, 5], [1]]
        assert_same(concatenate(parts, per_sample=pattern), data)

    def test_a_detectors_list_of_dicts(self):
        found = [[{"boxes": rows(1, 4)}, {"boxes": rows(3, 4)}], [{"boxes": rows(0, 4)}]]
        with pytest.raises(ValueError, match=r"length 1 in batch 1, but 2.*pass per_sample=''"):
            concatenate(found)
        assert [len(each["boxes"]) for each in concatenate(found, per_sample="")] == [1, 3, 0]

    def test_a_pattern_may_name_a_field_that_is_none(self):
        assert concatenate([Out(rows(1))] * 2, per_sample="loss").loss is None

    def test_what_a_data_loader_gives(self):
        for make in (
            (lambda i: (rows(2) * i, f"{i}.png", i)),
            (lambda i: {"n": str(i), "s": [i, 2]}),
        ):
            samples = [make(i) for i in range(5)]
            batches = [default_collate(samples[start : start + 2]) for start in (0, 2, 4)]
            assert_same(concatenate(batches), default_collate(samples))
            assert_same(split(default_collate(samples), 2), batches)

    def test_which_plain_lists_are_joined(self):
        classes = ["cat", "dog"]

        def make():
            return {"x": rows(2), "kind": ["ct", "ct"], "mean": [0.5] * 3, "classes": classes}

        joined = concatenate([make(), make()])
        assert (joined["kind"], joined["mean"]) == (["ct"] * 4, [0.5] * 3)
        assert joined["classes"] is classes
        assert concatenate([make(), make()], per_sample="classes")["classes"] == classes * 2
        one = {"x": rows(2), "file": ["a", "b"]}
        for batches in [one, one], [one, dict(one)]:
            assert concatenate(batches)["file"] == ["a", "b", "a", "b"]

    def test_without_a_tensor_the_lists_give_the_batch_size(self):
        assert concatenate([["a", "b"], ["c"]]) == ["a", "b", "c"]
        assert concatenate([["a"], ["a"]]) == ["a", "a"]
        assert split({"text": ["a", "b", "c"]}, 2) == [{"text": ["a", "b"]}, {"text": ["c"]}]
        joined = concatenate({"loss": rows(1)[0], "file": [n], "mean": [1, 2]} for n in "ab")
        assert (joined["file"], joined["mean"]) == (["a", "b"], [1, 2])

    def test_the_first_batch_gives_the_types_and_the_order(self):
        first, other = Out(rows(1), (rows(1),)), {"loss": [rows(2)], "sample": rows(2)}
        assert_same(concatenate([first, other]), Out(rows(3), (rows(3),)))
        assert_same(
            concatenate([{"a": rows(1), "b": None}, {"a": rows(1)}]), {"a": rows(2), "b": None}
        )

    def test_numpy(self):
        assert concatenate([np.array(["a"]), np.array(["bcd"])]).tolist() == ["a", "bcd"]
        masked = [np.ma.array([[1]], mask=True), np.ma.array([[2, 3]])]
        assert concatenate(masked, pad=0).tolist() == [[None, 0], [2, 3]]
        assert np.shares_memory(split(masked[1], 1)[0], masked[1])

    def test_nan_is_a_constant(self):
        assert np.isnan(concatenate({"x": rows(1), "a": float("nan")} for _ in "ab")["a"])

    @pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
    def test_padding(self, convert):
        batches = [{"y": convert(rows(1, *shape, dtype=torch.int64))} for shape in ((1, 2), (2, 1))]
        with pytest.raises(ValueError, match=r"^y differs.*\(2, 1\) in batch 1.*Pass pad=-100"):
            concatenate(batches)
        joined = concatenate(batches, pad=-100)["y"]
        assert joined.tolist() == [[[1, 1], [-100, -100]], [[1, -100], [1, -100]]]
        assert (type(joined), joined.dtype) == (type(batches[0]["y"]), batches[0]["y"].dtype)

    def test_a_large_filler_is_not_rounded(self):
        batches = [rows(1, n, dtype=torch.int64) for n in (1, 2)]
        assert concatenate(batches, pad=2**63 - 1).tolist() == [[1, 2**63 - 1], [1, 1]]

    def test_a_tuple_of_numbers_is_joined_only_if_it_is_named(self):
        batches = [(rows(2), (1, 2)), (rows(1), (3,))]
        with pytest.raises(ValueError, match=r"^Item 1 is \(3,\) in batch 1.*per_sample='1'"):
            concatenate(batches)
        assert concatenate(batches, per_sample="1")[1] == (1, 2, 3)

    def test_gradients_flow_through_padding(self):
        x = rows(1, 1, requires_grad=True)
        concatenate([x * 3, rows(1, 2)], pad=float("-inf"))[:, 0].sum().backward()
        assert x.grad == 3

    @pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
    @pytest.mark.parametrize(
        ("dtype", "pad"),
        [
            (torch.bool, -100),
            (torch.uint8, -100),
            (torch.int64, 0.5),
            (torch.int64, float("nan")),
            (torch.float16, -1e9),
        ],
    )
    def test_a_filler_that_the_dtype_would_change(self, dtype, pad, convert):
        masks = [{"mask": convert(rows(1, n, dtype=dtype))} for n in (1, 2)]
        with pytest.raises(ValueError, match=f"^mask is .* cannot hold pad={pad}"):
            concatenate(masks, pad=pad)
        assert concatenate(masks, pad=0)["mask"].tolist() == [[1, 0], [1, 1]]

    @pytest.mark.parametrize(
        ("usual", "odd", "message"),
        [
            (rows(2), None, "is None or missing in batch 2, but not in batch 0"),
            (None, rows(2), "is None or missing in batch 0, but not in batch 2"),
            (rows(2), rows(2).half(), "dtype: torch.float16 in batch 2, but torch.float32"),
            (np.ones(2), np.ones(2, "f"), "dtype: float32 in batch 2"),
            (rows(2), rows(2, device="meta"), "device: meta in batch 2, but cpu"),
            (rows(2, device="meta"), rows(2), "device: cpu in batch 2, but meta"),
            (rows(1)[0], rows(1, device="meta")[0], "device: meta in batch 2"),
            (rows(2), rows(1)[0], "dimensions: 0 in batch 2, but 1"),
            (rows(1)[0], rows(2), "dimensions: 1 in batch 2, but 0"),
            (rows(2, 1), rows(2, 1, 1), "dimensions: 3 in batch 2, but 2"),
            (rows(2), np.ones(2), "type ndarray in batch 2, but Tensor"),
            (1, rows(2), "type Tensor in batch 2, but int"),
            ([rows(2)], {0: rows(2)}, "type dict in batch 2, but list"),
            ([rows(2)], [], "length 0 in batch 2, but 1"),
            ("ct", "mr", "is 'mr' in batch 2, but 'ct' in batch 0"),
            (0.5, 0.25, "is 0.25 in batch 2, but 0.5"),
            ([1, 2, 3], [1, 2], r"is \[1, 2\] in batch 2"),
        ],
    )
    def test_an_error_has_the_path_and_the_batch(self, usual, odd, message):
        for cls in dict, UserDict, Optionals, SimpleNamespace:
            batches = [{"x": rows(2), "extra": cls(a=value)} for value in (usual, usual, odd)]
            with pytest.raises(ValueError, match=rf"^extra\.a .*{message}"):
                concatenate(batches, pad=0)

    @pytest.mark.parametrize("cls", [dict, UserDict, Optionals, CausalLMOutput])
    def test_no_key_is_lost(self, cls):
        a, b, c = ("logits", "loss", "attentions") if cls is CausalLMOutput else "abc"
        short, long = cls(**{a: rows(1)}), cls(**{a: rows(1), b: rows(1)})
        swapped = cls(**{a: rows(1), c: None})
        for batches, index in ([short, long], 0), ([long, short], 1), ([swapped, long], 0):
            with pytest.raises(ValueError, match=f"^{b} is None or missing in batch {index}"):
                concatenate(batches)

    def test_the_advice_works(self):
        def batches(*values):
            return [{"x": rows(2), "a": value} for value in values]

        with pytest.raises(ValueError, match=r"store torch\.tensor\(value\) there"):
            concatenate(batches(0.5, 0.25))
        assert concatenate(batches(*map(torch.tensor, (0.5, 0.25))))["a"].tolist() == [0.5, 0.25]
        with pytest.raises(ValueError, match="pass per_sample='a'"):
            concatenate(batches([1], [2, 3, 4]))
        assert concatenate(batches([1], [2, 3, 4]), per_sample="a")["a"] == [1, 2, 3, 4]
        apart = batches(rows(2), rows(2, device="meta"))
        with pytest.raises(ValueError, match=r"as with move_to\(batch, device\)"):
            concatenate(apart)
        assert concatenate(move_to(each, "meta") for each in apart)["a"].shape == (4,)
        packed = pack_sequence([rows(2), rows(1)])
        with pytest.raises(ValueError, match=r"pad_packed_sequence\(packed, batch_first=True\)"):
            concatenate([packed, packed])
        values, lengths = concatenate([pad_packed_sequence(packed, batch_first=True)] * 2)
        assert (values.tolist(), lengths.tolist()) == ([[1, 1], [1, 0]] * 2, [2, 1] * 2)


class TestSplit:
    def test_scalars_and_constants_go_to_every_part(self):
        data = {"x": rows(2), "t": torch.tensor(7), "size": (8, 8), "mean": [1, 2, 3], "f": len}
        for part in split(data, 1):
            assert all(part[key] is data[key] for key in ("t", "size", "mean", "f"))

    def test_fields_that_disagree_are_named(self):
        data = {"x": rows(2), "y": rows(2), "extra": {"boxes": [rows(3, 4), rows(1, 4)]}}
        message = r"2 in x, y; 3 in extra\.boxes\.0; 1 in extra\.boxes\.1\..*per_sample="
        with pytest.raises(ValueError, match=message):
            split(data, 1)
        assert split(data, 1, per_sample="extra.boxes")[1]["extra"]["boxes"][0].shape == (1, 4)
        with pytest.raises(ValueError, match="2 in x; 1 in file"):
            split({"x": rows(2), "file": ["a"]}, 1, per_sample="file")
        lists = {"file": ["a", "b"], "mean": [1, 2, 3]}
        with pytest.raises(ValueError, match=r"2 in file; 3 in mean\. Name the lists"):
            split(lists, 1)
        assert split(lists, 1, per_sample="file")[1] == {"file": ["b"], "mean": [1, 2, 3]}

    def test_a_mappings_own_lists_are_not_samples(self):
        data = BatchFeature({"x": rows(2)}, skip_tensor_conversion=["a", "b"])
        data._order = ["x", "y"]
        for result in split(data, 1)[0], concatenate([data, data]):
            assert (result.skip_tensor_conversion, result._order) == (["a", "b"], ["x", "y"])


def test_bad_input():
    data = {"x": rows(2), "extra": {"boxes": [rows(1), rows(1)]}}
    for call, error, message in [
        (lambda: concatenate([]), ValueError, "no batches"),
        (lambda: concatenate(iter(())), ValueError, "no batches"),
        (lambda: concatenate(data), TypeError, "got one dict"),
        (lambda: concatenate(rows(2, 2)), TypeError, "got one Tensor"),
        (lambda: concatenate([data], pad="x"), TypeError, "pad must be a number"),
        (lambda: concatenate([data], per_sample=1), TypeError, "takes names and globs"),
        (lambda: concatenate([data], per_sample="boxes"), ValueError, r"mean '\*\.boxes'"),
        (lambda: concatenate([rows(1), rows(1).to_sparse()]), ValueError, "cannot be joined"),
        (lambda: concatenate([{rows(1)}, {rows(1)}]), ValueError, "set of tensors"),
        (lambda: split(data, 1, per_sample="extra.box"), ValueError, "mean 'extra.boxes'"),
        (lambda: split(data, 1, per_sample="x"), ValueError, "matches no list in dict"),
        (lambda: split(data, 0), ValueError, "at least 1"),
        (lambda: split(data, 1.0), TypeError, "must be an int"),
        (lambda: split(data, True), TypeError, "must be an int"),
        (lambda: split({"loss": rows(1)[0]}, 1), ValueError, "nothing with a batch dimension"),
        (lambda: split([rows(2), {rows(2)}], 1), ValueError, "set of tensors"),
        (lambda: split(rows(2).to_sparse(), 1), ValueError, "cannot cut into views"),
    ]:
        with pytest.raises(error, match=message):
            call()


def text_pairs(with_tensor):
    pairs = [(f"s{index}", f"t{index}") for index in range(6)]
    return [{"x": torch.ones(1), "text": pair} for pair in pairs] if with_tensor else pairs


def test_a_dataloaders_columns_of_strings():
    samples = text_pairs(True)
    batches = list(torch.utils.data.DataLoader(samples, batch_size=4))
    whole = concatenate(batches)
    assert whole["text"] == torch.utils.data.default_collate(samples)["text"]
    assert [part["text"] for part in split(whole, 4)] == [batch["text"] for batch in batches]


@pytest.mark.parametrize("with_tensor", [True, False])
def test_tuples_of_strings_that_could_be_columns_or_samples_and_the_advice(with_tensor):
    def text(batch):
        return batch["text"] if with_tensor else batch

    samples = text_pairs(with_tensor)
    batches = list(torch.utils.data.DataLoader(samples, batch_size=2))
    with pytest.raises(ValueError, match="where the samples are") as caught:
        concatenate(batches)
    columns, rows = advised(caught.value, "per_sample")
    whole = concatenate(batches, per_sample=columns)
    assert text(whole) == text(torch.utils.data.default_collate(samples))
    assert text(split(batches[0], 1, per_sample=columns)[1]) == [("s1",), ("t1",)]
    assert text(split(batches[0], 1, per_sample=rows)[1]) == [("t0", "t1")]
