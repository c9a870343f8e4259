"""One of two gloo ranks, which evaluates under accelerate and under Lightning."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from modelkit import concatenate, gather
from tests.samples import Net, batch
from tests.tensors.ranks import run

# Seven samples fill neither the ranks nor their batches, so both libraries repeat some.
DATA = [{"id": i, "x": x, "file": f"{i}.png"} for i, x in enumerate(batch(7))]


def step(model, inputs):
    return {"id": inputs["id"], "file": inputs["file"], "out": model(inputs["x"])}


def under_accelerate(rank):
    from accelerate import Accelerator

    model, loader = Accelerator(cpu=True).prepare(Net(), DataLoader(DATA, batch_size=3))
    with torch.no_grad():
        own = concatenate(step(model, inputs) for inputs in loader)
    return len(own["file"]), gather(own, index="id")


def under_lightning(rank):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.outputs = Net(), []

        def validation_step(self, inputs):
            self.outputs.append(step(self.model, inputs))

        def on_validation_epoch_end(self):
            own = concatenate(self.outputs)
            self.result = len(own["file"]), gather(own, index="id")

    task, plugins = Task(), TorchElasticEnvironment()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", plugins=plugins, barebones=True
    )
    trainer.validate(task, DataLoader(DATA, batch_size=3), verbose=False)
    return task.result


if __name__ == "__main__":
    run({"accelerate": under_accelerate, "lightning": under_lightning}, Path(sys.argv[1]))
