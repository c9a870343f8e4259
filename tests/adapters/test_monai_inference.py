import copy

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, MetaTensor, decollate_batch, list_data_collate
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.handlers import MeanDice
from monai.inferers import (
    Inferer,
    PatchInferer,
    SimpleInferer,
    SliceInferer,
    SlidingWindowInferer,
    SlidingWindowInfererAdapt,
    SlidingWindowSplitter,
    sliding_window_inference,
)
from torch import nn

from modelkit import ModelOutput
from modelkit.adapters.monai import OutputInferer, decollate, decollate_outputs
from tests.samples import assert_output


class Seg(ModelOutput):
    logits: torch.Tensor
    features: torch.Tensor | None = None
    extra: object = None


def network(x):
    return Seg(logits=x * 2, features=x.repeat_interleave(3, 1))


def scans(*shape):
    """Two scans that differ in their spacing and name."""
    return [
        MetaTensor(torch.rand(1, *shape), torch.eye(4) * (i + 1), {"name": f"scan {i}"})
        for i in range(2)
    ]


def assert_metadata(tensor, index):
    assert (tensor.meta["name"], tensor.affine[0, 0], tensor.is_batch) == (
        f"scan {index}",
        index + 1,
        False,
    )


def test_monai_alone_gives_plain_sorted_dicts_without_metadata():
    batch = list_data_collate(scans(8, 8))
    result = SlidingWindowInferer(4)(batch, network)
    assert (type(result), list(result)) == (dict, ["features", "logits"])
    assert "name" not in result["logits"].meta
    assert type(decollate_batch(network(batch))[0]) is dict


@pytest.mark.parametrize(
    "inferer",
    [
        SlidingWindowInferer(4, 3, overlap=0.5, mode="gaussian"),
        SlidingWindowInferer(16),
        SliceInferer(roi_size=(4, 4)),
        PatchInferer(SlidingWindowSplitter(4)),
        SimpleInferer(),
    ],
    ids=["windows", "padded", "slices", "patches", "simple"],
)
def test_type_order_values_and_metadata(inferer):
    batch = list_data_collate(scans(8, 8, 8))
    assert isinstance(OutputInferer(inferer), Inferer)
    output = OutputInferer(inferer)(batch, network)
    assert (type(output), list(output)) == (Seg, ["logits", "features"])
    for index, sample in enumerate(decollate(output)):
        assert (type(sample), list(sample)) == (Seg, ["logits", "features"])
        for name, tensor in sample.items():
            torch.testing.assert_close(tensor, network(batch)[name][index])
            assert_metadata(tensor, index)
    assert output.logits.meta is not batch.meta or isinstance(inferer, SimpleInferer)


def test_fields_that_share_memory_lists_constants_and_arguments():
    def shared(x, gain, *, shift):
        y = x * gain + shift
        return Seg(logits=y, features=y, extra={"scales": [y[:, :1], y[..., ::2, ::2]], "of": "ct"})

    x = torch.ones(1, 1, 8, 8)
    inferer = SlidingWindowInferer(4, overlap=0.5, mode="gaussian")
    stock = inferer(x, lambda x: dict.fromkeys("ab", x * 3))
    assert not torch.allclose(stock["b"], x * 3)
    output = OutputInferer(inferer)(x, shared, 2, shift=1)
    assert (type(output.logits), output.extra["of"]) == (torch.Tensor, "ct")
    for tensor in output.logits, output.features, *output.extra["scales"]:
        assert torch.allclose(tensor, torch.tensor(3.0))
    assert output.extra["scales"][1].shape == (1, 1, 4, 4)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 1), (2,)], ids=str)
@pytest.mark.parametrize(
    ("kind", "options", "in_call"),
    [
        (SlidingWindowInferer, {"buffer_steps": 1}, {}),
        (SlidingWindowInferer, {"buffer_steps": 2, "buffer_dim": 0}, {}),
        (SlidingWindowInferer, {}, {"buffer_steps": 1}),
        (SlidingWindowInfererAdapt, {}, {}),
    ],
)
def test_a_buffer_changes_no_map(kind, options, in_call, sizes):
    def maps(x):
        # Each window is centred, so the result depends on how the windows are weighted.
        x = x - x.mean((2, 3), keepdim=True)
        return [(x[..., ::s, ::s] + i).repeat(1, i + 1, 1, 1) for i, s in enumerate(sizes)]

    batch = list_data_collate(scans(8, 12))
    common = {"roi_size": 4, "sw_batch_size": 3, "overlap": 0.5, "mode": "gaussian"}
    inferer = kind(**common, **options)
    output = OutputInferer(inferer)(batch, lambda x: Seg(logits=maps(x)), **in_call)
    assert inferer.buffer_steps == options.get("buffer_steps")
    for index, actual in enumerate(output.logits):
        expected = SlidingWindowInferer(**common)(batch, lambda x, i=index: maps(x)[i])
        torch.testing.assert_close(actual, expected)
        assert actual.untyped_storage().nbytes() == actual.nbytes
        assert_metadata(decollate_batch(actual)[1], 1)


def test_maps_of_the_windows_size_go_through_the_buffer():
    def count(inferer, make):
        batches = []
        inferer(torch.rand(1, 1, 8, 8), lambda x: batches.append(len(x)) or make(x))
        return batches

    inferer = SlidingWindowInferer(4, 3, overlap=0, buffer_steps=1)
    assert count(OutputInferer(inferer), network) == count(inferer, torch.neg) == [2, 2]


