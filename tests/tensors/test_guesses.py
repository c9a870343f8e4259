"""Where the lengths fit two readings there is a warning, whose advice gives each of them."""

import warnings
from pathlib import Path

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from modelkit import concatenate, split, take
from tests.tensors.helpers import advised, assert_same, rows, with_warnings
from tests.tensors.records import Attrs


def doubted(call, *args):
    """The result, and the one warning."""
    result, (warning,) = with_warnings(call, *args)
    return result, warning


def found(*counts):
    return [{"boxes": torch.rand(n, 4), "scores": torch.rand(n)} for n in counts]


class TestListsOfTensors:
    def test_detections_with_different_numbers_of_boxes_are_an_error(self):
        batches = [found(3, 1), found(1, 3)]
        with pytest.raises(ValueError, match=r"^The data holds items with different") as caught:
            concatenate(batches)
        assert advised(caught.value, "per_sample") == [""]
        assert_same(concatenate(batches, per_sample=""), [*batches[0], *batches[1]])
        (dims,) = advised(caught.value, "dims")
        assert [len(each["boxes"]) for each in concatenate(batches, dims=dims)] == [4, 4]
        with pytest.raises(ValueError, match=r"disagree on the batch size.*per_sample=''"):
            split(batches[0], 1)
        assert_same(split(batches[0], 1, per_sample=""), [[each] for each in batches[0]])

    @pytest.mark.parametrize("counts", [(5, 5), (5,)])
    def test_detections_with_equally_many_are_a_warning(self, counts):
        batches = [found(*counts), found(*counts)]
        for call, *args in (concatenate, batches), (split, batches[0], 1), (take, batches[0], [0]):
            result, warning = doubted(call, *args)
            assert advised(warning, "per_sample") == [""]
            assert_same(call(*args, dims=advised(warning, "dims")[0]), result)

    @pytest.mark.parametrize("beside", [rows(2), ["a.png", "b.png"]])
    @pytest.mark.parametrize("item", [rows(3, 8, 8), torch.tensor(0.5)])
    def test_a_list_as_long_as_the_batch_whose_rows_are_not(self, beside, item):
        batches = [{"other": beside[:], "a": [item + i, item]} for i in range(2)]
        _, warning = doubted(concatenate, batches)
        joined = concatenate(batches, per_sample=advised(warning, "per_sample")[0])
        assert_same(joined["a"], [item, item, item + 1, item])

    def test_a_bare_list_of_boxes(self):
        batches = [[rows(3, 4), rows(1, 4)], [rows(2, 4), rows(2, 4)]]
        result, warning = doubted(concatenate, batches)
        assert ([len(each) for each in result], advised(warning, "per_sample")) == ([5, 3], [""])

    def test_images_and_targets_from_zip(self):
        samples = [(rows(3, 4, 4 + i), *found(i + 1)) for i in range(4)]
        whole, *batches = (
            tuple(zip(*each, strict=True)) for each in (samples, samples[:2], samples[2:])
        )
        with pytest.raises(ValueError, match="different numbers of rows") as caught:
            concatenate(batches)
        for per_sample in *advised(caught.value, "per_sample"), "*":
            assert_same(concatenate(batches, per_sample=per_sample), whole)
            assert_same(split(whole, 2, per_sample=per_sample), batches)
            assert_same(split(list(whole), 2, per_sample=per_sample), list(map(list, batches)))

    def test_a_star_still_names_a_list_of_samples(self):
        for samples in found(1, 2, 3), [[1, 2], [], [3]], (rows(1), rows(2), rows(3)):
            assert_same(split(samples, 2, per_sample="*"), [samples[:2], samples[2:]])

    def test_a_named_list_is_checked_against_its_batch(self):
        batches = [{"x": rows(2), "boxes": found(1, 2)}, {"x": rows(2), "boxes": found(1)}]
        with pytest.raises(ValueError, match=r"boxes, which has 1 items in batch 1, but x has 2"):
            concatenate(batches, per_sample="boxes")

    def test_a_named_list_of_plain_values_is_joined_whatever_its_length_with_a_warning(self):
        batches = [{"a": [1, 2], "b": [1]}, {"a": [3], "b": [2, 3]}]
        with pytest.warns(UserWarning, match=r"b, which has 1 items in batch 0, but a has 2"):
            assert concatenate(batches, per_sample="*") == {"a": [1, 2, 3], "b": [1, 2, 3]}

    def test_a_named_list_beside_tensors_whose_rows_are_boxes(self):
        batches = [{"boxes": rows(n, 4), "file": [f"{n}a", f"{n}b"]} for n in (3, 7, 1)]
        assert len(concatenate(batches, per_sample="file")["file"]) == 6

    def test_a_list_of_records_is_taken_for_samples(self):
        targets = [Attrs(rows(n, 4)) for n in (3, 0, 1)]
        assert split({"x": rows(3), "y": targets}, 2)[1]["y"] == [targets[2]]
        assert concatenate([targets[:2], targets[2:]]) == targets
        views = {"x": rows(2), "y": [Attrs(rows(2)), Attrs(rows(2) * 2)]}
        parts, warning = doubted(split, views, 1)
        assert_same(split(views, 1, per_sample=advised(warning, "per_sample")[0]), parts)
        parts = split(views, 1, dims=advised(warning, "dims")[0])
        assert_same(parts[0]["y"], [Attrs(rows(1)), Attrs(rows(1) * 2)])


