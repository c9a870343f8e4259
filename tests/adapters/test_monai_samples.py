"""A field's key, such as "pred.logits", in a loop of one's own."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from monai import transforms as T

from modelkit.adapters.monai import decollate
from tests.adapters.test_monai_inference import Seg
from tests.samples import Out

LOGITS = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
ARGMAX = T.AsDiscreted("pred.logits", argmax=True)
CLASSES = LOGITS[1].argmax(0, keepdim=True).float()


@pytest.fixture
def sample():
    return decollate({"pred": Seg(LOGITS, -LOGITS), "name": ["a", "b"]})[1]


@pytest.mark.parametrize("transform", [ARGMAX, T.Compose([copy.deepcopy, ARGMAX])])
def test_a_transform_takes_the_key_and_update_writes_the_field(sample, transform):
    result = transform(sample)
    assert torch.equal(result["pred.logits"], CLASSES)
    assert torch.equal(sample["pred"].logits, LOGITS[1])
    sample.update(result)
    assert sample["pred"] == Seg(CLASSES, -LOGITS[1])
    assert sample["pred"].logits is sample["pred.logits"]


@pytest.mark.parametrize(
    "read",
    [
        dict,
        lambda sample: {**sample},
        lambda sample: dict(sample.items()),
        lambda sample: dict(zip(sample, sample.values(), strict=True)),
        lambda sample: {key: sample.get(key) for key in ("pred.logits", "pred.extra")},
        lambda sample: pickle.loads(pickle.dumps(sample)),
    ],
)
def test_the_keys_follow_the_output(sample, read):
    output = sample["pred"]
    output.update(logits=1, features=None, extra=2)
    assert ("pred.features" in sample, "pred.extra" in sample) == (False, True)
    values = read(sample)
    assert (values["pred.logits"], values["pred.extra"]) == (1, 2)
    assert "pred.features" not in values


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda out: out | {"extra": out.logits}, Seg(CLASSES, -LOGITS[1], CLASSES)),
        (lambda out: out.update(extra=out.logits) or out, Seg(CLASSES, -LOGITS[1], CLASSES)),
        (lambda out: out.logits, CLASSES),
    ],
    ids=["copied", "in place", "replaced"],
)
def test_a_transform_of_the_whole_output_needs_a_step_of_its_own(sample, change, expected):
    whole, other = T.Lambdad("pred", change), copy.deepcopy(sample)
    with pytest.raises(ValueError, match=r"Both 'pred' and 'pred.logits'.*sample.update"):
        other.update(T.Compose([ARGMAX, whole])(other))
    for transform in ARGMAX, whole:
        sample |= transform(sample)
    torch.testing.assert_close(sample["pred"], expected)


def test_samples_do_not_share_an_output_that_has_no_batch_dimension():
    first, second = decollate({"pred": Seg(torch.tensor(1.0)), "image": LOGITS})
    first["pred.logits"] = 2
    assert (first["pred"].logits, second["pred"].logits) == (2, 1)


def test_a_key_of_the_batch_is_not_overwritten():
    with pytest.raises(ValueError, match=r"'pred.logits' that differs.*Rename"):
        decollate({"pred": Seg(LOGITS), "pred.logits": -LOGITS})
    assert decollate({"pred": Seg(LOGITS), "pred.logits": LOGITS})[1]["pred"] == Seg(LOGITS[1])


def test_a_sample_that_0_3_0_pickled_opens():
    stored = (Path(__file__).parent / "stored" / "sample.pkl").read_bytes()
    assert b"_engines" in stored
    sample = pickle.loads(stored)
    assert dict(sample) == {"pred": Out(1), "loss": 0.5, "pred.sample": 1}
    sample["pred.sample"] = 2
    assert sample["pred"] == Out(2)
