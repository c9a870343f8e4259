import dataclasses
from collections import ChainMap, OrderedDict, UserDict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from diffusers.models.unets.unet_2d import UNet2DOutput
from diffusers.utils import BaseOutput
from PIL import Image
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput as TransformersOutput

from modelkit import ModelOutput
from tests.samples import Optionals, Out, Rich

X, LOSS = torch.zeros(3, 2), torch.tensor(1.0)

SOURCES = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "UserDict": UserDict,
    "ChainMap": ChainMap,
    "mapping proxy": MappingProxyType,
    "list of tuples": lambda d: list(d.items()),
    "list of lists": lambda d: [list(item) for item in d.items()],
    "tuple of tuples": lambda d: tuple(d.items()),
    "deque": lambda d: deque(d.items()),
    "items": lambda d: d.items(),
    "items of a UserDict": lambda d: UserDict(d).items(),
    "zip": lambda d: zip(d.keys(), d.values(), strict=True),
    "generator": lambda d: (item for item in d.items()),
    "output": lambda d: Out(**d),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
class TestSources:
    def test_build_without_nesting(self, source):
        out = Out(source({"loss": LOSS, "sample": X}))
        assert list(out) == ["sample", "loss"]
        assert out.sample is out["sample"] is X
        assert out.loss is out["loss"] is LOSS

    def test_keywords_add_and_override(self, source):
        assert Out(source({"sample": X}), loss=LOSS).loss is LOSS
        assert Out(source({"sample": X}), sample=LOSS).sample is LOSS
        assert list(Out(source({"sample": X, "loss": LOSS}), loss=None)) == ["sample"]

    def test_a_keyword_is_never_inspected(self, source):
        value = source({"sample": X})
        assert Out(sample=value).sample is value
        assert list(dict(value)) == ["sample"]  # An iterator was not consumed.

    def test_one_of_several_positions_is_a_value(self, source):
        value = source({"sample": X})
        assert Out(value, LOSS).sample is value


VALUES = {
    "tensor of pairs": X,
    "scalar tensor": LOSS,
    "array of string pairs": np.array([["sample", "a"]]),
    "images": [Image.new("L", (2, 2)), Image.new("L", (2, 2))],
    "empty list": [],
    "empty tuple": (),
    "string": "ab",
    "two-letter strings": ["ab", "cd"],
    "one pair": ("sample", X),
    "tensor pairs": [(X, X)],
    "partly pairs": [("sample", X), X],
    "None": None,
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_anything_else_is_the_first_value(value):
    out = Out(value)
    assert list(out) == ["sample"]
    assert out.sample is out["sample"] is value


def test_other_libraries_outputs_are_sources():
    class Language(ModelOutput):
        logits: torch.Tensor
        loss: torch.Tensor | None = None

    assert Out(UNet2DOutput(sample=X)).sample is X
    out = Language(CausalLMOutput(loss=LOSS, logits=X))
    assert list(out) == ["logits", "loss"]
    assert out.logits is X
    assert out.loss is LOSS


@pytest.mark.parametrize("base", [BaseOutput, TransformersOutput])
def test_assignments_that_another_librarys_keys_miss(base):
    @dataclasses.dataclass
    class Theirs(base):
        a: object = None
        b: object = None
        c: object = None

    theirs = Theirs(a=X, b=X)
    theirs.b, theirs.c = None, LOSS
    assert list(theirs) != ["a", "c"]
    assert Optionals(theirs) == Optionals(a=X, c=LOSS)


def test_pairs_that_diffusers_nests():
    theirs = UNet2DOutput(pair for pair in [("sample", X)])
    assert not isinstance(theirs.sample, torch.Tensor)
    assert Out(pair for pair in [("sample", X)]).sample is X


def test_a_dict_value_that_transformers_loses():
    losses = {"ce": LOSS}
    assert CausalLMOutput(loss=losses).loss is None
    assert Optionals(a=losses).a is losses


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"sample": X, "ce": LOSS}, r"no field 'ce' \(its fields: sample, loss\)"),
        ({0: X}, "no field 0"),
        ([("cat", 0.9)], "no field 'cat'"),
        ({"loss": LOSS}, "missing required field 'sample'"),
        ({}, "missing required field 'sample'"),
        (iter([]), "missing required field 'sample'"),
        (iter([X]), r"expected \(name, value\) pairs, but got an item of type Tensor"),
        (iter(["ab"]), "an item of type str"),
    ],
)
def test_a_bad_source_names_the_cause_and_the_keyword_form(source, cause):
    with pytest.raises(TypeError, match=cause + r".*by keyword: Out\(sample=value\)"):
        Out(source)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rich(), "missing required fields 'sample', 'hidden'"),
        (lambda: Rich(X), r"missing required field 'hidden'\. Pass hidden="),
        (lambda: Out(sample=X, other=1), "unexpected keyword argument 'other'"),
        (lambda: Out(X, LOSS, 1), "at most 2 fields by position, but got 3"),
        (lambda: Out(X, sample=X), "'sample' both by position and by keyword"),
        (lambda: Out(X, LOSS, loss=LOSS), "'loss' both by position and by keyword"),
        (lambda: ModelOutput({"a": 1}), "Declare the fields in a subclass"),
        (lambda: Out.from_dict(X), "takes a mapping, but got Tensor"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_the_source_is_neither_changed_nor_shared():
    source = {"sample": X}
    out = Out(source, loss=LOSS)
    out.sample = LOSS
    assert list(source) == ["sample"]
    assert source["sample"] is X


def test_from_dict_and_fromkeys():
    assert Out.from_dict({"sample": X}).sample is X
    assert repr(Rich.fromkeys(["hidden", "sample"], 0)) == repr(Rich(0, 0))


def test_only_a_default_of_none_hides_a_key():
    out = Rich(sample=None, hidden=None, loss=None, extras=None, scale=None)
    assert list(out) == ["sample", "hidden", "extras", "scale"]
    assert Rich(dict(out)) == out
    assert Rich(dict(out)).scale is None
    assert dataclasses.astuple(out) == (None,) * 5
