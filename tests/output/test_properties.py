"""Generated classes and sequences of mutations, against a plain dict of every field's value."""

import copy
import dataclasses
import operator
import types
from typing import Any

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from modelkit import ModelOutput

NAMES = ["sample", "loss", "self", "dict", "z", "_a"]
DECLARATIONS = {
    "required": {},
    "optional": {"default": None},
    "constant": {"default": 7},
    "factory": {"default_factory": list},
}
DEFAULTS = {"optional": None, "constant": 7, "factory": []}

values = st.one_of(
    st.none(),
    st.integers(),
    st.builds(torch.full, st.just((2, 2)), st.floats(width=32)),
    st.dictionaries(st.sampled_from(NAMES), st.integers(), max_size=2),
    st.lists(st.tuples(st.sampled_from(NAMES), st.integers()), max_size=2),
)
seeded = settings(max_examples=300, deadline=None, database=None)


@st.composite
def classes(draw):
    """A chain of subclasses, each field's kind, and the names that can be passed by position."""
    cls, kinds, kw_only = ModelOutput, {}, {}
    for _ in range(draw(st.integers(1, 3))):
        style = draw(st.sampled_from(["bare", "decorated", "kw_only decorator", "kw_only class"]))
        namespace = {"__annotations__": {}}
        for name in draw(st.lists(st.sampled_from(NAMES), unique=True, max_size=4)):
            kinds[name] = draw(st.sampled_from(list(DECLARATIONS)))
            options = DECLARATIONS[kinds[name]] | draw(st.sampled_from([{}, {"kw_only": True}]))
            kw_only[name] = "kw_only" in options or "kw_only" in style
            namespace["__annotations__"][name] = Any
            is_plain = list(options) == ["default"] and draw(st.booleans())
            namespace[name] = options["default"] if is_plain else dataclasses.field(**options)
        keywords = {"kw_only": style == "kw_only class"}
        cls = types.new_class("Generated", (cls,), keywords, lambda ns, n=namespace: ns.update(n))
        positional = [name for name in kinds if not kw_only[name]]
        has_default = [kinds[name] != "required" for name in positional]
        if "decorat" in style:
            # With init=True, @dataclass itself refuses a required field after a default.
            in_order = has_default == sorted(has_default)
            cls = dataclasses.dataclass(cls, init=in_order, kw_only="kw_only" in style)
    return cls, kinds, positional


def draw_fields(data, kinds):
    """Arguments in a random order, and the value that every field should then have."""
    names = [name for name in kinds if kinds[name] == "required" or data.draw(st.booleans())]
    passed = {name: data.draw(values) for name in data.draw(st.permutations(names))}
    return passed, {name: passed.get(name, DEFAULTS.get(kind)) for name, kind in kinds.items()}


def keys_of(model, kinds):
    return [name for name in kinds if model[name] is not None or kinds[name] != "optional"]


def check(out, cls, model, kinds):
    keys = keys_of(model, kinds)
    assert type(out) is cls
    assert list(out) == keys
    for name, value in model.items():
        held = getattr(out, name)
        assert held is value or (value is DEFAULTS["factory"] and held == [])
    for index, key in enumerate(keys):
        assert out[key] is out[index] is dict.__getitem__(out, key) is getattr(out, key)
    assert cls(dict(out)) == out


@seed(0)
@seeded
@given(classes(), st.data())
def test_every_form_builds_the_same_output(generated, data):
    cls, kinds, positional = generated
    passed, model = draw_fields(data, kinds)
    out = cls(**passed)
    items = list(passed.items())
    split = data.draw(st.integers(0, len(items)))
    built = [
        out,
        cls(passed),
        cls(iter(items)),
        cls(passed.items()),
        cls(dict(items[:split]), **dict(items[split:])),
        cls.from_dict(out),
        copy.copy(out),
        dataclasses.replace(out),
        tree_map(lambda leaf: leaf, out, is_leaf=lambda node: node is not out),
    ]
    if len(positional) > 1:
        rest = {name: value for name, value in model.items() if name not in positional}
        built.append(cls(*(model[name] for name in positional), **rest))
    for other in built:
        check(other, cls, model, kinds)


SETTERS = [
    setattr,
    operator.setitem,
    lambda out, name, value: out.update({name: value}),
    lambda out, name, value: out.update(**{name: value}),
    lambda out, name, value: operator.ior(out, [(name, value)]),
]


def mutate(out, model, kinds, data):
    """Apply one mutation to both, or see it refused."""
    name, value = data.draw(st.sampled_from(NAMES)), data.draw(values)
    keys = keys_of(model, kinds)
    action = data.draw(st.sampled_from(["set", "setdefault", "remove", "popitem", "clear"]))
    if action in ("set", "setdefault"):
        setter = data.draw(st.sampled_from(SETTERS)) if action == "set" else type(out).setdefault
        if name not in kinds:
            with pytest.raises(AttributeError if setter is setattr else KeyError):
                setter(out, name, value)
            return
        result = setter(out, name, value)
        if action == "set" or name not in keys:
            model[name] = value
        assert action == "set" or result is getattr(out, name)
        return

    remover = data.draw(st.sampled_from([operator.delitem, type(out).pop]))
    remove, targets = {
        "remove": (lambda: remover(out, name), [name]),
        "popitem": (out.popitem, keys[-1:] or [name]),
        "clear": (out.clear, keys),
    }[action]
    if any(target not in keys for target in targets):
        with pytest.raises(KeyError):
            remove()
    elif any(kinds[target] != "optional" for target in targets):
        with pytest.raises(TypeError, match="Cannot remove"):
            remove()
    else:
        result = remove()
        if action == "popitem":
            assert result[0] == targets[0]
        if result is not None:
            assert (result[1] if action == "popitem" else result) is model[targets[0]]
        model.update(dict.fromkeys(targets))


@seed(0)
@seeded
@given(classes(), st.data())
def test_mutations_keep_attributes_and_keys_in_step(generated, data):
    cls, kinds, _ = generated
    passed, model = draw_fields(data, kinds)
    out = cls(**passed)
    before, model_before = out.copy(), dict(model)
    for _ in range(data.draw(st.integers(1, 15))):
        mutate(out, model, kinds, data)
        check(out, cls, model, kinds)
    check(before, cls, model_before, kinds)
