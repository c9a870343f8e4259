"""An engine gives for a network's output what it gives for the plain tensor in it."""

import copy
import logging.handlers
import pickle
import re
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import (
    EnsembleEvaluator,
    IterationEvents,
    SupervisedEvaluator,
    SupervisedTrainer,
)
from monai.handlers import (
    ClassificationSaver,
    DecollateBatch,
    MeanDice,
    MetricsSaver,
    PostProcessing,
    StatsHandler,
    from_engine,
)
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceLoss
from torch import nn

from modelkit.adapters.monai import decollate, decollate_outputs
from tests.adapters.test_monai_inference import Seg


class Plain(nn.Module):
    """Finds the voxels above 0.5, without a fault."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(4.0))

    def forward(self, x):
        return torch.cat([0.5 - x, x - 0.5], 1) * self.gain


class Structured(Plain):
    def forward(self, x):
        return Seg(logits=super().forward(x), features=x * 2)


# Each network, and the key that its logits have in a sample
NETWORKS = (Plain, "pred"), (Structured, "pred.logits")


@pytest.fixture
def scans(tmp_path):
    """Five files with different origins, so batches of two end in a smaller one."""
    random, files = np.random.default_rng(0), []
    for index in range(5):
        affine = np.diag([-1.0, 1, 2, 1])
        affine[:3, 3] = index
        image = random.random((6, 6, 4), dtype=np.float32)
        files.append({key: tmp_path / f"{key}{index}.nii.gz" for key in ("image", "label")})
        for key, values in ("image", image), ("label", (image > 0.5).astype(np.uint8)):
            nibabel.save(nibabel.Nifti1Image(values, affine), files[-1][key])
    return files


def load():
    return T.LoadImaged(["image", "label"], ensure_channel_first=True)


def dice(key):
    return {"dice": MeanDice(output_transform=from_engine([key, "label"]))}


def prepared(engine, network):
    if network is not Plain:
        decollate_outputs(engine)
    return engine


def collect(engine):
    samples = []
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: samples.extend(engine.state.output)
    )
    engine.run()
    return samples


@pytest.fixture
def statistics():
    """Gives what the handlers that are named "stats" have logged since it was last called."""
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("stats").addHandler(handler)

    def read():
        lines = [record.getMessage() for record in handler.buffer]
        handler.flush()
        assert lines
        return lines

    yield read
    logging.getLogger("stats").removeHandler(handler)


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"inferer": SlidingWindowInferer(4, 3)},
        lambda: {"compile": True, "compile_kwargs": {"backend": "eager"}},
    ],
    ids=["simple", "windows", "compiled"],
)
def test_an_evaluator_that_inverts_scores_and_saves(options, scans, tmp_path, statistics):
    results = []
    for network, key in NETWORKS:
        folder = tmp_path / network.__name__
        before = T.Compose(
            [load(), T.Orientationd("image", "RAS", labels=None), T.SpatialPadd("image", (8, 8, 8))]
        )
        after = [
            T.Activationsd(key, softmax=True),
            T.Invertd(key, before, orig_keys="image", nearest_interp=False),
            T.AsDiscreted(key, argmax=True),
            T.SaveImaged(key, output_dir=folder, separate_folder=False, print_log=False),
        ]
        handlers = [
            StatsHandler(iteration_log=False, name="stats"),
            MetricsSaver(
                folder,
                metric_details="*",
                batch_transform=lambda batch: [sample["image"].meta for sample in batch],
            ),
        ]
        arguments = options()
        if network is Plain:
            # MONAI's own compile=True fails on a batch of several images that come from files.
            arguments.pop("compile", None)
        evaluator = SupervisedEvaluator(
            "cpu",
            DataLoader(Dataset(scans, before), batch_size=2),
            network(),
            postprocessing=T.Compose(after),
            key_val_metric=dice(key),
            val_handlers=handlers,
            **arguments,
        )
        samples = collect(prepared(evaluator, network))
        assert evaluator.state.metrics["dice"] == 1
        for index, scan in enumerate(scans):
            saved = nibabel.load(folder / f"image{index}_trans.nii.gz")
            label = nibabel.load(scan["label"])
            assert np.array_equal(saved.get_fdata(), label.get_fdata())
            assert np.array_equal(saved.affine, label.affine)
        tables = {file.name: file.read_text() for file in folder.glob("*.csv")}
        assert "image4.nii.gz" in tables["dice_raw.csv"]
        results.append((tables, statistics()))
    assert results[0] == results[1]
    for sample, scan in zip(samples, scans, strict=True):
        assert (type(sample["pred"]), list(sample["pred"])) == (Seg, ["logits", "features"])
        assert sample["pred"].logits is sample["pred.logits"]
        assert torch.allclose(sample["pred"].features, sample["image"] * 2)
        assert sample["pred"].features.meta["filename_or_obj"] == str(scan["image"])


def test_a_trainer(scans, statistics):
    loss, results = DiceLoss(to_onehot_y=True, softmax=True), []
    for network, key in NETWORKS:
        net = network()
        trainer = SupervisedTrainer(
            "cpu",
            2,
            DataLoader(Dataset(scans, load()), batch_size=2),
            net,
            torch.optim.SGD(net.parameters(), lr=1),
            loss if network is Plain else lambda output, label: loss(output.logits, label),
            postprocessing=T.AsDiscreted(key, argmax=True),
            key_train_metric=dice(key),
            train_handlers=[
                StatsHandler(name="stats", output_transform=from_engine("loss", first=True))
            ],
        )
        samples = collect(prepared(trainer, network))
        assert (len(samples), trainer.state.metrics["dice"]) == (10, 1)
        results.append((net.gain.item(), [s["loss"] for s in samples], statistics()))
    assert results[0] == results[1]
    assert results[0][0] > 4
    assert re.search(r"Iter: 3/3 -- Loss: 0\.\d", "".join(results[0][2]))
    assert not samples[0]["pred"].features.requires_grad


def test_a_classifiers_saver(scans, tmp_path):
    for network, key in NETWORKS:
        net = network()
        net.register_forward_pre_hook(lambda _, args: args[0].mean((2, 3, 4)))
        saver = ClassificationSaver(
            tmp_path,
            f"{key}.csv",
            batch_transform=lambda batch: [sample["image"].meta for sample in batch],
            output_transform=from_engine(key),
        )
        loader = DataLoader(Dataset(scans, load()), batch_size=2)
        prepared(SupervisedEvaluator("cpu", loader, net, val_handlers=[saver]), network).run()
    plain, ours = ((tmp_path / f"{key}.csv").read_text() for _, key in NETWORKS)
    assert (ours, len(ours.splitlines())) == (plain, 5)


def images(count=3):
    data = [MetaTensor(torch.rand(1, 4, 4), meta={"name": index}) for index in range(count)]
    return DataLoader([{"image": x, "label": x > 0.5} for x in data], batch_size=2)


def test_a_handler_of_ones_own_comes_too_late_for_the_post_processing():
    def score(install):
        after = [T.Lambdad("pred", lambda out: out.logits), T.AsDiscreted("pred", argmax=True)]
        evaluator = SupervisedEvaluator(
            "cpu",
            images(1),
            Structured(),
            postprocessing=T.Compose(after),
            key_val_metric=dice("pred"),
            decollate=False,
        )
        install(evaluator)
        evaluator.run()
        return evaluator.state.metrics["dice"]

    def by_hand(engine):
        engine.add_event_handler(
            IterationEvents.MODEL_COMPLETED,
            lambda: setattr(engine.state, "output", decollate(engine.state.output)),
        )

    assert score(by_hand) < 0.9
    assert score(decollate_outputs) == 1


@pytest.mark.parametrize("event", ["MODEL_COMPLETED", "ITERATION_COMPLETED"])
def test_keys_and_fields_stay_in_step(event):
    whole = T.Lambdad("pred", lambda output: output | {"features": output.logits * 1})
    fields = [T.AsDiscreted("pred.logits", argmax=True), T.CopyItemsd("label", names="pred.extra")]

    def evaluate(*steps):
        handlers = [PostProcessing(T.Compose(step), event) for step in steps]
        return SupervisedEvaluator("cpu", images(), Structured(), val_handlers=handlers)

    with pytest.raises(ValueError, match=r"Both 'pred' and 'pred.logits'.*PostProcessing"):
        prepared(evaluate([*fields, whole]), Structured).run()
    evaluator = evaluate(fields, whole)
    decollate_outputs(evaluator)
    decollate_outputs(evaluator)
    samples = collect(evaluator)
    assert len(samples) == 3
    for sample in [*samples, copy.deepcopy(samples[0]), pickle.loads(pickle.dumps(samples[0]))]:
        output = sample["pred"]
        assert all(
            sample[f"pred.{name}"] is output[name] for name in ("logits", "features", "extra")
        )
        assert torch.equal(output.logits.bool(), sample["label"])
        assert torch.equal(output.extra, sample["label"])
        assert torch.equal(output.features.bool(), sample["label"])


def test_an_ensemble():
    keys = ["pred_0.logits", "pred_1.logits"]
    after = [T.MeanEnsembled(keys, output_key="mean"), T.AsDiscreted("mean", argmax=True)]
    evaluator = EnsembleEvaluator(
        "cpu",
        images(),
        [Structured(), Structured()],
        inferer=SlidingWindowInferer(2),
        postprocessing=T.Compose(after),
        key_val_metric=dice("mean"),
    )
    assert type(collect(prepared(evaluator, Structured))[2]["pred_1"]) is Seg
    assert evaluator.state.metrics["dice"] == 1


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.forward = make


def test_what_is_no_output_is_split_as_by_monai():
    loader = images()
    for make in torch.neg, lambda x: {"a": [x, -x], "loss": x.sum()}:
        ours, theirs = (SupervisedEvaluator("cpu", loader, Returns(make)) for _ in range(2))
        decollate_outputs(ours)
        torch.testing.assert_close(collect(ours), collect(theirs))
        torch.testing.assert_close(ours.state.batch, theirs.state.batch)


@pytest.mark.parametrize(
    ("make", "read", "expected"),
    [
        (lambda x: [Seg(x), Seg(-x)], lambda p: p[1].logits, torch.neg),
        (lambda x: {"main": Seg(-x)}, lambda p: p["main"].logits, torch.neg),
        (lambda x: Seg(torch.tensor(2.0)), lambda p: p.logits, lambda x: 2.0),
        (
            lambda x: Seg(x, extra=torch.distributions.Normal(-x, 1)),
            lambda p: p.extra.mean,
            torch.neg,
        ),
    ],
    ids=["list", "dict", "scalar", "distribution"],
)
def test_other_shapes_of_prediction(make, read, expected):
    samples = collect(prepared(SupervisedEvaluator("cpu", images(), Returns(make)), Returns))
    assert len(samples) == 3
    for sample in samples:
        torch.testing.assert_close(read(sample["pred"]), expected(sample["image"]))


@pytest.mark.parametrize("wrap", [lambda x: Seg(x), lambda x: [x, x]])
def test_an_iteration_of_ones_own(wrap):
    def step(engine, batch):
        engine.state.output = wrap(batch["image"])
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    evaluator = SupervisedEvaluator("cpu", images(), Plain(), iteration_update=step)
    samples = collect(prepared(evaluator, Structured))
    assert [(type(s), s[0].meta["name"]) for s in samples] == [(type(wrap(0)), i) for i in range(3)]


@pytest.mark.parametrize(("logits", "count"), [(torch.ones(2, 3), 2), (torch.tensor(1.0), 1)])
def test_an_iteration_that_returns_only_the_prediction(logits, count):
    def step(engine, batch):
        engine.state.output = {"pred": Seg(logits), "loss": torch.tensor(0.5)}
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    evaluator = SupervisedEvaluator("cpu", images(2), Plain(), iteration_update=step)
    prepared(evaluator, Structured).run()
    samples = evaluator.state.output if count > 1 else [evaluator.state.output]
    assert [(type(sample["pred"]), sample["loss"]) for sample in samples] == [(Seg, 0.5)] * count


@pytest.mark.slow
def test_the_adapter_does_not_need_ignite():
    code = "import sys; sys.modules['ignite'] = None; import modelkit.adapters.monai"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_bad_input():
    with pytest.raises(TypeError, match=r"call decollate\(output\)"):
        decollate_outputs(Seg(torch.ones(1)))
    evaluator = SupervisedEvaluator("cpu", images(), Structured(), decollate=False)
    handler = DecollateBatch()
    handler.attach(evaluator)
    with pytest.raises(ValueError, match=r"DecollateBatch handler.*Remove it"):
        decollate_outputs(evaluator)
    evaluator.remove_event_handler(handler, IterationEvents.MODEL_COMPLETED)
    assert [type(sample["pred"]) for sample in collect(prepared(evaluator, Seg))] == [Seg] * 3
    for rows in 1, 3:
        network = Returns(lambda _, rows=rows: Seg(torch.ones(rows, 2)))
        with pytest.raises(ValueError, match=f"pred holds {rows} samples, but the batch has 2"):
            prepared(SupervisedEvaluator("cpu", images(), network), Returns).run()
