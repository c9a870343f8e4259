import monai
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


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", [1, -1], ids=["set later", "set first"])
@pytest.mark.parametrize("loader", [DataLoader, monai.data.DataLoader], ids=["torch", "MONAI"])
def test_an_optional_field_that_only_some_items_set(loader, order, workers):
    def collated(outputs):
        items = [{"pred": [Rich(0, output)]} for output in outputs]
        (whole,) = loader(items, batch_size=2, num_workers=workers)
        return whole["pred"][0].hidden

    x = batch(2)
    with pytest.raises(ValueError, match=r"Out: items 0 and 1 .* have loss\. Set an optional"):
        collated([Out(x[0]), Out(x[1], x[1])][::order])
    assert_output(collated([Out(row, row) for row in x]), Out(x, x))
    assert_output(collated([Out(row) for row in x]), Out(x))


def test_monai_sees_outputs_that_are_the_items_themselves_only_as_dicts():
    x = batch(2)
    items = [Out(x[0]), Out(x[1], x[1])]
    assert list(monai.data.list_data_collate(items)) == ["sample"]
    with pytest.raises(ValueError, match="loss"):
        monai.data.list_data_collate([{"item": output} for output in items])


def test_monai_collates_the_metadata_in_an_output():
    scans = [monai.data.MetaTensor(row, meta={"name": str(i)}) for i, row in enumerate(batch(2))]
    output = monai.data.list_data_collate([{"item": Out(scan)} for scan in scans])["item"]
    assert (type(output), output.sample.meta["name"]) == (Out, ["0", "1"])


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