class TestPlainValues:
    def test_numbers_as_many_as_the_samples(self):
        def make():
            return {"image": rows(3, 2), "spacing": [1.0, 1.0, 2.5]}

        parts, warning = doubted(split, make(), 2)
        assert warning.startswith("spacing has")
        assert [part["spacing"] for part in parts] == [[1, 1], [2.5]]
        (dims,), (per_sample,) = advised(warning, "dims"), advised(warning, "per_sample")
        assert dims == {"spacing": None}
        assert [part["spacing"] for part in split(make(), 2, dims=dims)] == [[1, 1, 2.5]] * 2
        assert_same(split(make(), 2, per_sample=per_sample), parts)
        joined, same_warning = doubted(concatenate, [make(), make()])
        assert (len(joined["spacing"]), same_warning) == (6, warning)
        assert concatenate([make(), make()], dims=dims)["spacing"] == [1, 1, 2.5]

    @pytest.mark.parametrize(
        ("value", "second"),
        [((224, 96), (96,)), (((1, 1, 1), (2, 2, 2)), ((2, 2, 2),)), ([[1, 2]] * 3, [[2]] * 3)],
    )
    def test_numbers_that_stay_a_constant(self, value, second):
        data = {"x": rows(2), "a": value}
        parts, warning = doubted(split, data, 1)
        assert parts[1]["a"] is value
        assert split(data, 1, dims=advised(warning, "dims")[0])[1]["a"] is value
        assert split(data, 1, per_sample=advised(warning, "per_sample")[0])[1]["a"] == second

    def test_two_levels_as_long_as_the_batch(self):
        batches = [{"x": rows(2), "ids": ([i, i + 1], [i + 10, i + 11])} for i in (0, 2)]
        joined, warning = doubted(concatenate, batches)
        assert joined["ids"] == ([0, 1, 2, 3], [10, 11, 12, 13])
        inner, outer = advised(warning, "per_sample")
        assert_same(concatenate(batches, per_sample=inner), joined)
        assert concatenate(batches, per_sample=outer)["ids"] == ([0, 1], [10, 11], [2, 3], [12, 13])

    @pytest.mark.parametrize("size", [2, 3])
    def test_a_loader_of_pairs_of_strings(self, size):
        pairs = [(f"s{i}", f"t{i}") for i in range(6)]
        batches = list(DataLoader(pairs, batch_size=size))
        joined, warning = doubted(concatenate, batches)
        inner, outer = advised(warning, "per_sample")
        assert joined == concatenate(batches, per_sample=inner) == default_collate(pairs)
        assert split(batches[0], 1, per_sample=outer)[1] == [batches[0][1]]

    def test_messages_as_a_loader_nests_them(self):
        samples = [{"x": i, "messages": [{"text": f"q{i}"}, {"text": f"a{i}"}]} for i in range(4)]
        whole, *batches = map(default_collate, (samples, samples[:3], samples[3:]))
        assert_same(split(whole, 3), batches)
        assert_same(concatenate(batches), whole)

    def test_tuples_from_zip(self):
        data = rows(3), tuple(map(Path, "abc")), ({"id": 0}, {"id": 1}, {"id": 2}), ([], [1], [2])
        parts = split(data, 2)
        assert parts[1][1:] == ((Path("c"),), ({"id": 2},), ([2],))
        assert_same(concatenate(parts), data)
        assert split((1, 2, 3), 2) == [(1, 2), (3,)]

    @pytest.mark.parametrize("last", [0, 1])
    def test_values_do_not_decide_the_layout(self, last):
        batches = ({"loss": torch.tensor(1.0), "pred": [0, i]} for i in (0, 0, last))
        assert concatenate(batches)["pred"] == [0, 0, 0, 0, 0, last]

    def test_equal_lists_of_several_lengths_and_no_tensor(self):
        batches = [{"pred": [0, 0], "mean": [1, 2, 3]} for _ in range(2)]
        _, warning = doubted(concatenate, batches)
        assert "2 in pred; 3 in mean. Name the lists" in warning
        for options in {"per_sample": "pred"}, {"dims": {"mean": None}}:
            assert concatenate(batches, **options) == {"pred": [0] * 4, "mean": [1, 2, 3]}

    def test_a_constant_as_long_as_each_samples_list_is_not_the_batch_size(self):
        batches = [{"ids": [[i, i]] * 3, "classes": ["cat", "dog"]} for i in (0, 1)]
        assert concatenate(batches) == {
            "ids": [[0, 0]] * 3 + [[1, 1]] * 3,
            "classes": ["cat", "dog"],
        }

    def test_a_shape_is_not_the_batch_size(self):
        batches = [{"loss": rows(1)[0], "size": tuple([8, 8])} for _ in range(3)]  # noqa: C409
        assert concatenate(batches)["size"] == (8, 8)
        with pytest.raises(ValueError, match="nothing with a batch dimension"):
            split(batches[0], 1)

    def test_a_key_with_a_wildcard_stays_text_in_the_advice(self):
        data = {"x": rows(2), "iou[50]": [0.5, 0.7], "iou5": [1, 2, 3]}
        _, warning = doubted(split, data, 1)
        part = split(data, 1, per_sample=advised(warning, "per_sample")[0])[1]
        assert (part["iou[50]"], part["iou5"]) == ([0.7], [1, 2, 3])


def test_a_loop_is_warned_once_and_at_its_own_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for size in 3, 3, 2:
            split({"x": rows(size), "a": [0.5] * size}, 1)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ordinary_data_never_warns(size):
    x, names = torch.rand(6, 3), list("abcdef")
    table = datasets.Dataset.from_dict(
        {
            "ids": [[i, i] for i in range(6)],
            "words": [[name] * 2 for name in names],
            "chat": [[{"text": name}, {"text": "ok"}] for name in names],
            "label": list(range(6)),
        }
    )
    for batches in (
        list(DataLoader(TensorDataset(x, x + 1), size)),
        list(DataLoader(TensorDataset(x), size)),
        list(DataLoader(list(zip(x, names, range(6), strict=True)), size)),
        [{"x": each, "hidden": (each, each), "aux": [{"a": each}] * 2} for each in x.split(size)],
        list(table.iter(size)),
    ):
        assert_same(split(concatenate(batches), size), batches)
        assert_same(split(batches[0], 1)[0], take(batches[0], [0]))
