"""`==` and `repr`, for every kind of value."""

import copy
import pprint
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.models.unets.unet_2d import UNet2DOutput
from monai.data import MetaTensor
from PIL import Image
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.samples import Optionals, Out, Rich

Point = namedtuple("Point", "x")


@dataclass
class Box:
    x: object


def full(value):
    return torch.full((2, 3), float(value))


MAKERS = {
    "tensor": full,
    "bfloat16": lambda n: full(n).bfloat16(),
    "float8": lambda n: full(n).to(torch.float8_e4m3fn),
    "sparse": lambda n: full(n).to_sparse(),
    "jagged": lambda n: torch.nested.nested_tensor([full(0), full(n)[:1]], layout=torch.jagged),
    "quantised": lambda n: torch.quantize_per_tensor(full(n), 1.0, 0, torch.qint8),
    "MetaTensor": lambda n: MetaTensor(full(n)),
    "array": lambda n: np.array([[0, n]]),
    "ragged array": lambda n: np.array([np.zeros(3), np.full(2, n)], dtype=object),
    "namespace": lambda n: SimpleNamespace(x=full(n)),
    "numpy scalar": np.float32,
    "image": lambda n: Image.new("L", (2, 2), n),
    "string": str,
    "list": lambda n: [full(0), full(n)],
    "deque": lambda n: deque([full(n)]),
    "named tuple": lambda n: Point(full(n)),
    "dict": lambda n: {"a": (full(n),)},
    "dataclass": lambda n: Box(full(n)),
    "output": lambda n: Out(full(n)),
    "diffusers output": lambda n: UNet2DOutput(full(n)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equality_is_by_value_and_gives_a_bool(make):
    one, same, other = (Out(sample=make(n)) for n in (1, 1, 2))
    assert (one == same) is True
    assert (one != same) is False
    assert (one == other) is False
    assert (one != other) is True


@pytest.mark.parametrize("name", MAKERS)
def test_any_two_kinds_can_be_compared(name):
    for make in MAKERS.values():
        assert (Out(sample=MAKERS[name](1)) == Out(sample=make(2))) is False


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(1), torch.ones(2)),
        (torch.ones(1), None),
        (torch.ones(1), np.ones(1)),
        (torch.tensor([257]), torch.tensor([256.0]).bfloat16()),
        (torch.tensor([70000]), torch.tensor([torch.inf]).half()),
        (torch.tensor([2**53 + 1]), torch.tensor([2.0**53]).double()),
        (torch.tensor([-1]), torch.tensor([2**16 - 1], dtype=torch.uint16)),
        (np.ones(1), np.ones(2)),
        (np.ones(2), 1),
        (np.float32(1), [1, 1]),
        ([1], (1,)),
        ([1], [1, 1]),
        ({"a": 1}, {"b": 1}),
        (torch.ones(1, device="meta"), torch.ones(1, device="meta")),
    ],
)
def test_nothing_is_broadcast_rounded_or_assumed(a, b):
    assert Out(sample=a) != Out(sample=b)
    assert Out(sample=b) != Out(sample=a)


def test_dtype_does_not_matter():
    assert Out(full(1)) == Out(full(1).double()) == Out(full(1).long())


@pytest.mark.cuda
def test_device_does_not_matter():
    assert Out(full(1)) == Out(full(1).cuda()) != Out(full(2))


def test_nan_equals_only_itself():
    out = Out(full("nan"))
    assert Out(dict(out)) == out
    assert copy.deepcopy(out) != out


def test_equality_with_other_types():
    class Twin(Out):
        pass

    assert Out(full(1)) == {"sample": full(1)}
    assert {"sample": full(1)} == Out(full(1))
    assert Out(full(1)) != {"sample": full(2)}
    assert Out(1) != Twin(1)
    assert Out(1) != Out(1, loss=2)
    assert Out(1) != (1,)


SHOWN = "Tensor(shape=(2, 3), dtype=float32, device=cpu)"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (full(7), SHOWN),
        (MetaTensor(full(7)), f"Meta{SHOWN}"),
        (
            torch.ones((), dtype=torch.int8, device="meta"),
            "Tensor(shape=(), dtype=int8, device=meta)",
        ),
        (np.ones((2, 1), "uint8"), "ndarray(shape=(2, 1), dtype=uint8)"),
        ({"a": [(full(7),), (1, "b")]}, f"{{'a': [({SHOWN},), (1, 'b')]}}"),
        (OrderedDict(a=full(7)), f"OrderedDict({{'a': {SHOWN}}})"),
        (Point(full(7)), f"Point(x={SHOWN})"),
        (Box(full(7)), f"Box(x={SHOWN})"),
        (Out(full(7)), f"Out(sample={SHOWN})"),
        (UNet2DOutput(full(7)), f"UNet2DOutput(sample={SHOWN})"),
        (torch.Size([2]), "Size([2])"),
        (Out, repr(Out)),
        (
            torch.nn.UninitializedParameter(),
            "UninitializedParameter(shape=unknown, dtype=float32, device=cpu)",
        ),
    ],
)
def test_repr_describes_tensors_at_any_depth(value, text):
    out = Out(sample=value)
    assert repr(out) == str(out) == pprint.pformat(out, width=20) == f"Out(sample={text})"


def test_repr_shows_the_keys_and_ends_on_a_cycle():
    assert repr(Rich(None, 2)) == "Rich(sample=None, hidden=2, extras={}, scale=1)"
    out = Optionals()
    out.b = [out]
    assert repr(out) == "Optionals(b=[...])"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (torch.tensor(0.25, requires_grad=True) * 1, "Tensor(0.25, dtype=float32"),
        (torch.tensor(1e-7 / 3), "Tensor(3.3333e-08, dtype=float32"),
        (torch.tensor(torch.nan).bfloat16(), "Tensor(nan, dtype=bfloat16"),
        (torch.tensor(1234567), "Tensor(1234567, dtype=int64"),
        (torch.tensor(True), "Tensor(True, dtype=bool"),
        (torch.tensor(1j), "Tensor(0+1j, dtype=complex64"),
        (torch.nn.Parameter(torch.tensor(2.0)), "Parameter(2, dtype=float32"),
        (torch.empty((), dtype=torch.bits8), "Tensor(shape=(), dtype=bits8"),
        (torch.ones(1), "Tensor(shape=(1,), dtype=float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_repr_shows_a_scalars_value(value, text):
    assert repr(Out([value])) == f"Out(sample=[{text}, device=cpu)])"


class Doubles(torch.nn.Module):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def forward(self, x):
        self.look(x * 2)
        return x * 2


TRACERS = {
    "meta": lambda model, x: model(x.to("meta")),
    "fake": lambda model, x: model(FakeTensorMode().from_tensor(x)),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False),
    "jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "vmap": lambda model, x: torch.vmap(model)(x[None]),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_repr_reads_no_value_from_a_traced_tensor(trace, monkeypatch):
    texts = []
    monkeypatch.setattr(torch.Tensor, "item", lambda _: pytest.fail("A value was read."))
    trace(Doubles(lambda loss: texts.append(repr(Out(loss)))), torch.tensor(1.0))
    assert "(shape=(), dtype=float32" in texts[0]
