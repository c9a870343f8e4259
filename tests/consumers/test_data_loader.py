import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from tests.samples import Out, Rich, assert_output, batch


def item(x):
    return Rich(x, Out(x + 1), extras={"a": x * 2}, scale=x.sum(-1))


def test_default_collate():
    items = [item(row) for row in batch()]
    assert_output(default_collate(items), item(batch()))
    assert_output(items[0], item(batch()[0]))


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(start_method):
    items = [item(row) for row in batch()]
    loader = DataLoader(items, batch_size=2, num_workers=2, multiprocessing_context=start_method)
    for actual, rows in zip(loader, batch().chunk(2), strict=True):
        assert_output(actual, item(rows))


def test_pin_memory_reaches_every_tensor(monkeypatch):
    # Pinning needs CUDA. The stub marks each tensor that it gets by negating it.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *args: -tensor)
    x = batch()
    out = Rich(x, Out(x + 1))
    assert_output(pin_memory(out), Rich(-x, Out(-x - 1)))
    assert out.sample is x


@pytest.mark.cuda
def test_pin_memory():
    (actual,) = DataLoader([item(row) for row in batch()], batch_size=4, pin_memory=True)
    assert_output(actual, item(batch()))
    assert actual.sample.is_pinned()
    assert actual.hidden["sample"].is_pinned()
