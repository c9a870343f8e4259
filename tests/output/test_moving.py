"""`to`, `cpu` and `detach`, the libraries that call them, and fields that take their names."""

import copy
import dataclasses
import pickle
from typing import Any

import pytest
import torch
from accelerate.utils import send_to_device
from lightning.fabric.utilities import move_data_to_device

from modelkit import ModelOutput, move_to
from tests.samples import Optionals, Out, assert_output, batch


class Noised(ModelOutput, keep_dtype="time"):
    sample: Any
    time: torch.Tensor
    labels: torch.Tensor
    name: str = "a"
    total: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.total = self.labels * 0.5


def noised(device="cpu", dtype=torch.float32):
    x, labels = batch().to(device, dtype), torch.arange(4, device=device)
    output = Noised(Out([x]), torch.tensor(999.5, device=device), labels)
    return output | {"total": output.total.to(dtype)}


@pytest.mark.parametrize(
    ("args", "kwargs", "device", "dtype"),
    [
        ((), {}, "cpu", torch.float32),
        (("meta",), {}, "meta", torch.float32),
        ((torch.half,), {}, "cpu", torch.half),
        ((torch.half, True), {}, "cpu", torch.half),
        ((torch.device("meta"), torch.half, True), {}, "meta", torch.half),
        ((torch.ones(1, device="meta").half(),), {}, "meta", torch.half),
        ((), {"dtype": torch.half}, "cpu", torch.half),
        ((), {"device": "meta", "non_blocking": True}, "meta", torch.float32),
    ],
)
def test_to_takes_what_a_module_takes(args, kwargs, device, dtype):
    weight = torch.nn.Linear(1, 1).to(*args, **kwargs).weight
    assert (weight.device.type, weight.dtype) == (device, dtype)
    output = noised()
    assert_output(output.to(*args, **kwargs), noised(device, dtype))
    assert_output(output, noised())


def test_a_cast_leaves_each_tensor_on_its_device_and_in_the_graph():
    x = batch().requires_grad_()
    cast = Out(x, x.to("meta")).to(torch.float64)
    assert (cast.sample.is_cpu, cast.loss.is_meta, cast.loss.dtype) == (True, True, torch.float64)
    cast.sample.sum().backward()
    assert x.grad.all()


def test_non_blocking_reaches_the_tensors(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *a, **k: calls.append([*a, *k.values()]) or x)
    Out(batch()).to("meta", non_blocking=True)
    Out(batch()).to(torch.half, True)
    Out(batch()).to("meta")
    assert [True in call for call in calls] == [True, True, False]


@pytest.mark.parametrize(
    ("args", "message"),
    [((torch.int64,), "floating"), ((torch.half, torch.half), "two dtypes"), ((1.5,), "device")],
)
def test_bad_arguments(args, message):
    with pytest.raises(TypeError, match=message):
        noised().to(*args)


def test_detach_and_cpu():
    x = batch().requires_grad_()
    output = Out(sample={"a": [Out(x)]})
    detached = output.detach().cpu().sample["a"][0].sample
    assert (detached.requires_grad, detached.data_ptr()) == (False, x.data_ptr())
    assert output.sample["a"][0].sample is x
    with pytest.raises(NotImplementedError, match="meta"):  # So it does copy to the CPU.
        noised("meta").cpu()


@pytest.mark.parametrize("method", [Out.to, Out.cpu, Out.detach])
@pytest.mark.parametrize("output", [Optionals(a="no tensor"), Out(batch())])
def test_the_result_is_new_even_if_nothing_changes(method, output):
    assert method(output) == output
    assert method(output) is not output


MOVERS = [send_to_device, move_data_to_device, move_to]


@pytest.mark.parametrize("move", MOVERS)
def test_libraries_move_every_field_and_run_no_post_init(move):
    class Doubled(ModelOutput):
        x: int

        def __post_init__(self):
            self.x *= 2

    moved = move({"batch": [noised(), Doubled(1)]}, "meta")["batch"]
    assert_output(moved[0], noised("meta"))
    assert moved[1].x == 2


@pytest.mark.parametrize("move", [*MOVERS, lambda output, device: output.to(device)])
def test_an_override_runs_once(move):
    class Counted(Out):
        moves: int = 0

        def to(self, device):
            return super().to(device) | {"moves": self.moves + 1}

    assert_output(move(Counted(batch()), "meta"), Counted(batch().to("meta"), moves=1))


def test_an_override_takes_the_place_of_accelerates_skip_keys():
    class Cached(Out):
        cache: Any = None

    class Staying(Cached):
        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs) | {"cache": self.cache}

    x = batch()
    assert send_to_device(Cached(x, cache=x), "meta", skip_keys="cache").cache.is_meta
    assert_output(send_to_device(Staying(x, cache=x), "meta"), Staying(x.to("meta"), cache=x))


class Edges(ModelOutput):
    to: torch.Tensor
    weights: torch.Tensor
    cpu: list = dataclasses.field(default_factory=list)
    detach: bool | None = None


@dataclasses.dataclass
class Decorated(ModelOutput):
    to: torch.Tensor
    weights: torch.Tensor
    cpu: list = dataclasses.field(default_factory=list)
    detach: bool | None = None


@dataclasses.dataclass
class Plain:
    to: torch.Tensor
    weights: torch.Tensor
    cpu: list = dataclasses.field(default_factory=list)
    detach: bool | None = None


class Mixed(ModelOutput, Plain):
    pass


class Inherited(Edges):
    to: torch.Tensor


@pytest.mark.parametrize("cls", [Edges, Decorated, Mixed, Inherited])
def test_a_field_may_take_a_methods_name(cls):
    x = batch()
    output = cls(x, -x)
    assert (output.to is x, output.cpu, output.detach) == (True, [], None)
    assert list(output) == ["to", "weights", "cpu"]
    with pytest.raises(TypeError, match="missing required field 'to'"):
        cls(weights=x)
    for duplicate in copy.copy(output), pickle.loads(pickle.dumps(output)), cls(dict(output)):
        assert_output(duplicate, output)
    for move in move_to, move_data_to_device, ModelOutput.to:
        assert_output(move(output, "meta"), cls(x.to("meta"), x.to("meta")))


def test_the_other_methods_work_beside_such_a_field():
    class Edge(ModelOutput):
        to: torch.Tensor

    output = Edge(batch().requires_grad_())
    assert not output.cpu().detach().to.requires_grad
    with pytest.raises(TypeError, match="not callable"):
        send_to_device(output, "cpu")
    compiled = torch.compile(lambda o: Edge(o.detach().to + 1), fullgraph=True, backend="eager")
    assert_output(compiled(output), Edge(batch() + 1))
