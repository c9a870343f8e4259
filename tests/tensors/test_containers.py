"""Containers with machinery of their own, shared tensors, depth, and names."""

import enum
import functools
import pickle
import re
from collections import ChainMap, UserDict, UserList
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorClass, TensorDict, lazy_stack
from torch import Tensor
from transformers import BatchEncoding, BatchFeature

from modelkit import concatenate, map_tensors, move_to, named_tensors, split
from modelkit._tensors import find_tensors
from tests.samples import Out, Rich
from tests.tensors.test_map_and_move import CONTAINERS, Point, ReadOnly


def names(data):
    return [name for name, _ in named_tensors(data)]


def nest(wrap, depth, inner):
    return functools.reduce(lambda value, _: wrap(value), range(depth), inner)


class TestNames:
    def test_order_and_spelling(self):
        x = [torch.ones(1) * i for i in range(7)]
        extras = {"logits": x[2], "best": torch.return_types.max((x[3], x[4])), 5: Point(x[5], "")}
        data = Rich(x[0], (None, x[1]), extras=extras, scale=BatchEncoding({"ids": x[6]}))
        assert dict(named_tensors(data)) == {
            "sample": 0,
            "hidden.1": 1,
            "extras.logits": 2,
            "extras.best.values": 3,
            "extras.best.indices": 4,
            "extras.5.x": 5,
            "scale.ids": 6,
        }
        visited = []
        map_tensors(visited.append, data)
        assert visited == [tensor for _, tensor in named_tensors(data)] == x

    @pytest.mark.parametrize("name", CONTAINERS)
    def test_no_name_shows_a_containers_storage(self, name):
        x = torch.ones(1)
        ((found, tensor),) = named_tensors({"a": CONTAINERS[name][0](x)})
        assert tensor is x
        assert found in ("a.0", "a.x", "a.sample", "a.logits", "a.values")

    def test_odd_keys_give_distinct_names_of_plain_characters(self):
        Key = enum.Enum("Key", {"PRED": "pred"}, type=str)
        Stage = enum.Enum("Stage", ["FIT"])
        x = torch.ones(1)
        data = {Key.PRED: x, Stage.FIT: x, ("iou", 0.5): x, "a.b": x, "a": {"b": x}, "a.b_2": x}
        assert names(data) == ["pred", "FIT", "iou.0.5", "a.b", "a.b_3", "a.b_2"]
        assert re.fullmatch(r"[\w.]+", names({range(2): x})[0])
        assert names(x) == ["tensor"]


@pytest.mark.parametrize("name", [name for name in CONTAINERS if "set" not in name])
def test_all_five_calls_reach_the_same_tensors_and_keep_the_type(name):
    make, *getters = CONTAINERS[name]
    x = torch.arange(5.0)
    data = make(x)
    parts = split(data, 2, dims={"": 0})
    joined = concatenate(parts, dims={"": 0})
    assert {type(part) for part in [*parts, joined]} == {type(data)}
    for get in getters:
        assert [get(part).tolist() for part in parts] == [[0, 1], [2, 3], [4]]
        assert torch.equal(get(joined), x)


class Counting(Mapping):
    reads = 0

    def __init__(self, values):
        self._values = values

    def __getitem__(self, key):
        Counting.reads += 1
        return self._values[key]

    def __iter__(self):
        return iter(self._values)

    def __len__(self):
        return len(self._values)


