"""Training checkpoints that hold other objects beside the weights."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import pathlib
import pickle
import random
import sys
import warnings
import zoneinfo
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from monai.data import MetaTensor
from omegaconf import OmegaConf
from torch import nn
from torch.serialization import get_safe_globals, safe_globals

from modelkit import LoadReport, load_state_dict, state_dict
from tests.checkpoint.models import Counter, Model, assert_same, linears, refused
from tests.marks import mostly_slow


@dataclasses.dataclass
class Settings:
    rate: float = 0.1

    class Inner:
        pass


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = torch.ones(1)


class Colour(enum.Enum):
    RED = 1


class History(list):
    pass


class Tagged(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")
CONFIG = {"opt": {"lr": 1, "betas": [0.9, 0.99]}, "name": "???", "home": "${nowhere}"}
OBJECTS = {
    "numpy scalar": lambda: np.float64(0.9),
    "numpy array": lambda: np.arange(6).reshape(2, 3),
    "numpy state": np.random.get_state,
    "numpy generator": np.random.default_rng,
    "python state": random.getstate,
    "namespace": lambda: argparse.Namespace(lr=1, out=pathlib.Path("runs")),
    "omegaconf": lambda: OmegaConf.create(CONFIG),
    "dataclass": Settings,
    "class": lambda: Settings,
    "nested class": Settings.Inner,
    "slots": Slotted,
    "enum keys": lambda: {Colour.RED: {Colour.RED}, np.int64(1): 2},
    "namedtuple": lambda: Point(1, torch.ones(1)),
    "defaultdict": lambda: collections.defaultdict(list, loss=[1.0], dice=[0.5]),
    "attribute dict": lambda: AttributeDict(lr=1),
    "deque": lambda: collections.deque([1, 2], maxlen=3),
    "list subclass": lambda: History([1]),
    "time": lambda: datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
    "frozenset": lambda: frozenset({1}),
    "module": lambda: nn.Sequential(nn.Linear(1, 1)),
    "optimiser": lambda: torch.optim.Adam([nn.Parameter(torch.ones(1))]),
    "tensor subclass": lambda: torch.ones(2).as_subclass(Tagged),
    "MetaTensor": lambda: MetaTensor(torch.ones(2), meta={"shape": np.ones(2)}),
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", mostly_slow([*OBJECTS, "all"], "all"))
def test_the_weights_load_and_the_rest_is_left_out(name, is_zip, tmp_path):
    trained, kinds = Model(), OBJECTS if is_zip else {**OBJECTS, "module": dict}
    other = [make() for key, make in kinds.items() if name in (key, "all")]
    checkpoint = {"before": other[0], "model": trained.state_dict(), "after": other}
    torch.save(checkpoint, path := tmp_path / "last.pt", _use_new_zipfile_serialization=is_zip)
    allowed = set(get_safe_globals())
    for source in path, checkpoint:
        model = Model()
        assert load_state_dict(model, source) == LoadReport()
        assert_same(model.state_dict(), trained.state_dict())
    assert set(get_safe_globals()) == allowed


def test_another_thread_sees_torch_as_it_was(tmp_path):
    class Pauses:
        """Stands in the file. While it is being unpickled, another thread loads."""

        def __init__(self):
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(torch.load, tmp_path / "other.pt").exception())
            seen.append(set(get_safe_globals()) == allowed and warnings.filters == filters)

    seen, source, marker = [], linears("a").state_dict(), Calls(History, ())
    torch.save(Settings(), tmp_path / "other.pt")
    torch.save({"model": source, "settings": Settings(), "last": marker}, tmp_path / "a.pt")
    with safe_globals([(Pauses, f"{__name__}.History")]):
        allowed, filters = set(get_safe_globals()), [*warnings.filters]
        load_state_dict(model := linears("a"), tmp_path / "a.pt")
    assert [type(seen[0]), *seen[1:]] == [pickle.UnpicklingError, True]
    assert_same(model.state_dict(), source)


def test_weights_in_a_subclass_of_dict(tmp_path):
    source = linears("a").state_dict()
    torch.save(AttributeDict(model=collections.defaultdict(int, source)), path := tmp_path / "a.pt")
    load_state_dict(model := linears("a"), path)
    assert_same(model.state_dict(), source)


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_that_the_file_names_is_called(tmp_path):
    marker, source = tmp_path / "ran", linears("a").state_dict()
    torch.save({"model": source, "x": Calls(open, (str(marker), "w"))}, path := tmp_path / "a.pt")
    load_state_dict(model := linears("a"), path)
    assert_same(model.state_dict(), source)
    assert not marker.exists()
    torch.load(path, weights_only=False)["x"].close()
    assert marker.exists()


def test_a_name_that_torch_blocks_is_not_called_either(tmp_path):
    marker, source = tmp_path / "ran", linears("a").state_dict()
    torch.save({"model": source, "x": Calls(os.makedirs, (str(marker),))}, tmp_path / "a.pt")
    with refused(model := linears("a"), "os.makedirs, which could run code") as caught:
        load_state_dict(model, tmp_path / "a.pt")
    assert "weights_only" not in str(caught.value)
    assert not marker.exists()


def test_nothing_that_the_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("class Settings: pass")
    monkeypatch.syspath_prepend(tmp_path)
    settings = __import__("own_settings").Settings()
    torch.save({"model": (source := linears("a").state_dict()), "s": settings}, tmp_path / "a.pt")
    del sys.modules["own_settings"]
    load_state_dict(model := linears("a"), tmp_path / "a.pt")
    assert_same(model.state_dict(), source)
    assert "own_settings" not in sys.modules


@pytest.mark.parametrize("half_done", [[np.dtype], [np.float64(1).__reduce__()[0]]])
def test_an_allowlist_that_the_user_has_half_filled(half_done, tmp_path):
    source = linears("a").state_dict()
    torch.save({"model": source, "best": np.float64(0.9)}, path := tmp_path / "a.pt")
    with safe_globals(half_done):
        allowed = set(get_safe_globals())
        load_state_dict(model := linears("a"), path)
        assert set(get_safe_globals()) == allowed
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("state", "cls"),
    [
        (Settings(3), Settings),
        ({"deep": [(Settings(3),)]}, Settings),
        ({Colour.RED: 1}, Colour),
        ({"kind": Settings}, Settings),
    ],
)
def test_extra_state_that_was_left_out_and_the_advice(state, cls, strict, tmp_path):
    trained, model = (nn.Sequential(nn.Linear(1, 1), Counter()) for _ in range(2))
    trained[1].seen = state
    torch.save(trained.state_dict(), path := tmp_path / "a.pt")
    with refused(model, rf"(?s)1\._extra_state needs a .*{cls.__name__}.*safe_globals"):
        load_state_dict(model, path, strict=strict)
    with safe_globals([cls]):
        load_state_dict(model, path, strict=strict)
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("name", ["defaultdict", "deque", "numpy array", "tensor subclass"])
def test_a_stand_in_never_reaches_the_model(name, tmp_path, request):
    # Importing PyG puts defaultdict on torch's allowlist.
    request.addfinalizer(
        functools.partial(torch.serialization.add_safe_globals, get_safe_globals())
    )
    torch.serialization.clear_safe_globals()
    for model, key in (Counter(), "_extra_state"), (nn.Linear(2, 1, bias=False), "weight"):
        torch.save({key: OBJECTS[name]()}, path := tmp_path / "a.pt")
        with refused(model, "which was left out"):
            load_state_dict(model, path)


def test_a_pickled_module_in_the_old_format_and_the_advice(tmp_path):
    trained, path = linears("a"), tmp_path / "a.pt"
    checkpoint = {"model": trained.state_dict(), "loss": nn.MSELoss()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    with refused(model := linears("a"), "pickled module in the format from before.*weights alone"):
        load_state_dict(model, path)
    torch.save(state_dict(trained), path)
    load_state_dict(model, path)
    assert_same(model.state_dict(), trained.state_dict())


def test_the_error_says_that_a_pickled_model_was_left_out(tmp_path):
    torch.save({"model": nn.Linear(2, 2)}, path := tmp_path / "a.pt")
    with refused(model := nn.Linear(2, 2), r"model, a torch\.nn\..*Linear that was left out"):
        load_state_dict(model, path)
