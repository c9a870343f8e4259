"""concatenate and split."""

from collections import UserDict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import scipy
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import default_collate
from transformers import BatchFeature
from transformers.modeling_outputs import CausalLMOutput

from modelkit import batch_size, concatenate, move_to, split, take
from tests.samples import Optionals, Out
from tests.tensors.helpers import advised, assert_same, refusal, rows


class Holder:
    def __init__(self, inner):
        self.inner = inner


class TestConcatenate:
    def test_a_scalar_becomes_one_value_for_each_batch(self):
        w = torch.tensor(1.0, requires_grad=True)
        joined = concatenate(Out(rows(n), loss=w * n) for n in (3, 1))
        assert joined.loss.tolist() == [3, 1]
        joined.loss.sum().backward()
        assert w.grad == 4
        assert concatenate([np.array(1), np.array(2)]).tolist() == [1, 2]
        assert concatenate([Out(rows(2), loss=w)]).loss.shape == (1,)

    def test_a_number_becomes_one_value_for_each_batch_even_if_they_are_equal(self):
        epoch = concatenate({"right": torch.tensor(3), "n": 4, "lr": np.float32(1)} for _ in "ab")
        assert (epoch["right"].sum() / sum(epoch["n"]), epoch["lr"]) == (0.75, [1, 1])
        assert concatenate([{"x": rows(2), "n": 2}])["n"] == [2]

    @pytest.mark.parametrize("pattern", ["found", "found.*", "*.boxes", ["found.boxes"], ""])
    def test_patterns(self, pattern):
        data = {"x": rows(3), "found": {"boxes": [rows(n, 4) for n in (0, 5, 1)]}}
        parts = split(data, 2, per_sample=pattern)
        assert [[len(t) for t in part["found"]["boxes"]] for part in parts] == [[0, 5], [1]]
        assert_same(concatenate(parts, per_sample=pattern), data)

    def test_a_pattern_may_name_a_field_that_is_none(self):
        assert concatenate([Out(rows(1))] * 2, per_sample="loss").loss is None

    def test_a_glob_may_name_a_none_in_a_dict_that_all_parts_share(self):
        data = {"x": rows(2), "found": {"boxes": None}}
        assert_same(concatenate(split(data, 1), per_sample="*.boxes"), data)

    def test_what_a_data_loader_gives(self):
        for make in (
            (lambda i: (rows(2) * i, f"{i}.png", i)),
            (lambda i: {"n": str(i), "s": [i, 2]}),
        ):
            samples = [make(i) for i in range(5)]
            batches = [default_collate(samples[start : start + 2]) for start in (0, 2, 4)]
            assert_same(concatenate(batches), default_collate(samples))
            assert_same(split(default_collate(samples), 2), batches)

    def test_it_does_not_matter_whether_batches_hold_the_same_objects(self):
        prompts, one = ["blurry"] * 2, {"x": rows(2), "file": ["a", "b"]}
        assert concatenate({"x": rows(2), "no": prompts} for _ in "ab")["no"] == prompts * 2
        assert concatenate([one, one])["file"] == ["a", "b", "a", "b"]

    def test_a_range_and_a_deque_hold_samples(self):
        joined = concatenate({"id": range(i, i + 2), "of": deque("ab", 2)} for i in (0, 2))
        assert (joined["id"], list(joined["of"])) == ([0, 1, 2, 3], list("abab"))

    def test_without_a_tensor_the_lists_give_the_batch_size(self):
        assert concatenate([["a", "b"], ["c"]]) == ["a", "b", "c"]
        assert concatenate([["a"], ["a"]]) == ["a", "a"]
        assert split({"text": ["a", "b", "c"]}, 2) == [{"text": ["a", "b"]}, {"text": ["c"]}]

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

    def test_a_constant_may_hold_nan(self):
        batches = [{"x": rows(1), "a": [float("nan"), rows(2) * torch.nan]} for _ in "ab"]
        assert concatenate(batches, dims={"a": None})["a"] is batches[0]["a"]

    @pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
    def test_padding(self, convert):
        batches = [{"y": convert(rows(1, *shape, dtype=torch.int64))} for shape in ((1, 2), (2, 1))]
        with pytest.raises(ValueError, match=r"^y differs.*\(2, 1\) in batch 1") as caught:
            concatenate(batches)
        joined = concatenate(batches, pad=advised(caught.value, "pad", -100)[0])["y"]
        assert joined.tolist() == [[[1, 1], [-100, -100]], [[1, -100], [1, -100]]]
        assert (type(joined), joined.dtype) == (type(batches[0]["y"]), batches[0]["y"].dtype)

    def test_a_large_filler_is_not_rounded(self):
        batches = [rows(1, n, dtype=torch.int64) for n in (1, 2)]
        assert concatenate(batches, pad=2**63 - 1).tolist() == [[1, 2**63 - 1], [1, 1]]

    def test_a_tuple_of_numbers_that_changes_is_no_constant(self):
        assert concatenate([(rows(2), (1, 2)), (rows(1), (3,))])[1] == (1, 2, 3)
        assert concatenate([(rows(2), (1, 2)), (rows(2), (3, 4))])[1] == (1, 2, 3, 4)

    def test_a_last_batch_that_was_squeezed(self):
        def make(size, **how):
            return {"pred": rows(size, 1).squeeze(**how), "file": ["a"] * size}

        for sizes in (2, 1), (1, 2):
            with pytest.raises(ValueError, match=r"^pred differs in its number of dim.*a dim"):
                concatenate(map(make, sizes))
            assert concatenate(make(n, dim=1) for n in sizes)["pred"].shape == (3,)
            assert concatenate(map(make, sizes), per_sample="pred")["pred"].shape == (3,)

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
        with pytest.raises(ValueError, match=f"^mask is .* cannot hold the filler {pad}"):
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
            ([rows(2), 1], [rows(2)], "length 1 in batch 2, but 2"),
            ("ct", "mr", "is 'mr' in batch 2, but 'ct' in batch 0"),
            (0.5, "high", "type str in batch 2, but float"),
            (True, False, "is False in batch 2"),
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

        for values in ("ct", "mr"), (True, False):
            (per_sample,) = advised(refusal(concatenate, batches(*values)), "per_sample")
            joined = concatenate(batches(*values), per_sample=per_sample)
            assert joined["a"] == [values[0]] * 2 + [values[1]] * 2
        ragged = batches([1], [2, 3, 4])
        assert {"a": 0} in advised(refusal(concatenate, ragged), "dims")
        assert concatenate(ragged, dims={"a": 0})["a"] == [1, 2, 3, 4]
        assert "in batch 0: 2 in x; 1 in a" in refusal(concatenate, ragged, per_sample="a")
        with pytest.raises(ValueError, match="Cast the batches to one dtype"):
            concatenate(mixed := batches(rows(2), rows(2).half()))
        assert concatenate(move_to(mixed, "cpu", dtype=torch.float32))["a"].tolist() == [1] * 4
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
        constants = {"t": torch.tensor(7), "n": 2, "size": torch.Size([8, 8]), "f": len}
        constants |= {"names": {0: "cat"}, "seed": torch.Generator(), "on": torch.device("cpu")}
        for part in split({"x": rows(2), **constants}, 1):
            assert all(part[key] is value for key, value in constants.items())

    def test_fields_that_disagree_are_named_with_their_lengths(self):
        data = {"x": rows(2), "y": rows(2), "extra": {"mean": [1, 2, 3]}}
        for call in batch_size, partial(split, size=1), partial(take, rows=[0]):
            assert "samples: 2 in x, y; 3 in extra.mean." in refusal(call, data)
        assert "in batch 1: 1 in x; 2 in y" in refusal(
            concatenate, [{"x": rows(2), "y": rows(2)}, {"x": rows(1), "y": rows(2)}]
        )

    def test_a_batch_that_is_a_tuple_of_samples(self):
        boxes = rows(3, 4), rows(1, 4)
        (per_sample,) = advised(refusal(split, boxes, 1), "per_sample")
        assert_same(split(boxes, 1, per_sample=per_sample), [boxes[:1], boxes[1:]])

    def test_a_star_means_the_lists_in_a_pair_of_them(self):
        images, targets = [rows(2, 2)] * 2, [{"boxes": rows(2, 4)}] * 2
        for cls in list, tuple:
            first = split(cls([images, targets]), 1, per_sample="*")[0]
            assert_same(first, cls([images[:1], targets[:1]]))
        assert_same(split([rows(2), targets], 1, per_sample="*")[0], [rows(1), targets[:1]])
        assert_same(split(targets, 1, per_sample="*"), [targets[:1], targets[1:]])

    def test_a_list_of_scalar_losses(self):
        batches = [{"x": rows(3), "losses": [torch.tensor(i), torch.tensor(5)]} for i in (1, 2)]
        assert {"losses": 0} in advised(refusal(concatenate, batches), "dims")
        joined = concatenate(batches, dims={"losses": 0})
        assert [each.tolist() for each in joined["losses"]] == [[1, 2], [5, 5]]

    def test_options_in_an_error_include_those_given_and_stay_text(self):
        data = {"x": rows(2), "mean": [1, 2, 3], "iou[50]'s": [0.5] * 3, "iou5's": [1, 2]}
        message = refusal(split, data, 1, dims={"mean": None})
        dims = advised(message, "dims")[0]
        assert split(data, 1, dims=dims)[1] | {"x": 0} == {**data, "x": 0, "iou5's": [2]}

    def test_a_mappings_attributes_are_fields_too(self):
        data = BatchFeature({"x": rows(4)}, skip_tensor_conversion=["a", "b"])
        data.files, data._version = list("abcd"), 3
        joined = concatenate(split(data, 2))
        assert (joined.skip_tensor_conversion, joined._version) == (["a", "b"], 3)
        assert (split(data, 2)[1].files, joined.files) == (["c", "d"], data.files)

    @pytest.mark.parametrize(
        "make",
        [
            lambda: pandas.DataFrame({"age": [1, 2]}),
            lambda: scipy.sparse.eye(2, format="csr"),
            lambda: Holder({"deep": [rows(2)]}),
            lambda: Holder(np.ones(2)),
            lambda: {"a", "b"},
        ],
    )
    def test_an_object_that_may_hold_samples_is_refused(self, make):
        data = {"x": rows(2), "a": make()}
        for call, *args in (split, data, 1), (take, data, [0]), (concatenate, [data, data]):
            message = refusal(call, *args)
            assert message.startswith(f"a is a {type(data['a']).__name__}, which may hold")
            result = call(*args, dims=advised(message, "dims")[0])
            assert (result[0] if call is split else result)["a"] is data["a"]
        assert "may hold samples" in refusal(split, (make(), make()), 1)
        samples = [make(), make()]
        assert take({"x": rows(2), "a": samples}, [1])["a"][0] is samples[1]

    def test_a_nested_tensor_is_counted_and_its_samples_can_be_cut(self):
        jagged = torch.nested.nested_tensor([rows(1), rows(2)], layout=torch.jagged)
        data = {"file": ["a", "b"], "x": jagged}
        assert (batch_size(data), "list(tensor.unbind())" in refusal(take, data, [1])) == (2, True)
        assert take({**data, "x": list(jagged.unbind())}, [1])["x"][0].tolist() == [1, 1]

    @pytest.mark.parametrize("size", [1, 2, 3, 11])
    def test_a_part_is_a_slice_that_may_be_changed_in_place(self, size):
        def gradient(cut):
            x = torch.linspace(-1, 1, 11, requires_grad=True)
            whole = x * 2
            parts = cut(whole)
            parts[0].relu_()
            sum((part * index).sum() for index, part in enumerate(parts, 1)).backward()
            return whole, x.grad

        expected = gradient(lambda x: [x[start : start + size] for start in range(0, 11, size)])
        torch.testing.assert_close(gradient(lambda x: split(x, size)), expected)


