"""gather on three gloo processes, in a group of one, and without a group."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor, list_data_collate
from torchvision import tv_tensors

from modelkit import gather, named_tensors
from modelkit._tensors.exchange import backend_device
from tests.samples import Out
from tests.tensors.helpers import assert_same, rows
from tests.tensors.ranks import CHECKS
from tests.tensors.test_containers import tensordict
from tests.tensors.test_distributions import DISTRIBUTIONS, parameters
from tests.tensors.test_map_and_move import CONTAINERS
from tests.tensors.test_transformers import KEY, ids, tiny
from tests.two_ranks import run_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks("tests.tensors.ranks", tmp_path_factory.mktemp("ranks"), 3)


@pytest.mark.parametrize("name", CHECKS)
def test_three_ranks(ranks, name):
    for outcomes in ranks:
        assert outcomes[name] == "passed", outcomes[name]


@pytest.fixture(params=["no group", "one rank"])
def _alone(request):
    if request.param == "one rank":
        request.getfixturevalue("process_group")


@pytest.mark.usefixtures("_alone")
class TestAlone:
    def test_the_result_is_detached_and_a_scalar_has_a_value_for_the_rank(self):
        x = rows(2, requires_grad=True)
        whole = gather(Out(x, x.sum()))
        assert_same(whole, Out(rows(2), torch.tensor([2.0])))
        assert not whole.sample.requires_grad
        whole.sample.zero_()
        assert (x.sum(), gather(None)) == (2, None)

    def test_every_container_keeps_its_type(self):
        x = torch.tensor([0.0, 1, 0])
        for name, (make, *getters) in CONTAINERS.items():
            if "set" not in name:
                batch = {"id": [2, 1, 2], "data": (data := make(x))}
                whole = gather(batch, index="id", dims={"data": 0})["data"]
                assert type(whole) is type(data)
                assert [get(whole).tolist() for get in getters] == [[1, 0]] * len(getters)

    def test_other_libraries_objects(self):
        others = [make(parameters()) for make in DISTRIBUTIONS.values()]
        for data in *others, tensordict(), tiny("mistral")(ids())[KEY]:
            whole = gather(data)
            assert type(whole) is type(data)
            for (_, new), (_, old) in zip(named_tensors(whole), named_tensors(data), strict=True):
                assert not new.requires_grad
                assert torch.equal(*torch.broadcast_tensors(new, old))

    def test_tensor_subclasses(self):
        scans = [MetaTensor(rows(1, 2) * ord(name), meta={"name": name}) for name in "bab"]
        boxes = tv_tensors.BoundingBoxes(rows(3, 4), format="XYWH", canvas_size=(3, 3))
        data = {"id": np.array([[1], [0], [1]]), "image": list_data_collate(scans), "boxes": boxes}
        whole = gather(data, index="id")
        assert (whole["image"].meta["name"], len(whole["image"].affine)) == (["a", "b"], 2)
        assert (whole["boxes"].shape, whole["boxes"].canvas_size) == ((2, 4), (3, 3))

    def test_ids_that_are_not_unique(self):
        data = {"id": torch.tensor([0, 1, 0, 1]), "file": list("abcd")}
        with pytest.raises(ValueError, match=r"id is 0 .* differ in file.*an id that is unique"):
            gather(data, index="id")
        # One process has no sampler that pads, so even its last row has to be equal.
        with pytest.raises(ValueError, match="row 2 of rank 0"):
            gather({"file": list("abb"), "dice": torch.tensor([1, 2, 3])}, index="file")
        assert gather({"id": [1, 1], "dice": rows(2) * torch.nan}, index="id")["id"] == [1]
        assert gather({**data, "id": torch.arange(4)}, index="id")["file"] == data["file"]
        assert gather({**data, "file": list("abab")}, index="id")["file"] == ["a", "b"]

    def test_the_result_owns_its_memory(self):
        data = {"big": rows(1, 1000), "found": [{"boxes": rows(2, 4), "ids": rows(2).long()}]}
        whole = gather(data)
        torch.save(whole, io.BytesIO())
        for (_, new), (_, old) in zip(named_tensors(whole), named_tensors(data), strict=True):
            assert new.untyped_storage().nbytes() == new.nbytes
            assert new.data_ptr() != old.data_ptr()

    def test_ids_in_metadata(self):
        scans = [MetaTensor(rows(1, 2) * ord(name), meta={"name": name}) for name in "bab"]
        whole = gather({"image": list_data_collate(scans)}, index="image.meta.name")
        assert whole["image"].meta["name"] == ["a", "b"]

    def test_a_list_of_scalar_ids(self):
        data = {"id": list(torch.tensor([2, 1, 2])), "file": list("cbc")}
        assert gather(data, index="id", per_sample="id")["file"] == ["b", "c"]

    @pytest.mark.parametrize(
        ("index", "error", "message"),
        [
            ("ids", ValueError, "index='ids' matches no field.*Did you mean 'id'"),
            ("loss", ValueError, "matches no field with a value for each sample"),
            ("*", ValueError, "must name one field"),
            ("x", ValueError, "each row of x has more"),
            ("nan", ValueError, "one is NaN"),
            ("mixed", ValueError, "numbers or strings"),
            (torch.arange(2), TypeError, "must be the name of a field"),
        ],
    )
    def test_a_bad_index(self, index, error, message):
        data = {"id": rows(2), "x": rows(2, 2), "loss": rows(1)[0], "mixed": ["a", None]}
        with pytest.raises(error, match=message):
            gather({**data, "nan": rows(2) * torch.nan}, index=index)


def test_the_device_for_a_backend_without_a_cpu(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    current, of_data, bound = (torch.device(name) for name in ("cuda", "cuda:1", "cuda:2"))
    for of_group, devices, expected in [
        (bound, {"cuda": of_data}, bound),
        (None, {"cpu": torch.device("cpu"), "cuda": of_data}, of_data),
        (None, {"cpu": torch.device("cpu")}, current),
    ]:
        assert backend_device(SimpleNamespace(bound_device_id=of_group), devices) == expected


@pytest.mark.cuda
def test_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        data = {"id": torch.tensor([1, 0]), "x": torch.arange(2.0).cuda(), "file": ["b", "a"]}
        whole = gather(data, index="id")
    finally:
        dist.destroy_process_group()
    assert (whole["id"].is_cpu, whole["x"].is_cuda) == (True, True)
    assert (whole["x"].tolist(), whole["file"]) == ([1, 0], ["a", "b"])
