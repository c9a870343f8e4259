import abc
import dataclasses
import functools
import inspect
from collections import OrderedDict
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import ClassVar, Generic, TypeVar

import pytest
import torch

from modelkit import ModelOutput
from tests.samples import Out, Rich

T = TypeVar("T")


@pytest.fixture(params=[lambda cls: cls, dataclass], ids=["bare", "decorated"])
def decorate(request):
    return request.param


def test_is_a_dict_and_a_dataclass(decorate):
    @decorate
    class Mine(ModelOutput):
        a: torch.Tensor
        b: int
        c: list = field(default_factory=list, metadata={"unit": "mm"})
        d: int = field(default=4, repr=False, compare=False)
        e: "int | None" = field(default=None)
        shared: ClassVar[int] = 5

    out = Mine(torch.ones(2), 2)
    assert isinstance(out, dict)
    assert [f.name for f in dataclasses.fields(out)] == ["a", "b", "c", "d", "e"]
    assert dataclasses.fields(out)[2].metadata == {"unit": "mm"}
    assert out[1:] == (2, [], 4)
    assert out.c is not Mine(1, 2).c
    assert (Mine.d, Mine.e, out.shared, hasattr(Mine, "c")) == (4, None, 5, False)
    assert out == Mine(torch.ones(2), 2, d=0)
    assert repr(out) == "Mine(a=Tensor(shape=(2,), dtype=float32, device=cpu), b=2, c=[])"


def test_the_signatures_defaults_can_be_passed_back():
    bound = inspect.signature(Rich).bind(1, 2)
    bound.apply_defaults()
    assert Rich(*bound.args) == Rich(**bound.arguments) == Rich(1, 2)


def test_the_public_names_that_it_adds_to_dict():
    public = {name for name in dir(ModelOutput) if not name.startswith("_")}
    assert public - set(dir(dict)) == {"cpu", "detach", "from_dict", "to", "to_tuple"}


class ByField(ModelOutput):
    a: int
    b: int = field(default=2, kw_only=True)
    c: int = field(kw_only=True)


class ByMarker(ModelOutput):
    a: int
    _: KW_ONLY
    b: int = 2
    c: int


class First(ModelOutput):
    a: int


@dataclass(kw_only=True)
class ByDecorator(First):
    b: int = field(default=2)
    c: int


class ByClassKeyword(First, kw_only=True):
    b: int = 2
    c: int


@pytest.mark.parametrize("cls", [ByField, ByMarker, ByDecorator, ByClassKeyword])
def test_kw_only(cls):
    assert dict(cls(1, c=3)) == dict(cls({"c": 3, "a": 1})) == {"a": 1, "b": 2, "c": 3}
    assert cls.__match_args__ == ("a",)
    assert str(inspect.signature(cls)) == "(a: int, *, b: int = 2, c: int)"
    with pytest.raises(TypeError, match="at most 1 fields by position"):
        cls(1, 2, c=3)


def test_a_source_needs_no_positional_field():
    @dataclass(kw_only=True)
    class Mine(ModelOutput):
        a: int

    assert Mine({"a": 1}).a == 1
    with pytest.raises(TypeError, match="Pass the fields by keyword"):
        Mine(1)


def test_inheritance(decorate):
    class Parent(ModelOutput):
        a: int = 1
        b: list = field(default_factory=list)
        c: int | None = None

    @decorate
    class Child(Parent):
        d: int = 4
        c: int = 3
        a: int | None = None

    assert list(Child().items()) == [("b", []), ("c", 3), ("d", 4)]
    assert list(Child(0)) == ["a", "b", "c", "d"]
    assert dict(Parent()) == {"a": 1, "b": []}


def test_a_bare_subclass_may_add_a_required_field():
    class Child(Out):
        mask: int

    assert dict(Child(1, mask=2)) == dict(Child(1, None, 2)) == {"sample": 1, "mask": 2}


def test_mixins(decorate):
    @dataclass
    class Named:
        name: str

    class Interface(abc.ABC):
        @abc.abstractmethod
        def size(self): ...

    @decorate
    class Mine(ModelOutput, Named, Interface, Generic[T]):
        value: T

        def size(self):
            return len(self)

    out = Mine[int]("x", 1)
    assert dict(out) == {"name": "x", "value": 1}
    assert out.size() == 2


def test_own_methods_are_kept_and_inherited(decorate):
    registered = []

    @decorate
    class Parent(ModelOutput):
        a: int
        __match_args__ = ()

        def __init_subclass__(cls, tag):
            registered.append(tag)

        def __repr__(self):
            return "mine"

    @decorate
    class Child(Parent, tag="child"):
        b: int

    assert repr(Parent(1)) == repr(Child(1, 2)) == "mine"
    assert (Parent.__match_args__, Child.__match_args__) == ((), ("a", "b"))
    assert registered == ["child"]


def test_fields_may_use_any_other_name():
    names = ["self", "cls", "dict", "type", "args", "mapping", "other", "make", "_bind", "größe"]
    cls = dataclasses.make_dataclass("Mine", names, bases=(ModelOutput,))
    values = {name: index for index, name in enumerate(names)}
    out = cls(**values)
    out.update(**values)
    assert dict(out) == dict(cls(values)) == dict(cls(*values.values())) == values


