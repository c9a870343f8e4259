import copy
import dataclasses
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch

from modelkit import ModelOutput
from tests import samples
from tests.samples import Optionals, Out, Rich, assert_output

STORED = Path(__file__).parent / "stored"


def example():
    return Rich(sample=torch.arange(3.0), hidden=Out(torch.ones(2), torch.tensor(0.5)), scale=None)


class Doubling(ModelOutput):
    value: int

    def __post_init__(self):
        self.value *= 2


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle(protocol):
    for out in example(), Optionals(), ModelOutput():
        assert_output(pickle.loads(pickle.dumps(out, protocol)), out)


def test_copy_shares_values_and_deepcopy_does_not():
    out = example()
    shallow, deep = copy.copy(out), copy.deepcopy(out)
    assert_output(shallow, out)
    assert_output(deep, out)
    assert shallow.sample is out.sample
    assert deep.hidden.sample is not out.hidden.sample
    shallow.loss = 1
    assert out.loss is None


COPIERS = [copy.deepcopy, lambda out: pickle.loads(pickle.dumps(out))]


@pytest.mark.parametrize("duplicate", [copy.copy, *COPIERS])
def test_copies_skip_post_init(duplicate):
    assert duplicate(Doubling(1)).value == 2


@pytest.mark.parametrize("duplicate", COPIERS)
def test_an_output_that_contains_itself(duplicate):
    out = Optionals()
    out.a = [out]
    other = duplicate(out)
    assert other.a[0] is other is not out


def test_replace_and_asdict():
    out = Rich(1, Out(2))
    replaced = dataclasses.replace(out, sample={"hidden": 0}, loss=3)
    assert type(replaced) is Rich
    assert replaced[:3] == ({"hidden": 0}, Out(2), 3)
    assert dataclasses.asdict(out) == {
        "sample": 1,
        "hidden": {"sample": 2, "loss": None},
        "loss": None,
        "extras": {},
        "scale": 1,
    }


def test_weights_only_load_needs_the_users_consent_and_nothing_more():
    with torch.serialization.safe_globals([Rich, Out]):
        assert_output(torch.load(saved(example()), weights_only=True), example())
    with pytest.raises(pickle.UnpicklingError, match=r"tests\.samples\.Rich"):
        torch.load(saved(example()), weights_only=True)


@pytest.mark.parametrize(("cls", "name"), [(Optionals, "tests.samples"), (ModelOutput, "modelkit")])
def test_a_pickle_names_only_the_class(cls, name):
    operations = pickletools.genops(pickle.dumps(cls(), 2))
    assert [arg for op, arg, _ in operations if op.name == "GLOBAL"] == [f"{name} {cls.__name__}"]


def test_stored_files_still_open():
    """These files stand for users' files. Never regenerate them: add new ones."""
    assert_output(pickle.loads((STORED / "output.pkl").read_bytes()), example())
    with torch.serialization.safe_globals([Rich, Out]):
        assert_output(torch.load(STORED / "output.pt", weights_only=True), example())


def test_loading_after_the_class_has_changed(monkeypatch):
    class Grown(Out):
        extras: list = dataclasses.field(default_factory=list)
        scale: int = 1

    class Demanding(Out):
        mask: int

    class Shrunk(ModelOutput):
        sample: int

    stored = pickle.dumps(Out(1, 2))
    monkeypatch.setattr(samples, "Out", Grown)
    assert dict(pickle.loads(stored)) == {"sample": 1, "loss": 2, "extras": [], "scale": 1}
    monkeypatch.setattr(samples, "Out", Demanding)
    with pytest.raises(TypeError, match=r"'mask'.*give the field a default"):
        pickle.loads(stored)
    monkeypatch.setattr(samples, "Out", Shrunk)
    with pytest.raises(TypeError, match=r"no field 'loss'.*declare it again"):
        pickle.loads(stored)


@pytest.mark.slow
def test_cloudpickle_sends_a_local_class_to_another_process():
    class Local(ModelOutput):
        a: int
        b: int | None = None
        c: list = dataclasses.field(default_factory=list)

    script = (
        "import pickle, sys; out = pickle.load(sys.stdin.buffer); out.b = 2;"
        "print(out, type(out)({'a': 3}), out.copy() == out)"
    )
    stored = cloudpickle.dumps(Local(1))
    result = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    assert result.stdout.strip() == b"Local(a=1, b=2, c=[]) Local(a=3, c=[]) True", result.stderr