class TestMappings:
    def test_each_level_of_a_nest_without_tensors_is_read_once(self):
        class Counted(UserDict):
            __getitem__ = Counting.__getitem__
            _values = property(lambda self: self.data)

        for cls in Counted, Counting:
            data, Counting.reads = nest(lambda inner, cls=cls: cls({"a": inner}), 12, 0), 0
            assert map_tensors(torch.neg, data) is data
            assert Counting.reads == 12
        # With a time that doubles at each level, this would never end.
        for cls in UserDict, ChainMap, MappingProxyType, BatchFeature:
            data = nest(lambda inner, cls=cls: cls({"a": inner}), 100, 0)
            assert move_to(data, "cpu") is data

    def test_a_config_is_passed_on_and_not_resolved(self):
        def config():
            return OmegaConf.create({"opt": {"lr": 1}, "seed": "???", "dir": "${absent}", "l": [1]})

        cfg, x = config(), torch.ones(2)
        moved = move_to({"x": x, "cfg": cfg, "opt": cfg.opt}, "meta")
        assert (moved["x"].is_meta, moved["cfg"] is cfg, moved["opt"] is cfg.opt) == (True,) * 3
        assert concatenate({"x": x, "cfg": config()} for _ in range(2))["cfg"].opt.lr == 1
        assert split({"x": x, "cfg": cfg}, 1)[1]["cfg"] is cfg

    def test_any_mappings_private_link_to_its_parent_is_not_followed(self):
        child = UserDict(x=torch.ones(1))
        child._parent = UserDict(child=child)
        assert move_to(child, "meta")["x"].is_meta
        assert move_to(child._parent, "meta")["child"]["x"].is_meta

    def test_a_write_to_the_result_does_not_reach_the_input(self):
        class Ordered(UserDict):
            def __setitem__(self, key, value):
                self.__dict__.setdefault("_order", []).append(key)
                self.data[key] = value

        x = torch.ones(1)
        feature = BatchFeature({"size": 3})
        feature.mask = x
        ordered = Ordered(x=x)
        for data in ChainMap({}, {"x": x}), ChainMap({"x": x}, {"y": 1}), feature, ordered:
            before = [dict(layer) for layer in getattr(data, "maps", [data])]
            result = map_tensors(torch.neg, data)
            for layer in getattr(result, "maps", [result]):
                layer["new"] = 1
            assert [dict(layer) for layer in getattr(data, "maps", [data])] == before
        assert ordered._order == ["x"]
        items = UserList([1])
        items.mask = x
        map_tensors(torch.neg, items).append(2)
        assert items == [1]

    def test_a_chain_keeps_its_maps_and_what_they_hide(self):
        one = torch.ones(())
        chain = ChainMap({"x": one}, UserDict(x=one * 2, y=one * 3))
        assert names(chain) == ["x", "y", "maps.1.x"]
        result = map_tensors(torch.neg, chain)
        assert result.maps == [{"x": -1}, {"x": -2, "y": -3}]
        assert type(result.maps[1]) is UserDict

    def test_a_computed_value_is_not_computed_again(self):
        class Halved(Counting):
            def __getitem__(self, key):
                return torch.as_tensor(super().__getitem__(key)) / 2

        from_numbers = Halved({"x": 8.0})
        with pytest.raises(TypeError, match=r"computes its values.*Pass dict\(mapping\)"):
            map_tensors(torch.neg, from_numbers)
        assert map_tensors(torch.neg, dict(from_numbers)) == {"x": -4}
        # What it computes from is a tensor, so that is what gets mapped.
        assert map_tensors(torch.neg, Halved({"x": torch.tensor(8.0)}))["x"] == -4
        assert map_tensors(torch.neg, Halved(UserDict(x=[torch.tensor(8.0)])))["x"] == -4
        assert map_tensors(torch.neg, ChainMap(Halved({"x": torch.tensor(8.0)})))["x"] == -4

    def test_a_mapping_that_only_converts_is_rebuilt(self):
        class Converting(Counting):
            def __getitem__(self, key):
                return torch.as_tensor(super().__getitem__(key))

        assert move_to(Converting({"x": [1.0]}), "meta")["x"].is_meta
        x = torch.ones(1)
        assert move_to(ReadOnly("name", MappingProxyType({"x": x})), "meta")["x"].is_meta


def tensordict(**options):
    values = {"x": torch.arange(8.0).view(4, 2), "inner": {"y": torch.arange(4)}, "of": "ct"}
    return TensorDict(values, [4], **options)


class Step(TensorClass):
    x: Tensor
    of: str


