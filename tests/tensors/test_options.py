"""The options that speak field by field, and take's rows."""

import numpy as np
import pytest
import torch
from torch import nn

from modelkit import concatenate, move_to, named_tensors, split, take
from tests.samples import Out
from tests.tensors.helpers import advised, assert_same, refusal, rows


class TestKeepDtype:
    def test_a_timestep_keeps_its_value_and_is_moved(self):
        time = torch.tensor([999.4])
        batch = {"x": time, "cond": {"timestep": time, "text": [rows(1)], "mask": None}}
        moved = move_to(batch, "cpu", dtype=torch.bfloat16, keep_dtype="*.timestep")
        assert (moved["x"].item(), moved["cond"]["timestep"] is time) == (1000, True)
        moved = move_to(batch, "meta", dtype=torch.bfloat16, keep_dtype=["cond", "cond.mask"])
        assert {name: (t.dtype, t.is_meta) for name, t in named_tensors(moved)} == {
            "x": (torch.bfloat16, True),
            "cond.timestep": (torch.float32, True),
            "cond.text.0": (torch.float32, True),
        }

    @pytest.mark.parametrize("dtype", [torch.bfloat16, None])
    def test_a_pattern_that_matches_nothing(self, dtype):
        with pytest.raises(ValueError, match=r"no field in dict.*Did you mean '\*\.timestep'"):
            move_to({"cond": {"timestep": rows(1)}}, "cpu", dtype=dtype, keep_dtype="timestep")

    def test_inside_a_compiled_function(self):
        def place(batch):
            return move_to(batch, "cpu", dtype=torch.float16, keep_dtype="t*")

        moved = torch.compile(place, fullgraph=True, backend="eager")({"x": rows(1), "t": rows(1)})
        assert (moved["x"].dtype, moved["t"].dtype) == (torch.float16, torch.float32)


class TestDims:
    def test_an_rnns_state(self):
        rnn, x = nn.LSTM(2, 4, num_layers=3, batch_first=True), torch.rand(3, 5, 2)
        inputs, dims = {"input": x, "hx": rnn(x)[1]}, {"1": 1}
        whole = rnn(**inputs)
        outputs = [rnn(**part) for part in split(inputs, 2, dims={"hx": 1})]
        torch.testing.assert_close(concatenate(outputs, dims=dims), whole)
        torch.testing.assert_close(take(whole, [2], dims=dims), outputs[1])

    @pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
    @pytest.mark.parametrize("dim", [1, -2])
    def test_rotary_positions_are_padded_in_the_other_dimensions(self, convert, dim):
        dims = {"at": dim}
        batches = [{"at": convert(rows(3, b, n)), "file": ["a"] * b} for b, n in ((2, 1), (1, 2))]
        joined = concatenate(batches, dims=dims, pad=0)
        assert joined["at"].tolist() == [[[1, 0], [1, 0], [1, 1]]] * 3
        assert_same(split(joined, 2, dims=dims)[1], batches[1])
        assert_same(take(joined, [2], dims=dims), batches[1])

    def test_a_tensor_that_is_a_constant(self):
        data, dims = {"x": rows(3), "grid": [rows(3), rows(5)], "t": rows(1)[0]}, {"[gt]*": None}
        parts = split(data, 2, dims=dims)
        assert parts[1]["grid"] is data["grid"]
        assert_same(concatenate(parts, dims=dims), data)
        with pytest.raises(ValueError, match=r"^t is tensor\(2\.\) in batch 1"):
            concatenate([data, {**data, "t": data["t"] * 2}], dims=dims)

    @pytest.mark.parametrize("order", [list, reversed])
    def test_the_most_specific_pattern_wins(self, order):
        data = {"a": rows(2), "in": {"b": rows(1, 2), "c": rows(1, 1, 2)}, "d": rows(7)}
        dims = dict(order([("*", None), ("a", 0), ("in", 1), ("*.c", 2)]))
        shapes = [tuple(t.shape) for _, t in named_tensors(split(data, 1, dims=dims)[0])]
        assert shapes == [(1,), (1, 1), (1, 1, 1), (7,)]


class TestPad:
    def batches(self):
        return [{"labels": rows(1, n).long(), "mask": rows(1, n).bool(), "z": None} for n in (1, 2)]

    def assert_padded(self, pad):
        joined = concatenate(self.batches(), pad=pad)
        assert (joined["labels"][0].tolist(), joined["mask"][0].tolist()) == ([1, -100], [1, 0])

    def test_each_field_has_its_filler(self):
        self.assert_padded({"labels": -100, "mask": 0, "z": 1})
        self.assert_padded({"labels": -100, "*": 0})

    def test_the_advice(self):
        (first,) = advised(refusal(concatenate, self.batches()), "pad", -100)
        assert first == {"labels": -100}
        for pad in first, -100:
            self.assert_padded(*advised(refusal(concatenate, self.batches(), pad=pad), "pad", 0))

    def test_another_dimension_is_offered_only_where_it_fits(self):
        states = [{"h": torch.rand(2, n, 4), "c": torch.rand(2, n, 4)} for n in (3, 1)]
        (dims,) = advised(refusal(concatenate, states), "dims")
        joined = concatenate(
            states, dims=advised(refusal(concatenate, states, dims=dims), "dims")[0]
        )
        assert torch.equal(joined["c"], torch.cat([each["c"] for each in states], 1))
        tokens = [{"ids": rows(2, n), "file": ["a", "b"]} for n in (3, 1)]
        assert advised(refusal(concatenate, tokens), "dims") == []

    def test_a_tuple_is_lengthened_only_by_name(self):
        batches = [Out(rows(n), (rows(n, 2),) * steps) for n, steps in ((2, 1), (1, 2))]
        message = refusal(concatenate, batches, pad=0)
        joined = concatenate(batches, pad=advised(message, "pad", -1)[0])
        assert [step[:, 0].tolist() for step in joined.loss] == [[1, 1, 1], [-1, -1, 1]]
        assert "pad=" not in refusal(concatenate, [(rows(1), "a"), (rows(1),)], pad={"": 0})


