import copy
import dataclasses
from collections import OrderedDict
from types import MappingProxyType

import pytest
import torch
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map
from transformers.modeling_outputs import CausalLMOutput

from modelkit import ModelOutput
from tests.marks import needs_newer_compile, on_old_torch
from tests.samples import Net, Optionals, Out, Pair, Rich, assert_output, batch


class Language(ModelOutput):
    logits: torch.Tensor


class Checked(ModelOutput):
    sample: torch.Tensor
    total: torch.Tensor = dataclasses.field(init=False)
    note: str = dataclasses.field(default="fine", kw_only=True)

    def __post_init__(self):
        self.total = self.sample.sum()


def cases(functions):
    needs_newer = {"zip", "generator", "merge_in_place", "copy.copy", "or"}
    needs_newer |= {"mapping proxy", "delete_attribute", "tree_map"}
    marks = dict.fromkeys(needs_newer, needs_newer_compile)
    marks["zip"] = on_old_torch(AssertionError)  # One of the compiler's own.
    return [pytest.param(fn, id=name, marks=marks.get(name, ())) for name, fn in functions.items()]


def run_compiled(fn, make_args):
    """Yield (result, arguments) from eager and compiled calls, and allow just one compilation."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fn, fullgraph=True, backend=counter)
    for seed in range(3):
        eager_args, compiled_args = make_args(batch(seed=seed)), make_args(batch(seed=seed))
        yield (compiled(*compiled_args), compiled_args), (fn(*eager_args), eager_args)
    assert counter.frame_count == 1


BUILDS = {
    "keyword": lambda x: Out(sample=x + 1),
    "keywords out of order": lambda x: Out(loss=x.sum(), sample=x),
    "explicit None": lambda x: Rich(sample=x + 1, hidden=None, loss=None, scale=None),
    "position": lambda x: Out(x + 1),
    "two positions": lambda x: Out(x, x.sum()),
    "list as a value": lambda x: Out([x, x + 1]),
    "empty list as a value": lambda x: Out([], loss=x.sum()),
    "dict as a value": lambda x: Out(sample={"loss": x + 1}),
    "dict": lambda x: Out({"loss": x.sum(), "sample": x}),
    "OrderedDict": lambda x: Out(OrderedDict(sample=x + 1)),
    "mapping proxy": lambda x: Out(MappingProxyType({"sample": x + 1})),
    "pairs": lambda x: Out([("sample", x + 1)]),
    "tuple of pairs": lambda x: Out((("sample", x + 1),)),
    "items": lambda x: Out({"sample": x + 1}.items()),
    "zip": lambda x: Out(zip(["sample", "loss"], [x, x.sum()], strict=True)),
    "generator": lambda x: Out((name, x + 1) for name in ("sample", "loss")),
    "iterator": lambda x: Out(iter([("sample", x + 1)])),
    "output": lambda x: Out(Out(sample=x + 1)),
    "diffusers output": lambda x: Out(UNet2DOutput(sample=x + 1)),
    "transformers output": lambda x: Language(CausalLMOutput(logits=x + 1)),
    "mapping and keyword": lambda x: Out({"sample": x}, loss=x.sum()),
    "from_dict": lambda x: Out.from_dict({"sample": x + 1}),
    "defaults": lambda x: Rich(x, x + 1),
    "nested": lambda x: Rich(sample=x, hidden=Out(x + 1)),
    "post_init": lambda x: Checked(x, note="checked"),
    "post_init and a mapping": lambda x: Checked({"sample": x, "total": x.mean()}),
}


@pytest.mark.parametrize("build", cases(BUILDS))
def test_built_and_returned(build):
    for (actual, _), (expected, _) in run_compiled(build, lambda x: (x,)):
        assert_output(actual, expected)


READS = {
    "attribute": lambda o: o.sample,
    "absent attribute": lambda o: o.mask is None,
    "key": lambda o: o["hidden"],
    "index": lambda o: (o[0], o[-1]),
    "slice": lambda o: o[1:],
    "to_tuple": lambda o: o.to_tuple(),
    "get": lambda o: (o.get("loss"), o.get("mask")),
    "in": lambda o: ("loss" in o, "mask" in o),
    "len": lambda o: len(o),
    "iteration": lambda o: [o[key] for key in o],
    "values": lambda o: list(o.values()),
    "items": lambda o: {key: value + 1 for key, value in o.items()},
    "dict": lambda o: dict(o),
    "unpacking": lambda o: {**o},
    "isinstance": lambda o: (isinstance(o, dict), isinstance(o, ModelOutput)),
}


def pair(x):
    return Pair(sample=x, hidden=x * 2, loss=x.sum())


@pytest.mark.parametrize("passed_in", [True, False], ids=["passed in", "built inside"])
@pytest.mark.parametrize("read", cases(READS))
def test_read(read, passed_in):
    def fn(x, output):
        return x + 1, read(output if passed_in else pair(x))

    for (actual, _), (expected, _) in run_compiled(fn, lambda x: (x, pair(x))):
        torch.testing.assert_close(actual, expected)


def set_attribute(o, x):
    o.a = x


def set_attribute_again(o, x):
    o.b = x


def set_none(o, x):
    o.b = None


def set_item(o, x):
    o["a"] = x


def delete_item(o, x):
    del o["b"]


def delete_attribute(o, x):
    del o.b


def merge_in_place(o, x):
    o |= {"a": x}


def set_then_read(o, x):
    o["a"] = x
    o.c = o.a + 1
    o.b = o["c"] + o[0]


MUTATIONS = {
    **{
        fn.__name__: fn
        for fn in (
            set_attribute,
            set_attribute_again,
            set_none,
            set_item,
            delete_item,
            delete_attribute,
            merge_in_place,
            set_then_read,
        )
    },
    "update": lambda o, x: o.update({"c": x}, a=x + 1),
    "setdefault": lambda o, x: o.setdefault("a", x),
    "pop": lambda o, x: o.pop("b"),
    "pop absent": lambda o, x: o.pop("a", None),
    "popitem": lambda o, x: o.popitem(),
    "clear": lambda o, x: o.clear(),
}


@pytest.mark.parametrize("passed_in", [True, False], ids=["passed in", "built inside"])
@pytest.mark.parametrize("mutate", cases(MUTATIONS))
def test_mutated(mutate, passed_in):
    def fn(x, output):
        output = output if passed_in else Optionals(b=x * 2, c=x * 3)
        mutate(output, x + 1)
        return output, x - 1

    calls = run_compiled(fn, lambda x: (x, Optionals(b=x * 2, c=x * 3)))
    for ((actual, _), args), ((expected, _), _) in calls:
        assert_output(actual, expected)
        assert (actual is args[1]) == passed_in


REBUILDS = {
    "copy method": lambda o: o.copy(),
    "copy.copy": lambda o: copy.copy(o),
    "or": lambda o: o | {"mask": o.sample + 1},
    "replace": lambda o: dataclasses.replace(o, mask=o.sample + 1),
    "from itself": lambda o: type(o)(o),
    "from its items": lambda o: type(o)(o.items()),
    "from a dict": lambda o: type(o)({key: value + 1 for key, value in o.items()}),
    "tree_map": lambda o: tree_map(torch.neg, o),
    "to": lambda o: o.to("cpu", torch.float64, non_blocking=True),
    "to a dtype": lambda o: o.to(torch.float64),
    "cpu": lambda o: o.cpu(),
    "detach": lambda o: o.detach(),
}


@pytest.mark.parametrize("rebuild", cases(REBUILDS))
def test_rebuilt(rebuild):
    calls = run_compiled(lambda o: (rebuild(o), o.sample + 1), lambda x: (pair(x),))
    for ((actual, _), (given,)), ((expected, _), (untouched,)) in calls:
        assert_output(actual, expected)
        assert_output(given, untouched)


def test_a_field_that_appears_is_not_missed():
    def fn(output):
        return output.sample * 2 if output.loss is None else output.sample + output.loss

    compiled = torch.compile(fn, fullgraph=True, backend="eager")
    output = Out(torch.ones(1))
    assert compiled(output).item() == 2
    output.loss = torch.tensor(5.0)
    assert compiled(output).item() == 6
    del output.loss
    assert compiled(output).item() == 2


def test_crosses_a_graph_break():
    def fn(x):
        output = Optionals(c=x + 1)
        torch._dynamo.graph_break()
        output.a = output.c * 2
        return output

    assert_output(torch.compile(fn, backend="eager")(batch()), fn(batch()))


@pytest.mark.slow
def test_model_trains_under_inductor():
    eager, compiled = Net(), Net()
    expected, actual = eager(batch()), torch.compile(compiled, fullgraph=True)(batch())
    assert_output(actual, expected)
    expected.loss.sum().backward()
    actual.loss.sum().backward()
    torch.testing.assert_close(compiled.body.weight.grad, eager.body.weight.grad)
