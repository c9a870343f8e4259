"""A module in `float32=` runs in float32 through each public method of its class."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from monai.networks.nets import VQVAE
from torch import nn
from torch.nn.utils import parametrize

from modelkit import amp
from modelkit.amp._steps.attached import ATTACHED


class Codebook(nn.Module):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, 8))

    def encode(self, x, gain=1):
        """Scores."""
        return x @ self.table.T * gain

    @torch.no_grad()
    def decorated(self, x):
        return x @ self.table.T

    doubled = functools.partialmethod(encode, gain=2)

    @staticmethod
    def gram(x):
        return x @ x.T

    @classmethod
    def square(cls, x):
        return x.T @ x

    def stream(self, x):
        while x is not None:
            x = yield x @ self.table.T
        return "done"

    @functools.cached_property
    def size(self):
        return len(self.table)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.book = nn.Linear(8, 8), Codebook()

    def forward(self, x):
        return self.book.encode(self.stem(x))


@pytest.fixture
def model():
    return amp.optimize(Codec(), float32="book")


@pytest.mark.parametrize("name", ["encode", "decorated", "doubled", "gram", "square"])
def test_each_kind_of_method(model, name, half):
    x = torch.randn(4, 8).to(half)
    expected = getattr(model.book, name)(x.float())
    with torch.autocast("cpu", half):
        assert torch.equal(getattr(model.book, name)(x=x), expected)
        assert getattr(amp.restore(model).book, name)(x).dtype == half
    assert vars(model.book).keys() == vars(Codebook()).keys()


def test_a_generator_runs_in_float32_and_its_caller_does_not(model):
    x = torch.randn(4, 8)
    expected = model.book.encode(x)
    with torch.autocast("cpu"):
        stream = model.book.stream(x)
        assert torch.equal(next(stream), expected)
        assert model.stem(x).dtype == torch.bfloat16
        assert torch.equal(stream.send(x), expected)
        with pytest.raises(StopIteration, match="done"):
            next(stream)


def test_a_method_looks_as_it_did(model):
    assert inspect.signature(model.book.encode) == inspect.signature(Codebook().encode)
    assert (model.book.encode.__doc__, model.book.size) == ("Scores.", 8)
    assert model.half().book.encode(torch.ones(8).half()).dtype == torch.float16


def parametrised_copy(book):
    parametrize.register_parametrization(book, "table", nn.Identity())
    return copy.deepcopy(book)


def as_0_3_0_stored_it(book):
    """With its steps in a plain tuple, and nothing for its methods."""
    create, args, state = book.__reduce_ex__(2)[:3]
    twin = create(*args)
    twin.__setstate__(state | {ATTACHED: tuple(state[ATTACHED])})
    return twin


COPIES = [copy.copy, copy.deepcopy, lambda book: pickle.loads(pickle.dumps(book))]
COPIES += [parametrised_copy, as_0_3_0_stored_it, lambda b: b._replicate_for_data_parallel()]


@pytest.mark.parametrize("clone", COPIES)
def test_a_copy_runs_its_own_weights_in_float32(model, clone):
    twin, table, x = clone(model.book), torch.randn(8, 8), torch.randn(4, 8)
    if clone is parametrised_copy:
        twin.parametrizations.table.original.data = table
    else:
        vars(twin)["table"] = table
    with torch.autocast("cpu"):
        found = twin.encode(x)
    assert torch.equal(found, x @ table.T)


def test_patches_of_the_class_and_of_the_instance_run(model, monkeypatch):
    monkeypatch.setattr(Codebook, "encode", lambda self, x: x @ x.T)
    with torch.autocast("cpu"):
        assert model(torch.randn(3, 8)).shape == (3, 3)
    model.book.gram = torch.neg
    assert amp.restore(amp.optimize(model, float32="book")).book.gram is torch.neg


@pytest.mark.slow
def test_compile_with_a_full_graph(model):
    x = torch.randn(4, 8)
    with torch.autocast("cpu"):
        found = torch.compile(model, fullgraph=True, backend="eager")(x)
        assert found.dtype == torch.float32
        assert torch.equal(found, model(x))


def test_torchs_own_layer_with_methods():
    layer, x = nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2], 2.0), torch.randn(4, 8)
    expected = layer.log_prob(x)
    with torch.autocast("cpu"):
        assert torch.equal(amp.optimize(layer, float32=type(layer)).log_prob(x), expected)


def test_monais_codes():
    model = VQVAE(2, 1, 1, (4,), 1, (4,), ((2, 4, 1, 1),), ((2, 4, 1, 1, 0),), 64, 4).eval()
    x = torch.randn(2, 1, 16, 16)
    expected = model.index_quantize(x)
    with torch.autocast("cpu"):
        assert torch.equal(amp.optimize(model, float32=VQVAE).index_quantize(x), expected)