class TestAScalarForEachSample:
    def test_the_mean_is_over_samples(self):
        errors = torch.rand(7, requires_grad=True)
        outputs = [Out(each, each.mean()) for each in errors.split(3)]
        assert not torch.isclose(concatenate(outputs).loss.mean(), errors.mean())
        with pytest.raises(
            ValueError, match=r"(?s)7 in sample; 3 in loss.*'loss' in its per_sample"
        ):
            split(concatenate(outputs), 1)
        epoch = concatenate(outputs, per_sample="loss")
        torch.testing.assert_close(epoch.loss.mean(), errors.mean())
        torch.testing.assert_close(torch.autograd.grad(epoch.loss.sum(), errors)[0], rows(7))
        assert split(epoch, 1)[6].loss == errors[6]
        assert_same(concatenate([epoch], per_sample="loss"), epoch)

    def test_what_is_repeated(self):
        def make(size):
            losses = {"ce": torch.tensor(size), "l1": np.array(size)}
            return {"file": ["a"] * size, "losses": losses, "lr": size, "set": str(size)}

        joined = concatenate(map(make, (2, 1)), per_sample=["losses", "lr", "set"])
        assert [each.tolist() for each in joined["losses"].values()] == [[2, 2, 1]] * 2
        assert (joined["lr"], joined["set"]) == ([2, 2, 1], ["2", "2", "1"])
        assert split(Out(rows(3), rows(1)[0]), 2, per_sample="loss")[0].loss.shape == (2,)

    @pytest.mark.parametrize(
        ("losses", "message"),
        [
            ([rows(1)[0], None], "loss is None or missing in batch 1"),
            ([rows(1), rows(1)], "in batch 0: 2 in sample; 1 in loss"),
            ([rows(1), rows(1)[0]], "loss has 1 values in batch 0, which has 2 samples"),
        ],
    )
    def test_what_is_no_scalar(self, losses, message):
        with pytest.raises(ValueError, match=message):
            concatenate((Out(rows(2), loss) for loss in losses), per_sample="loss")

    @pytest.mark.parametrize("pattern", ["*", ""])
    def test_a_pattern_for_lists_leaves_scalars_alone(self, pattern):
        batches = [{"boxes": [rows(1), rows(2)], "loss": rows(1)[0]}] * 3
        assert concatenate(batches, per_sample=pattern)["loss"].shape == (3,)

    def test_without_a_batch_size(self):
        data = {"loss": rows(1)[0]}
        with pytest.raises(ValueError, match=r"^loss cannot be repeated.*such as the labels"):
            concatenate([data], per_sample="loss")
        assert concatenate([{**data, "y": rows(2)}], per_sample="loss")["loss"].tolist() == [1, 1]


class TestRows:
    def test_gradients_flow_and_the_result_is_a_copy(self):
        x = torch.arange(3.0, requires_grad=True)
        picked = take(Out(x, x.sum()), range(2, 0, -1))
        assert (picked.sample.tolist(), picked.loss) == ([2, 1], 3)
        picked.sample.mul_(2).sum().backward()
        assert (x.tolist(), x.grad.tolist()) == ([0, 1, 2], [0, 2, 2])

    def test_indices_as_they_come(self):
        names, scores = list("abc"), torch.tensor([1.0, 3, 2])
        assert take(names, scores.numpy().argsort()[::-1]) == ["b", "c", "a"]
        assert take(names, list(scores.argsort())) == ["a", "c", "b"]
        assert take(names, list(scores.numpy() > 1)) == ["b", "c"]
        assert take(names, scores.int()[:1]) == ["b"]
        assert take(rows(3, device="meta"), [0]).shape == (1,)

    @pytest.mark.parametrize(
        ("given", "error", "message"),
        [
            ([3], IndexError, "Row 3 is out of range for 3 samples"),
            ([-4], IndexError, "Row -4"),
            ([True, False], ValueError, "mask has 2 entries, but there are 3"),
            (1, ValueError, "a list of one index"),
            (rows(3, 1).bool(), ValueError, r"shape is \(3, 1\)"),
            ([0.0], TypeError, "integers or booleans"),
            (rows(3).byte(), TypeError, "got torch.uint8"),
            ({0}, TypeError, "got set"),
            (["a"], TypeError, "got list"),
            (None, TypeError, "got NoneType"),
        ],
    )
    def test_bad_rows(self, given, error, message):
        with pytest.raises(error, match=message):
            take({"x": rows(3)}, given)


def test_the_error_for_an_image_whose_boxes_have_no_columns():
    batches = [
        {"id": torch.arange(2), "boxes": [rows(2, 4), torch.tensor([])]},
        {"id": torch.arange(2), "boxes": [rows(1, 4), rows(2, 4)]},
    ]
    message = refusal(concatenate, batches)
    assert message.count("If there are 2:") == 1
    assert "dims={'boxes': 0} if its items are fields" in message
    joined = concatenate(batches, per_sample=advised(message, "per_sample")[0])
    assert [len(boxes) for boxes in joined["boxes"]] == [2, 0, 1, 2]
