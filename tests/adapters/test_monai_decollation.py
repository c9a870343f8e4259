"""Within an output, `decollate` finds the samples as `split` does."""

import dataclasses
import re
from typing import Any

import pytest
import torch
from monai.engines import SupervisedEvaluator
from torch.distributions import Independent, Normal

from modelkit import ModelOutput, named_tensors
from modelkit.adapters.monai import decollate, decollate_outputs
from tests.adapters.test_monai_inference import Net, Seg


@dataclasses.dataclass
class Head:
    score: torch.Tensor


class Found(
    ModelOutput, per_sample="boxes", dims={"scales": 0, "state": 1, "anchors": None, "names": None}
):
    logits: torch.Tensor
    boxes: list
    scales: list
    hidden: tuple
    state: torch.Tensor
    anchors: torch.Tensor
    names: list
    files: list
    head: Head


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_class_keywords_hold_at_any_batch_size(size):
    x = torch.rand(size, 2, 2, requires_grad=True)
    files = [f"{index}.nii" for index in range(size)]
    output = Found(
        x, list(x), [x, -x], (x, -x), x.transpose(0, 1), x[0], ["a", "b"], files, Head(x)
    )
    evaluator = SupervisedEvaluator("cpu", [{"image": x}], Net(lambda _: output))
    decollate_outputs(evaluator)
    evaluator.run()
    expected = [
        Found(row, row, [row, -row], (row, -row), row, x[0], ["a", "b"], file, Head(row))
        for row, file in zip(x, files, strict=True)
    ]
    assert decollate(output) == [each["pred"] for each in evaluator.state.output] == expected
    assert not any(tensor.requires_grad for _, tensor in named_tensors(decollate(output)))


def test_a_list_that_fits_two_readings_is_refused_and_the_advice_works():
    x = torch.rand(2, 2, 3)
    with pytest.raises(ValueError, match=r"(?s)Seg.*extra can be read.*class statement") as error:
        decollate(Seg(x, extra=[x[0], x[1]]))
    per_sample, dims = re.findall(r"pass (\S+=.*?)\.(?: |\n)", str(error.value))
    for option, expected in (per_sample, x[1]), (dims, [x[0, 1], x[1, 1]]):
        scope = {"ModelOutput": ModelOutput, "Any": Any}
        exec(f"class Seg(ModelOutput, {option}):\n logits: Any\n extra: Any", scope)
        last = decollate(scope["Seg"](x, [x[0], x[1]]))[1]
        torch.testing.assert_close(last.extra, expected)


def test_a_distribution_keeps_its_tensors_and_its_event_shape():
    x = torch.rand(2, 3)
    last = decollate(Seg(Normal(x[:, 0], 1.0), Independent(Normal(x, 1.0), 1)))[1]
    assert (last.logits.batch_shape, last.features.batch_shape) == ((), ())
    torch.testing.assert_close(last.logits.log_prob(x[0, 0]), Normal(x[1, 0], 1).log_prob(x[0, 0]))
    torch.testing.assert_close(last.features.log_prob(x[0]), Normal(x[1], 1).log_prob(x[0]).sum())


def test_empty_lists_and_batches():
    assert decollate(Seg(torch.ones(2), extra=[])) == [Seg(1.0, extra=[])] * 2
    assert decollate(Seg(torch.ones(0, 3))) == []


def test_around_an_output_a_list_of_tensors_holds_fields_as_in_monai():
    x = torch.rand(2, 2)
    batch = {"pred": Seg(x), "views": [x, -x], "ids": x.numpy(), "prior": Normal(x, 1.0)}
    last = decollate(batch)[1]
    assert torch.equal(last["prior"].mean, x[1])
    torch.testing.assert_close((last["views"], last["ids"]), ([x[1], -x[1]], x[1].numpy()))
    with pytest.raises(ValueError, match="disagree on the batch size"):
        decollate(batch | {"names": ["a"]})