class TestTensorDict:
    def test_device_and_batch_size_follow_the_tensors(self):
        data = tensordict(device="cpu", names=["time"]).lock_()
        moved = move_to(data, "meta")
        assert [td.device.type for td in (moved, moved["inner"], data)] == ["meta", "meta", "cpu"]
        assert (moved.names, moved["of"]) == (["time"], "ct")
        assert move_to(tensordict(), "meta").device is None
        for fn, size in [
            (lambda t: t[:3], (3,)),
            (lambda t: t[0], ()),
            (lambda t: t[None], (1, 4)),
            (lambda t: t[..., None], (4,)),
            (lambda t: t.sum(), ()),
        ]:
            result = map_tensors(fn, data)
            assert (result.batch_size, result["inner"].batch_size, result["of"]) == (
                size,
                size,
                "ct",
            )
            assert torch.equal(result["x"], fn(data["x"]))
        assert names(data) == ["x", "inner.y"]

    def test_a_consolidated_one_pickles_its_new_values(self):
        data = tensordict().consolidate()
        loaded = pickle.loads(pickle.dumps(map_tensors(torch.neg, data)))
        assert (loaded.exclude("of") == -tensordict().exclude("of")).all()

    def test_a_function_may_return_no_tensor(self):
        assert list(map_tensors(lambda _: None, tensordict())["inner"].keys()) == []
        assert map_tensors(lambda t: str(t.dtype), tensordict())["x"] == "torch.float32"

    @pytest.mark.parametrize(
        "make",
        [
            tensordict,
            lambda: lazy_stack(tensordict().unbind(0)),
            lambda: Step(x=tensordict()["x"], of="ct", batch_size=[4]),
        ],
        ids=["plain", "lazy", "class"],
    )
    def test_every_call(self, make):
        data = make()
        parts = split(data, 3)
        assert [part.batch_size for part in parts] == [(3,), (1,)]
        for result in concatenate(parts), map_tensors(torch.neg, map_tensors(torch.neg, data)):
            assert (type(result), result.batch_size) == (type(data), (4,))
            assert torch.equal(result.get("x"), data.get("x"))
            assert result[3].to_dict()["of"] == "ct"

    def test_a_lazy_stack_of_another_dtype(self):
        stacks = [lazy_stack([TensorDict(x=x)]) for x in (torch.ones(1), torch.ones(1).half())]
        with pytest.raises(ValueError, match=r"x: torch\.float16 on cpu'\] in batch 1"):
            concatenate(stacks)

    def test_strings_follow_their_samples(self):
        data = torch.stack([TensorDict(x=torch.ones(()), file=name) for name in "abc"])
        first, last = split(data, 2)
        assert list(concatenate([last, first])["file"]) == ["c", "a", "b"]


@pytest.mark.parametrize("compiled", [False, True])
def test_what_was_one_tensor_stays_one(compiled):
    def place(batch):
        return move_to(batch, "cpu", dtype=torch.float64)

    ids = torch.ones(2)
    place = torch.compile(place, fullgraph=True, backend="eager") if compiled else place
    moved = place({"input_ids": ids, "labels": [ids], "other": ids + 1})
    assert moved["input_ids"] is moved["labels"][0]
    assert (moved["input_ids"].dtype, moved["other"].tolist()) == (torch.float64, [2, 2])


def test_find_tensors_compiles():
    def total(data):
        return sum(find_tensors(data))

    x = torch.ones(1)
    assert torch.compile(total, fullgraph=True, backend="eager")({"a": [x, x.shape], "b": x}) == 2


CALLS = {
    "map_tensors": lambda data: map_tensors(torch.neg, data),
    "move_to": lambda data: move_to(data, "meta"),
    "named_tensors": lambda data: dict(named_tensors(data)),
    "concatenate": lambda data: concatenate([data, data], dims={"": 0}),
    "split": lambda data: split(data, 2, dims={"": 0})[0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
class TestLimits:
    @pytest.mark.parametrize(
        "wrap", [lambda v: [v], lambda v: UserDict(a=v), lambda v: Out(sample=v)]
    )
    def test_depth(self, call, wrap):
        assert len(find_tensors(call(nest(wrap, 350, torch.ones(2))))) == 1
        for depth in 351, 4000:
            with pytest.raises(ValueError, match="nested more than 350 containers deep"):
                call(nest(wrap, depth, torch.ones(2)))

    def test_a_container_inside_itself(self, call):
        loop = {"x": torch.ones(2)}
        loop["again"] = (loop,)
        with pytest.raises(ValueError, match="in the data contains itself"):
            call(loop)
