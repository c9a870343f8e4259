"""Objects with a `to` of their own, records of other libraries, and torchvision's tensors."""

import dataclasses

import attrs
import pydantic
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils import _pytree as pytree
from torch_geometric.data import Batch, Data, HeteroData
from torchvision import tv_tensors
from torchvision.models.detection.image_list import ImageList
from torchvision.transforms import v2

from modelkit import _tensors, concatenate, gather, map_tensors, move_to, named_tensors, split, take
from tests.samples import Out
from tests.tensors.helpers import refusal, rows
from tests.tensors.records import RECORDS, Pydantic, Registered


class InPlace:
    """Its `to` writes into its own containers, and returns nothing."""

    def __init__(self, inner=None):
        self.parts, self.inner = {"x": rows(2), "ids": rows(2).long()}, inner

    def to(self, device):
        for key, tensor in self.parts.items():
            self.parts[key] = tensor.to(device)
        if self.inner:
            self.inner.to(device)


def graphs():
    graph = Data(x=rows(2, 3), edge_index=rows(2, 1).long(), time=rows(1))
    return Batch.from_data_list([graph, graph])


def hetero():
    graph = HeteroData()
    graph["user"].x, graph["user"].ids = rows(2), rows(2).long()
    return graph


def instances():
    return InstanceData(bboxes=rows(2, 4), labels=rows(2).long(), metainfo={"name": "a"})


def causal():
    return create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 4, 4, device="cpu")


# name: (how to make one, how to get its floating tensors and its integer ones)
OBJECTS = {
    "PyG": (graphs, lambda g: ([g.x, g.time], [g.edge_index, g.batch, g[1].edge_index])),
    "PyG hetero": (hetero, lambda g: ([g["user"].x], [g["user"].ids])),
    "ImageList": (lambda: ImageList(rows(1, 3, 4, 4), [(4, 4)]), lambda i: ([i.tensors], [])),
    "BlockMask": (causal, lambda mask: ([], [mask.kv_indices, mask.q_num_blocks])),
    "mmengine": (instances, lambda each: ([each.bboxes], [each.labels])),
    "mmengine nested": (
        lambda: BaseDataElement(gt=instances()),
        lambda sample: ([sample.gt.bboxes], [sample.gt.labels]),
    ),
    "the user's": (
        lambda: InPlace(InPlace()),
        lambda own: ([own.parts["x"], own.inner.parts["x"]], [own.parts["ids"]]),
    ),
}


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_is_moved_and_the_callers_stays(name, dtype):
    make, tensors = OBJECTS[name]
    original = make()
    (moved,) = move_to([original], "meta", dtype=dtype, non_blocking=True)
    assert type(moved) is type(original)
    for value, device, wanted in (moved, "meta", dtype), (original, "cpu", None):
        floats, integers = tensors(value)
        assert {tensor.device.type for tensor in floats + integers} == {device}
        assert all(tensor.dtype == (wanted or torch.float32) for tensor in floats)
        assert not any(tensor.is_floating_point() for tensor in integers)


