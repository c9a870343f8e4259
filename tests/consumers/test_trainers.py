"""accelerate, transformers' Trainer and Lightning."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import concatenate, send_to_device
from lightning.fabric.utilities import move_data_to_device
from torch.utils.data import DataLoader, default_collate

from tests.samples import Net, Out, Pair, Rich, assert_output, batch


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def nested(x):
    return Rich(x, Out(x + 1), extras={"a": x * 2}, scale=x[:, 0])


def test_accelerate_mixed_precision():
    with torch.autocast("cpu", torch.bfloat16):
        half = Net()(batch())
    assert half.sample.dtype == torch.bfloat16
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(Net())
    expected = Pair(half.sample.float(), half.hidden.float(), loss=half.loss.float())
    assert_output(model(batch()), expected)


def test_accelerate_prepared_loader():
    loader = DataLoader([Out(row) for row in batch()], batch_size=4)
    (actual,) = Accelerator(cpu=True).prepare(loader)
    assert_output(actual, Out(batch()))


@pytest.mark.parametrize("move", [send_to_device, move_data_to_device])
def test_transfer(move):
    out = nested(batch())
    assert_output(move(out, "cpu"), nested(batch()))
    assert_output(move(out, "meta"), nested(batch().to("meta")))
    assert_output(out, nested(batch()))


def test_accelerate_concatenate():
    assert_output(concatenate([nested(rows) for rows in batch().chunk(2)]), nested(batch()))


class Regressor(Net):
    def forward(self, x, labels):
        sample = super().forward(x).sample
        return Out(sample, (sample - labels).square().mean())


X, LABELS = batch(), batch(seed=2)[:, :2]


def after_one_step():
    model = Regressor()
    model(X, LABELS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def test_transformers_trainer(tmp_path):
    model = Regressor()
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=2,
        learning_rate=0.1,
        optim="sgd",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    data = [{"x": x, "labels": labels} for x, labels in zip(X, LABELS, strict=True)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    torch.testing.assert_close(model.state_dict(), after_one_step().state_dict())

    expected = after_one_step()(X, LABELS)
    _, output = trainer.compute_loss(model, {"x": X, "labels": LABELS}, return_outputs=True)
    assert_output(output, expected)
    result = trainer.predict(data)
    torch.testing.assert_close(torch.from_numpy(result.predictions), expected.sample)
    assert result.metrics["test_loss"] == pytest.approx(expected.loss.item())


def test_the_trainers_evaluation_is_told_to_ignore_strings(tmp_path):
    class WithFiles(Out):
        files: list | None = None

    class Named(Regressor):
        def forward(self, x, labels, files):
            return WithFiles(super().forward(x, labels), files=files)

    data = [{"x": x, "labels": y, "files": "a.png"} for x, y in zip(X, LABELS, strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, eval_strategy="epoch", use_cpu=True, save_strategy="no"
    )
    trainer = transformers.Trainer(Named(), arguments, default_collate, data, data)
    with pytest.raises(TypeError, match="str"):
        trainer.predict(data)
    expected = Regressor()(X, LABELS)
    result = trainer.predict(data, ignore_keys=["files"])
    torch.testing.assert_close(torch.from_numpy(result.predictions), expected.sample)
    metrics = trainer.evaluate(ignore_keys=["files"])
    assert metrics["eval_loss"] == pytest.approx(expected.loss.item())
    trainer.train(ignore_keys_for_eval=["files"])
    assert any("eval_loss" in entry for entry in trainer.state.log_history)


def test_lightning(tmp_path):
    seen = {}

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regressor()

        def training_step(self, inputs):
            seen["batch"] = inputs
            return self.model(inputs.sample, inputs.hidden)

        def predict_step(self, inputs):
            return self.model(inputs.sample, inputs.hidden)

        def on_train_batch_end(self, outputs, *_):
            seen["outputs"] = outputs

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    task = Task()
    loader = DataLoader([Pair(*row) for row in zip(X, LABELS, strict=True)], batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, barebones=True, default_root_dir=tmp_path
    )
    trainer.fit(task, loader)
    assert_output(seen["batch"], Pair(X, LABELS))
    torch.testing.assert_close(seen["outputs"], dict(Regressor()(X, LABELS)))
    torch.testing.assert_close(task.model.state_dict(), after_one_step().state_dict())
    assert_output(trainer.predict(task, loader)[0], after_one_step()(X, LABELS))
