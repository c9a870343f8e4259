"""The options that an output class declares once."""

import pickle

import pytest
import torch
from torch import Tensor

from modelkit import ModelOutput, batch_size, concatenate, gather, move_to, split, take
from tests.tensors.helpers import assert_same, refusal, rows


class Found(
    ModelOutput, per_sample="boxes", dims={"state": 1}, pad={"labels": -100}, keep_dtype="timestep"
):
    boxes: list
    state: Tensor
    labels: Tensor
    timestep: Tensor | None = None


def found(*ids, cls=Found, width=2):
    state, time = torch.tensor([ids, ids]).float(), torch.tensor(ids) + 999.4
    return cls([rows(2, 4) * i for i in ids], state, rows(len(ids), width).long(), time)


class Outer(ModelOutput):
    inner: Found


class Child(Found):
    pass


@pytest.mark.parametrize("cls", [Found, Child])
@pytest.mark.parametrize(
    "place",
    [lambda x: x, lambda x: {"a": {"b": x}}, lambda x: ("text", x), lambda x: Outer(inner=x)],
    ids=["alone", "dict", "tuple", "output"],
)
def test_they_hold_wherever_the_output_lies(place, cls):
    def batch(*ids, width=2):
        return place(found(*ids, cls=cls, width=width))

    assert_same(concatenate([batch(0, 1), batch(2)]), batch(0, 1, 2))
    assert_same(split(batch(0, 1), 1), [batch(0), batch(1)])
    assert_same(take(batch(0, 1), [1]), batch(1))
    assert_same(gather(batch(0, 1)), batch(0, 1))
    assert batch_size(batch(0, 1, 2)) == 3
    padded = found(0, 1, cls=cls)
    padded.labels[0, 1] = -100
    assert_same(concatenate([batch(0, width=1), batch(1)]), place(padded))
    cast = found(0, cls=cls)
    cast.update(boxes=[cast.boxes[0].bfloat16()], state=cast.state.bfloat16())
    assert_same(move_to(batch(0), "cpu", dtype=torch.bfloat16), place(cast))


def test_they_hold_for_no_field_outside_the_output():
    moved = move_to({"a": found(0), "timestep": rows(1)}, "cpu", dtype=torch.half)
    assert (moved["a"].timestep.dtype, moved["timestep"].dtype) == (torch.float32, torch.half)
    assert "2 in state" in refusal(split, {"a": found(0), "state": rows(2, 1)}, 1)


def test_a_calls_option_wins():
    batches = [{"out": found(0, 1, width=1)}, {"out": found(2, 3)}]
    for pad in 7, {"*.labels": 7}:
        joined = concatenate(batches, pad=pad, dims={"out.state": 0, "out.boxes": 0})["out"]
        assert (joined.labels[0, 1], joined.state.shape, len(joined.boxes)) == (7, (4, 2), 2)


def test_a_subclass_and_an_outer_class_add_and_override():
    class Shared(Found, dims={"boxes": None}, pad={"labels": 0}):
        pass

    class Whole(ModelOutput, dims={"inner.boxes": None}):
        inner: Found

    joined = concatenate([found(0, cls=Shared, width=1), found(0, cls=Shared)])
    assert (len(joined.boxes), joined.state.shape, joined.labels[0, 1]) == (1, (2, 2), 0)
    assert len(concatenate([Whole(inner=found(0))] * 2).inner.boxes) == 1
    assert len(concatenate([found(0)] * 2).boxes) == 2


def test_a_scalar_and_a_glob():
    class Step(ModelOutput, per_sample="loss", dims={"*_state": 1, "extra.grid": None}):
        y: Tensor
        loss: Tensor
        cell_state: Tensor
        extra: dict

    steps = [Step(rows(n), torch.tensor(n), rows(5, n), {"grid": rows(7)}) for n in (2, 1)]
    assert_same(concatenate(steps), Step(rows(3), torch.tensor([2, 2, 1]), rows(5, 3), steps[0][3]))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"per_sample": "box"}, ValueError, "per_sample='box' matches no field of Bad.*'boxes'"),
        ({"dims": {"stat.h": 1}}, ValueError, "dims='stat.h' matches no field"),
        ({"pad": {"z*": 0}}, ValueError, "See its annotations"),
        ({"keep_dtype": ["timestep", "t"]}, ValueError, "keep_dtype='t' matches no"),
        ({"dims": {"state": "1"}}, TypeError, "dims must be a dict"),
        ({"per_sample": 1}, TypeError, "takes names and globs"),
    ],
)
def test_a_bad_keyword_is_an_error_at_the_class_statement(keywords, error, message):
    with pytest.raises(error, match=message):

        class Bad(Found, **keywords):
            pass


def test_a_pickle_holds_only_the_class_and_the_values():
    _, (cls,), state = found(0).__reduce__()
    assert (cls, list(state)) == (Found, ["boxes", "state", "labels", "timestep"])
    assert b"per_sample" not in pickle.dumps(found(0))


def test_keep_dtype_inside_a_compiled_function():
    def cast(data):
        return move_to(data, "cpu", dtype=torch.half)

    moved = torch.compile(cast, fullgraph=True, backend="eager")({"out": found(0)})["out"]
    assert (moved.state.dtype, moved.timestep.dtype) == (torch.half, torch.float32)