class TestOwnTo:
    def test_inside_a_compiled_function(self):
        def place(batch):
            return move_to(batch, "meta", dtype=torch.float16)

        batch = {"x": torch.ones(1), "own": [InPlace()]}
        moved = torch.compile(place, backend="eager")(batch)
        for tensor in moved["x"], moved["own"][0].parts["x"]:
            assert (tensor.device.type, tensor.dtype) == ("meta", torch.float16)
        assert batch["own"][0].parts["x"].is_cpu
        torch.compiler.reset()
        with pytest.raises(TorchDynamoException):
            torch.compile(place, backend="eager", fullgraph=True)(batch)

    def test_keep_dtype_names_what_is_inside(self):
        moved = move_to({"g": graphs()}, "cpu", dtype=torch.float16, keep_dtype="*.time")["g"]
        assert (moved.x.dtype, moved.time.dtype) == (torch.float16, torch.float32)

    def test_a_record_is_moved_by_its_own_method(self):
        @dataclasses.dataclass
        class Padded:
            x: torch.Tensor
            lengths: torch.Tensor
            was_blocking: bool = True

            def to(self, device, non_blocking=False):
                self.x, self.was_blocking = self.x.to(device), not non_blocking
                return self

        data = Padded(rows(1), rows(1))
        moved = move_to(data, "meta", non_blocking=True)
        assert (moved.x.is_meta, moved.lengths.is_meta, moved.was_blocking) == (True, False, False)
        assert (data.x.is_meta, data.was_blocking) == (False, True)

    @pytest.mark.parametrize(
        "method",
        [lambda self, device: move_to(self, device), lambda self, device, dtype: None],
        ids=["calls move_to", "needs more"],
    )
    def test_a_method_that_cannot_do_the_work(self, method):
        cls = dataclasses.make_dataclass("Record", ["x"], namespace={"to": method})
        moved = move_to(cls(rows(1)), "meta", dtype=torch.float16)
        assert (moved.x.is_meta, moved.x.dtype) == (True, torch.float16)

    def test_objects_that_point_at_each_other(self):
        child = InPlace()
        child.parent = parent = InPlace(child)
        moved = move_to(parent, "meta", dtype=torch.float16)
        assert (moved.inner.parent is moved, child.parts["x"].is_meta) == (True, False)

    def test_a_cast_alone_moves_nothing(self):
        record = InPlace()
        record.parts["y"] = rows(1, device="meta")
        parts = Out(record).to(torch.float16).sample.parts
        assert [(t.device.type, t.dtype) for t in parts.values()] == [
            ("cpu", torch.float16),
            ("cpu", torch.int64),
            ("meta", torch.float16),
        ]

    def test_what_is_left_alone(self):
        class Length:
            def to(self, unit):
                return unit.lower()

        others = [Length(), nn.Linear(1, 1), InPlace]
        assert move_to([*others, rows(1)], "meta")[:-1] == others
        assert others[1].weight.is_cpu

    def test_an_error_in_the_method_is_not_hidden(self):
        with pytest.raises(AttributeError, match="'str' object has no attribute 'to'"):
            move_to(InPlace("text"), "meta")

    def test_keep_dtype_names_what_is_inside_an_object_that_moves_itself(self):
        data = {"gt": InstanceData(bboxes=rows(2, 4), scores=rows(2))}
        moved = move_to(data, "cpu", dtype=torch.float16, keep_dtype="*.bboxes")["gt"]
        assert (moved.bboxes.dtype, moved.scores.dtype) == (torch.float32, torch.float16)


def molecule(i):
    edges = torch.tensor([[0] * i, [1] * i], dtype=torch.int64)
    return Data(x=rows(i + 2, 1) * i, edge_index=edges, y=torch.tensor([torch.nan]), name=f"g{i}")


def shop(i):
    graph = HeteroData()
    graph["user"].x, graph["item"].x = rows(i + 1, 1) * i, rows(2, 1)
    graph["user", "buys", "item"].edge_index = torch.tensor([[i], [1]])
    return graph


class TestGraphs:
    @pytest.mark.parametrize("follow", [None, ["x"]])
    @pytest.mark.parametrize("make", [molecule, shop])
    def test_a_batch_is_cut_and_joined_by_graph(self, make, follow, process_group):
        def batch(*ids):
            graphs = Batch.from_data_list([make(i) for i in ids], follow_batch=follow)
            return {"id": torch.tensor(ids), "graphs": graphs}

        whole = batch(0, 1, 2)
        for result, expected in [
            (split(whole, 2)[1], batch(2)),
            (take(whole, [2, 0]), batch(2, 0)),
            (concatenate([batch(0), batch(1, 2)]), whole),
            (gather(batch(2, 0, 1, 0), index="id"), whole),
        ]:
            assert type(result["graphs"]) is type(expected["graphs"])
            assert repr(result["graphs"].to_dict()) == repr(expected["graphs"].to_dict())

    def test_map_tensors_reaches_a_graph(self):
        graph = molecule(1)
        assert (map_tensors(torch.neg, graph).x.sum(), graph.x.sum()) == (-3, 3)
        assert list(dict(named_tensors(shop(0)))) == [
            "user.x",
            "item.x",
            "user.buys.item.edge_index",
        ]

    def test_what_is_refused_and_the_advice(self):
        samples = [molecule(1), molecule(2)]
        assert "keep the graphs in a list" in refusal(split, {"g": samples[0]}, 1)
        assert take({"y": rows(2), "g": samples}, [1])["g"][0] is samples[1]
        grown, shrunk = Batch.from_data_list(samples), Batch.from_data_list(samples)
        assert "at least one sample" in refusal(take, grown, [])
        grown.pred, shrunk.edge_index = torch.arange(2), shrunk.edge_index[:, 1:]
        for changed in grown, shrunk:
            assert "fields of their own" in refusal(split, changed, 1)
        part = take({"g": Batch.from_data_list(samples), "pred": grown.pred}, [1])
        assert (part["g"].name, part["pred"]) == (["g2"], 1)