def test_an_inferer_of_ones_own_cannot_spoil_fields_that_share_memory():
    inferer = OutputInferer(lambda x, net: sliding_window_inference(x, 4, 1, net, mode="gaussian"))
    output = inferer(torch.ones(1, 1, 8, 8), lambda x: Seg(*[x * 3] * 2))
    assert all(torch.allclose(tensor, torch.tensor(3.0)) for tensor in output.values())


class Net(nn.Module):
    def __init__(self, make=network):
        super().__init__()
        self.forward = make


WINDOWS, PATCHES = SlidingWindowInferer(4), PatchInferer(SlidingWindowSplitter(4))


@pytest.mark.parametrize(
    ("inferer", "extra", "message"),
    [
        (WINDOWS, lambda x: x.mean(), r"holds torch\.float32 of shape \(\)"),
        (WINDOWS, lambda x: x.mean((2, 3)), r"holds torch\.float32 of shape \(1, 1\)"),
        (WINDOWS, lambda x: x.flatten(2), r"holds torch\.float32 of shape \(1, 1, 16\)"),
        (WINDOWS, lambda x: torch.cat([x, x]), r"holds torch\.float32 of shape \(2, 1, 4, 4\)"),
        (WINDOWS, lambda x: [x > 0], r"holds torch\.bool"),
        (WINDOWS, lambda x: float(x.sum()), "differs between windows"),
        (PATCHES, lambda x: x.long(), r"holds torch\.int64"),
        (PATCHES, lambda x: x.mean(), r"holds torch\.float32 of shape \(\)"),
    ],
)
def test_the_error_shows_how_to_leave_out_what_cannot_be_stitched(inferer, extra, message):
    x, net = torch.rand(2, 1, 8, 8), Net(lambda x: Seg(x * 2, extra(x), extra(x)))
    inferer = copy.copy(inferer)
    with pytest.raises(ValueError, match=rf"Seg\.features {message}") as error:
        OutputInferer(inferer)(x, net)
    assert "To leave features, extra out" in str(error.value)
    scope = {"OutputInferer": OutputInferer, "inferer": inferer}
    exec(str(error.value).split("\n\n")[1], scope)
    assert_output(scope["infer"](x, net), Seg(x * 2))
    evaluator = SupervisedEvaluator("cpu", [{"image": x}], net, inferer=scope["infer"])
    decollate_outputs(evaluator)
    evaluator.run()
    assert_output(evaluator.state.output[1]["pred"], Seg(x[1] * 2))


def test_output_keys_lose_no_field():
    inferer = OutputInferer(PatchInferer(SlidingWindowSplitter(4), output_keys=["logits"]))
    x = torch.rand(1, 1, 8, 8)
    with pytest.raises(ValueError, match=r"dropped features from Seg.*leave them unset"):
        inferer(x, network)
    inferer.inferer.output_keys = None
    assert_output(inferer(x, network), network(x))


def test_other_results_pass_through():
    x, inferer = torch.rand(1, 1, 8, 8), OutputInferer(SlidingWindowInferer(4))
    torch.testing.assert_close(inferer(x, torch.neg), -x)
    assert type(inferer(x, lambda x: {"a": -x})) is dict
    assert OutputInferer(SimpleInferer())(x, lambda x: Seg(x, extra=x.sum())).extra == x.sum()
    with pytest.raises(TypeError, match="Pass an instance"):
        OutputInferer(SimpleInferer)


def test_decollate_agrees_with_monai_on_values():
    x = torch.rand(2, 3, requires_grad=True)
    scales = [x, x * 2, x * 3]
    extra = {"names": ["a", "b"], "scales": scales, "loss": x.sum(), "of": "ct", "ids": x[:, 0]}
    output = {"pred": Seg(logits=x, extra=extra), "step": 3}
    for ours, theirs in zip(decollate(output), decollate_batch(output), strict=True):
        assert type(ours["pred"]) is Seg
        assert ours["pred"] == Seg.from_dict(theirs["pred"])
        assert ours["step"] == theirs["step"] == 3
        assert not ours["pred"].logits.requires_grad
    assert output["pred"].logits is x


def test_decollate_keeps_nested_outputs_and_refuses_to_guess():
    x = torch.rand(2, 3)
    _, last = decollate(Seg(logits=x, features=Seg(x.sum()), extra=[Seg(x)]))
    assert last == Seg(x[1], Seg(x.sum().item()), [Seg(x[1])])
    assert decollate(Seg(x.numpy()))[1] == Seg(x[1].numpy())
    with pytest.raises(ValueError, match=r"Seg.*disagree.*2 in logits; 3 in features"):
        decollate(Seg(logits=x, features=x.T))
    with pytest.raises(ValueError, match="nothing with a batch dimension"):
        decollate(Seg(x.sum()))


def test_in_a_supervised_evaluator():
    data = [{"image": scan, "label": scan > 0.5} for scan in scans(8, 8)]
    dice = MeanDice(
        output_transform=lambda samples: (
            [sample["pred"].logits > 1 for sample in samples],
            [sample["label"] for sample in samples],
        )
    )
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(data, batch_size=2),
        Net(),
        inferer=OutputInferer(SlidingWindowInferer(4)),
        key_val_metric={"dice": dice},
        decollate=False,
    )

    @evaluator.on(IterationEvents.MODEL_COMPLETED)
    def split(engine):
        engine.state.output = decollate(engine.state.output)

    seen = []
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.extend(e.state.output))
    evaluator.run()
    assert evaluator.state.metrics["dice"] == 1
    assert [type(sample["pred"]) for sample in seen] == [Seg, Seg]
    assert_metadata(seen[1]["pred"].features, 1)
