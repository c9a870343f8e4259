"""A `__post_init__` runs again when a library rebuilds an output, so it must be safe to repeat."""

from dataclasses import field
from typing import Any

import numpy as np
import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.distributions import Normal
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from modelkit import ModelOutput
from tests.samples import batch

REFUSAL = r"Out\.__post_init__ changes x each time.*accelerate.*field\(init=False\)"


def declare(step, runs=None):
    class Out(ModelOutput):
        x: Any = None
        other: Any = None

        def __post_init__(self):
            if runs is not None:
                runs.append(1)
            if self.x is not None:
                self.x = step(self.x)

    return Out


UNSAFE = {
    "doubled": (lambda x: x * 2, batch()),
    "in place": (lambda x: x.mul_(2), batch()),
    "zeros": (lambda x: x.mul_(2), torch.zeros(2)),
    "tiny": (lambda x: x * 2, batch() * 1e-9),
    "slightly": (lambda x: x * 1.01, batch()),
    "softmax": (lambda x: x.softmax(1), torch.zeros(4, 3)),
    "shape": (lambda x: x[None], batch()),
    "integers": (lambda x: x + 1, torch.tensor([100_000])),
    "integer zeros": (lambda x: x * 2, torch.zeros(2, dtype=torch.long)),
    "a count of zero": (lambda x: x * 2, 0),
    "mask": (lambda x: ~x, torch.zeros(2, dtype=torch.bool)),
    "number": (lambda x: x * 2, 0.0),
    "array": (lambda x: np.multiply(x, 2, out=x), np.ones(2)),
    "string": (lambda x: x + ".png", "a"),
    "appended": (lambda x: x.append(1) or x, []),
    "wrapped": (lambda x: [x], batch()),
    "in a dict": (lambda x: x.update(a=x["a"] * 2) or x, {"a": batch()}),
    "distribution": (lambda x: Normal(x.loc * 2, 1.0), Normal(batch(), 1.0)),
}


@pytest.mark.parametrize(("step", "value"), UNSAFE.values(), ids=UNSAFE)
def test_a_second_change_is_refused_and_changes_nothing(step, value):
    output = declare(step)(x=value)
    before = repr(output.x)
    for _ in range(2):
        with pytest.raises(TypeError, match=REFUSAL):
            convert_to_fp32(output)
    assert repr(output.x) == before


SAFE = {
    "cast": (lambda x: x.float(), batch().half()),
    "clamped labels": (lambda x: x.clamp(0, 3), torch.tensor([0, 9])),
    "indices": (lambda x: torch.arange(2)[x], torch.tensor([0, 1])),
    "converted": (torch.as_tensor, [1.0, 2.0]),
    "normalised": (normalize, batch(64)),
    "normalised in half": (normalize, batch(64).bfloat16()),
    "log_softmax": (lambda x: x.log_softmax(1), batch(64) * 9),
    "not finite": (lambda x: x.clone(), torch.tensor([torch.nan, torch.inf])),
    "array": (lambda x: x / x.sum(), np.linspace(0.1, 3, 77)),
    "distribution": (lambda x: Normal(x.loc, 1.0), Normal(batch(), 1.0)),
    "needs a gradient": (lambda x: x.retain_grad() or x, batch().requires_grad_()),
}


@pytest.mark.parametrize(("step", "value"), SAFE.values(), ids=SAFE)
def test_a_safe_one_is_tried_once(step, value):
    runs, state = [], torch.get_rng_state()
    cls = declare(step, runs)
    assert repr(cls({"x": value}).x) == repr(step(value))
    runs.clear()
    cls({"x": value})
    assert len(runs) == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "first",
    [{"other": 1}, {"x": None}, {"x": torch.ones(0)}, {"x": torch.ones(1, device="meta")}],
    ids=["absent", "None", "empty", "meta"],
)
def test_a_rebuild_that_shows_nothing_does_not_clear_the_class(first):
    cls = declare(lambda x: x * 2)
    cls(first)
    with pytest.raises(TypeError, match=REFUSAL):
        cls({"x": batch()})


@pytest.mark.parametrize("mask", [[1, 0], [1, 1], [0, 0]])
def test_multiplying_by_an_integer_mask_is_safe_to_repeat(mask):
    class Out(ModelOutput):
        x: torch.Tensor
        mask: torch.Tensor

        def __post_init__(self):
            self.x = self.x * self.mask

    assert convert_to_fp32(Out(torch.ones(2), torch.tensor(mask))).x.tolist() == mask


def test_a_subclass_has_its_own_trial():
    parent = declare(torch.abs)
    parent({"x": batch()})

    class Out(parent):
        def __post_init__(self):
            self.x = self.x * 2

    with pytest.raises(TypeError, match=REFUSAL):
        Out({"x": batch()})


def test_its_own_error_comes_through():
    with pytest.raises(IndexError):
        declare(lambda x: x[9])({"x": batch()})


def test_the_advice_gives_the_value_once():
    class Out(ModelOutput):
        x: torch.Tensor
        doubled: torch.Tensor = field(init=False)

        def __post_init__(self):
            self.doubled = self.x * 2

    output = convert_to_fp32(Out(torch.ones(1).half()))
    assert (output.x.item(), output.doubled.item(), output.doubled.dtype) == (1, 2, torch.float32)


def test_the_trial_leaves_no_mark_on_a_graph():
    def rebuild(cls):
        return lambda x: cls({"x": x}).x

    graph = make_fx(rebuild(declare(torch.relu)))(batch()).graph
    assert [node.name for node in graph.nodes if node.op == "call_function"] == ["relu"]
    x = batch().requires_grad_()
    checkpoint(rebuild(declare(torch.relu)), x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, (x > 0).float())
    assert torch.equal(torch.vmap(rebuild(declare(torch.relu)))(x), x.relu())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    graphs = []

    def run(cls, *sizes, fullgraph):
        def rebuild(x):
            return cls({"x": x, "other": ([x], x.shape[0], 0.5, "name", {})})

        def backend(graph, _):
            graphs.append(graph)
            return graph

        compiled = torch.compile(rebuild, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
        return [compiled(batch(size)).x for size in sizes]

    *_, last = run(declare(torch.relu), 4, 5 if dynamic else 4, fullgraph=True)
    assert torch.equal(last, batch(len(last)).relu())
    (graph,) = graphs
    assert [node.name for node in graph.graph.nodes if node.op.startswith("call")] == ["relu"]
    with pytest.raises(TypeError, match=REFUSAL):
        run(declare(lambda x: x * 2), 4, fullgraph=False)