class TestRecords:
    def test_validators_and_converters_do_not_run_again(self):
        @attrs.define
        class Doubled:
            x: torch.Tensor = attrs.field(converter=lambda x: x * 2)

        class Checked(Pydantic):
            doubled = pydantic.field_validator("x")(lambda x: x * 2)

        assert [r.x for r in map_tensors(torch.neg, [Doubled(rows(1)), Checked(x=rows(1))])] == [
            -2
        ] * 2

    def test_pydantics_extra_and_private_values(self):
        class Private(Pydantic):
            _mask: torch.Tensor = None

        data = Private(x=rows(3), file=list("abc"))
        data._mask = torch.arange(3)
        assert list(dict(named_tensors(data))) == ["_mask", "x"]
        picked = take(data, [2])
        assert (picked.model_dump()["file"], picked._mask.tolist()) == (["c"], [2])
        assert picked.model_fields_set == data.model_fields_set
        assert picked.model_fields_set is not data.model_fields_set

    def test_a_class_that_is_registered_late_and_without_keys(self):
        class Box:
            def __init__(self, x):
                self.x = x

        box = Box(rows(1))
        assert move_to(box, "meta") is box
        pytree.register_pytree_node(Box, lambda b: ([b.x], None), lambda values, _: Box(*values))
        assert (move_to(box, "meta").x.is_meta, list(dict(named_tensors(box)))) == (True, ["0"])

    def test_a_registered_classs_context_has_to_be_equal(self):
        assert concatenate([Registered(rows(1), "cm")] * 2).unit == "cm"
        with pytest.raises(ValueError, match="pytree_context is 'cm' in batch 1"):
            concatenate([Registered(rows(1)), Registered(rows(1), "cm")])

    @pytest.mark.parametrize("name", ["attrs", "pydantic", "pytree"])
    def test_a_record_stays_the_same_object_where_its_owner_may_count_on_that(self, name):
        record = RECORDS[name](rows(1))
        assert move_to(record, "cpu") is record
        assert _tensors.map_arguments(torch.neg, [record, rows(1)])[0] is record
        assert _tensors.find_tensors(record) == []


def boxes(count, canvas=(8, 10)):
    corners = torch.arange(count * 4.0).view(count, 4) % 8
    return tv_tensors.BoundingBoxes(corners, format="XYWH", canvas_size=canvas)


class TestTorchvision:
    def test_every_call_keeps_class_and_attributes(self):
        data = {
            "image": tv_tensors.Image(torch.rand(2, 3, 8, 10)),
            "mask": tv_tensors.Mask(torch.rand(2, 8, 10) > 0.5),
            "boxes": boxes(2),
        }
        flip = v2.RandomHorizontalFlip(1)
        for result in (
            concatenate(split(data, 1)),
            take(data, [0, 1]),
            gather(data),
            move_to(data, "cpu", dtype=torch.float64),
        ):
            assert list(map(type, result.values())) == list(map(type, data.values()))
            torch.testing.assert_close(flip(result), flip(data), check_dtype=False)

    def test_boxes_of_different_canvases_or_formats_are_refused(self):
        corners = v2.ConvertBoundingBoxFormat("XYXY")
        for odd, key in (boxes(2, (9, 9)), "canvas_size"), (corners(boxes(2)), "format"):
            assert f"whose {key} is" in refusal(concatenate, [boxes(1), odd])
            listed = concatenate([[boxes(1)], [odd]], per_sample="")
            assert listed[1] is odd
        joined = concatenate(map(corners, [boxes(1), corners(boxes(2))]))
        assert torch.equal(joined[1:], corners(boxes(2)))
        assert "type Tensor in batch 1" in refusal(concatenate, [boxes(1), rows(1, 4)])

    def test_an_image_list_is_cut_and_joined(self):
        first, second = split(ImageList(torch.rand(2, 3, 4, 4), [(4, 3), (2, 4)]), 1)
        assert concatenate([second, first]).image_sizes == [(2, 4), (4, 3)]
