import gc
import json
import operator
import weakref

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.samples import Optionals, Out, Rich


def test_reading():
    out = Rich(hidden="h", sample="s")
    assert (out.sample, out["hidden"], out[2], out[-1]) == ("s", "h", {}, 1)
    assert out[:2] == ("s", "h")
    assert out.to_tuple() == ("s", "h", {}, 1)
    assert list(out) == ["sample", "hidden", "extras", "scale"]
    assert list(reversed(out)) == ["scale", "extras", "hidden", "sample"]
    assert (out.loss, out.get("loss"), "loss" in out, len(out)) == (None, None, False, 4)
    assert json.dumps(out) == '{"sample": "s", "hidden": "h", "extras": {}, "scale": 1}'
    with pytest.raises(KeyError, match=r"not a key while it is None.*\.get\('loss'\)"):
        out["loss"]
    with pytest.raises(KeyError, match="no field 'typo'"):
        out["typo"]
    with pytest.raises(IndexError):
        out[4]
    with pytest.raises(TypeError, match="unhashable"):
        hash(out)


def test_pattern_matching():
    match Out(1, 2):
        case Out(sample, loss):
            matched = sample, loss
    assert matched == (1, 2)


def test_keys_keep_declaration_order_in_live_views():
    out = Optionals(c=3)
    items = out.items()
    out.b = 2
    out["a"] = 1
    assert list(items) == [("a", 1), ("b", 2), ("c", 3)]
    out.b = None
    assert list(items) == [("a", 1), ("c", 3)]


def test_values_can_be_replaced_while_iterating():
    out = Optionals(1, 2, 3)
    for key, value in out.items():
        out[key] = value * 2
    assert (out.a, out.b, out.c) == (2, 4, 6)


def test_operators():
    out = Out(1)
    merged = out | {"loss": 2}
    assert (type(merged), merged.loss, out.loss) == (Out, 2, None)
    plain = {"step": 0} | out
    assert (type(plain), plain) == (dict, {"step": 0, "sample": 1})
    alias = out
    out |= [("loss", 3)]
    assert alias.loss == 3
    with pytest.raises(TypeError, match="unsupported operand"):
        out | [("loss", 3)]


UNDECLARED = "no field 'typo'.*sample, hidden, loss, extras, scale.*Declare it"
MUST_STAY = "Cannot remove .* only a field whose default is None"


@pytest.mark.parametrize(
    ("mutate", "error", "message"),
    [
        (lambda o: setattr(o, "typo", 1), AttributeError, UNDECLARED),
        (lambda o: setattr(o, "keys", 1), AttributeError, "no field 'keys'"),
        (lambda o: operator.setitem(o, "typo", 1), KeyError, UNDECLARED),
        (lambda o: operator.setitem(o, 0, 1), KeyError, "by name, not by position"),
        (lambda o: o.setdefault("typo"), KeyError, UNDECLARED),
        (lambda o: o.update(sample=0, typo=1), KeyError, UNDECLARED),
        (lambda o: o.update([("sample", 0), ("broken",)]), ValueError, "length 1"),
        (lambda o: operator.ior(o, {"sample": 0, "typo": 1}), KeyError, UNDECLARED),
        (lambda o: o | {"typo": 1}, KeyError, UNDECLARED),
        (lambda o: delattr(o, "sample"), AttributeError, MUST_STAY),
        (lambda o: delattr(o, "typo"), AttributeError, "typo"),
        (lambda o: operator.delitem(o, "scale"), TypeError, MUST_STAY),
        (lambda o: operator.delitem(o, "typo"), KeyError, "typo"),
        (lambda o: o.pop("sample", None), TypeError, MUST_STAY),
        (lambda o: o.popitem(), TypeError, MUST_STAY),
        (lambda o: o.clear(), TypeError, MUST_STAY),
    ],
)
def test_a_refused_change_leaves_the_output_as_it_was(mutate, error, message):
    out = Rich(1, 2, 3, 4, 5)
    with pytest.raises(error, match=message):
        mutate(out)
    assert out.to_tuple() == (1, 2, 3, 4, 5)
    assert vars(out) == dict(out)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: Out(sample=x),
        lambda x: Out(x),
        lambda x: Out(pair for pair in [("sample", x)]),
        lambda x: Out(x) | {"loss": x},
        lambda x: repr(Rich(x, Out(x))),
        lambda x: Out(x) == Out(x.clone()),
        lambda x: tree_map(lambda leaf: leaf, Out(x)),
    ],
)
def test_dropping_an_output_frees_its_tensors_at_once(use):
    tensor = torch.zeros(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        result = use(tensor)
        del tensor, result
        assert alive() is None
    finally:
        gc.enable()
