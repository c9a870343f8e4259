"""A lone positional output is the first field's value if the annotation names its class."""

# ruff: noqa: UP045
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Optional, TypeVar, Union

import pytest
import torch
from typing_extensions import TypeAliasType

from modelkit import ModelOutput
from tests import samples
from tests.samples import Out, assert_output
from tests.samples import Out as Renamed

X, T = torch.ones(1), TypeVar("T")
MaybeOut = Out | None
Declared = TypeAliasType("Declared", Out | None)
Circle = "Circle"


def declare(annotation):
    class Full(ModelOutput):
        first: annotation = None
        sample: Any = None

    return Full


@pytest.mark.parametrize(
    "annotation",
    [
        *(Out, Out | None, Optional[Out], Union[int, "Out"], Annotated[Out, ""], ModelOutput),
        *(Declared, "Out", " None | Out", "'Out'", "typing.Optional['Out']", "Union[int, Out]"),
        *("Annotated[Out | None, '']", "samples.Out", "Renamed", "MaybeOut", "Unknown | Out"),
    ],
    ids=repr,
)
def test_the_annotated_class_is_the_value(annotation):
    full, inner = declare(annotation), Renamed(X)
    assert full(inner).first is inner
    assert list(full(inner, sample=X)) == ["first", "sample"]
    assert dict(full({"sample": X})) == {"sample": X}
    assert full(dict(full(inner))).first is inner


@pytest.mark.parametrize(
    "annotation",
    [
        *(Any, object, dict, Mapping[str, Any], list[Out], samples.Pair, Annotated[int, Out]),
        *("dict", "list[Out]", "Annotated[int, Out]", "Output", "an Out, maybe", "Circle"),
    ],
    ids=repr,
)
def test_any_other_mapping_is_the_fields(annotation):
    assert dict(declare(annotation)(Out(X))) == {"sample": X}


def test_local_generic_and_inherited_classes():
    class Encoded(ModelOutput, Generic[T]):
        sample: T

    class Child(Encoded):
        pass

    for annotation in Encoded[int], "Encoded", "Encoded[int] | None":

        class Inherits(declare(annotation)):
            __module__ = "elsewhere"

        assert list(Inherits(Child(X))) == ["first"]


def test_an_alias_is_read_in_the_module_that_declared_the_field():
    class Inherits(declare("Renamed")):
        __module__ = "elsewhere"

    assert list(Inherits(Out(X))) == ["first"]


def test_another_librarys_output():
    from transformers.modeling_outputs import BaseModelOutput

    inner = BaseModelOutput(last_hidden_state=X)
    assert declare(BaseModelOutput)(inner).first is inner


def test_a_class_with_no_positional_field():
    @dataclasses.dataclass(kw_only=True)
    class Keywords(ModelOutput):
        first: Out | None = None
        sample: Any = None

    assert list(Keywords(Out(X))) == ["sample"]


def test_compiled():
    full = declare("Out | None")
    compiled = torch.compile(lambda x: full(Out(x + 1)), fullgraph=True, backend="eager")
    assert_output(compiled(X), full(first=Out(X + 1)))