def test_post_init_runs_once_for_every_form(decorate):
    calls = []

    @decorate
    class Mine(ModelOutput):
        a: int
        double: int | None = None
        last: int = 0

        def __post_init__(self):
            calls.append(dict(self))
            self.double = self.a * 2

    Mine({"a": 1})  # The first call with a mapping also tries it on copies.
    calls.clear()
    for out in Mine(a=1), Mine(1), Mine({"a": 1}):
        assert list(out.items()) == [("a", 1), ("double", 2), ("last", 0)]
    assert calls == [{"a": 1, "last": 0}] * 3


def test_post_init_written_for_a_frozen_dataclass():
    class Mine(ModelOutput):
        a: int
        b: int | None = None
        c: int = field(init=False)

        def __post_init__(self):
            for name in "cba":
                object.__setattr__(self, name, 7)

    assert list(Mine(1).items()) == [("a", 7), ("b", 7), ("c", 7)]


def test_init_false(decorate):
    @decorate
    class Mine(ModelOutput):
        total: int = field(init=False)
        parts: list
        log: list = field(init=False, default_factory=list)
        note: str | None = field(init=False, default=None)

        def __post_init__(self):
            self.total = sum(self.parts)

    out = Mine([1, 2])
    assert list(out.items()) == [("total", 3), ("parts", [1, 2]), ("log", [])]
    assert dataclasses.replace(out, parts=[5]).total == 5
    out.total, out.note = 10, "set"
    assert Mine(dict(out)) == out


def test_init_false_must_get_a_value():
    class Mine(ModelOutput):
        total: int = field(init=False)

    with pytest.raises(TypeError, match=r"'total'.*__post_init__"):
        Mine()


def test_init_var_with_a_default(decorate):
    @decorate
    class Mine(ModelOutput):
        a: int
        scale: InitVar[int | None] = None

        def __post_init__(self, scale):
            if scale is not None:
                self.a *= scale

    out = Mine(2, scale=3)
    assert dict(out) == {"a": 6}
    assert Mine(dict(out)) == dataclasses.replace(out) == out


def test_properties():
    class Mine(ModelOutput):
        a: int

        @property
        def alias(self):
            return self.a

        @alias.setter
        def alias(self, value):
            self.a = value

        @functools.cached_property
        def double(self):
            return self.a * 2

    out = Mine(1)
    out.alias = 2
    assert (out.double, dict(out)) == (4, {"a": 2})
    assert (out | {"a": 5}).double == 10
    out.a = 3
    del out.double
    assert out.double == 6


METHODS = {name for name in dir(ModelOutput) if not name.startswith("_")} | {"mro", "register"}


@pytest.mark.parametrize("name", sorted(METHODS - {"to", "cpu", "detach"}))
@pytest.mark.parametrize("has_default", [False, True])
def test_a_field_cannot_hide_a_method(name, has_default):
    namespace = {"__annotations__": {name: int}, **({name: None} if has_default else {})}
    with pytest.raises(TypeError, match=f"field called '{name}'.*Rename it"):
        type("Mine", (ModelOutput,), namespace)


@pytest.mark.parametrize("option", ["frozen", "slots"])
def test_frozen_and_slots_are_refused(option):
    with pytest.raises(TypeError, match=f"Remove {option}=True"):

        @dataclass(**{option: True})
        class Decorated(ModelOutput):
            a: int

    with pytest.raises(TypeError, match=f"Remove {option}=True"):

        class Bare(ModelOutput, **{option: True}):
            a: int


def test_slots_are_refused_when_every_field_is_inherited():
    with pytest.raises(TypeError, match="Remove slots=True"):

        @dataclass(slots=True)
        class Mine(Out):
            pass


def test_a_custom_init_is_refused():
    with pytest.raises(TypeError, match="Move the code to __post_init__"):

        class Mine(ModelOutput):
            def __init__(self): ...


def test_a_custom_setattr_is_refused():
    class Validating:
        def __setattr__(self, name, value): ...

    with pytest.raises(TypeError, match=r"cannot override __setattr__.*__post_init__"):

        class Mine(Validating, Out):
            pass


def test_a_required_init_var_is_refused():
    with pytest.raises(TypeError, match=r"InitVar 'scale'.*Give it a default"):

        class Mine(ModelOutput):
            scale: InitVar[int]


def test_a_hidden_field_is_refused():
    with pytest.raises(TypeError, match="both a field and a property"):

        class Computed(Out):
            @property
            def sample(self): ...

    with pytest.raises(TypeError, match="declare the field again with its annotation"):

        class Unannotated(Out):
            loss = 0.0


def test_bases_that_would_take_over_are_refused():
    @dataclass
    class Plain:
        a: int

    with pytest.raises(TypeError, match="List Plain last"):

        class Early(Plain, ModelOutput):
            pass

    with pytest.raises(TypeError, match="OrderedDict, another kind of dict"):

        class Ordered(ModelOutput, OrderedDict):
            pass