def test_bad_input():
    jagged = torch.nested.nested_tensor([rows(1), rows(2)], layout=torch.jagged)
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
        (lambda: concatenate([{rows(1)}, {rows(1)}]), ValueError, "is a set"),
        (lambda: split(data, 1, per_sample="extra.box"), ValueError, "mean 'extra.boxes'"),
        (lambda: split(data, 1, per_sample="x*?"), ValueError, "matches no field in dict"),
        (lambda: split(data, 1, dims={"y": 0}), ValueError, "dims='y' matches no field in dict"),
        (lambda: split(data, 1, dims={"x": 1}), ValueError, "gives x dimension 1, but it has only"),
        (lambda: split(data, 1, dims=1), TypeError, "dims must be a dict"),
        (lambda: split(data, 1, dims={"x": "1"}), TypeError, "dims must be a dict.*got str"),
        (lambda: split(data, 1, dims={0: 1}), TypeError, "takes names and globs"),
        (lambda: concatenate([data], pad={"xx": 0}), ValueError, "matches no field.*mean 'x'"),
        (lambda: concatenate([data], pad={"x": None}), TypeError, "pad must be a number"),
        (lambda: split(data, 0), ValueError, "at least 1"),
        (lambda: split(data, 1.0), TypeError, "must be an int"),
        (lambda: split(data, True), TypeError, "must be an int"),
        (lambda: split({"loss": rows(1)[0]}, 1), ValueError, "nothing with a batch dimension"),
        (lambda: split([rows(2), {rows(2)}], 1), ValueError, "is a set"),
        (lambda: split(rows(2).to_sparse(), 1), ValueError, "cannot cut into views"),
        (lambda: split(jagged, 1), ValueError, "nested tensor, which cannot be cut"),
    ]:
        with pytest.raises(error, match=message):
            call()
