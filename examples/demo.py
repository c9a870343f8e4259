"""modelkit's calls in one small training and evaluation loop, in the order of the README."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modelkit

STEPS, BATCH, SIZE = 40, 8, 16


class Segmentation(modelkit.ModelOutput):
    logits: Tensor
    loss: Tensor | None = None


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.top = block(1, 16)
        self.bottom = nn.Sequential(block(16, 16, stride=2), nn.Upsample(scale_factor=2))
        self.join = block(32, 16)
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, image: Tensor, label: Tensor | None = None) -> Segmentation:
        top = self.top(image)
        logits = self.head(self.join(torch.cat([top, self.bottom(top)], dim=1)))
        return Segmentation(logits, loss=None if label is None else F.cross_entropy(logits, label))


def noisy_discs(count: int) -> dict:
    y, x = (torch.rand(2, count, 1, 1) * SIZE).unbind()
    axis = torch.arange(SIZE)
    disc = (axis[:, None] - y) ** 2 + (axis - x) ** 2 < (SIZE / 3) ** 2
    image = (disc + torch.randn(disc.shape) / 2)[:, None]
    return {"image": image, "label": disc.long(), "file": [f"{i}.png" for i in range(count)]}


def ask(model: nn.Module) -> None:
    print("1. An output is rebuilt from pairs, as libraries do, and does not nest")
    output = model(torch.zeros(1, 1, SIZE, SIZE))
    print(type(output)(list(output.items())))

    print("\n2. The dtype and the device, asked through a wrapper")
    print(modelkit.module_dtype(model), modelkit.module_device(model))

    print("\n3. Names, without the wrapper's and without the bias that is None")
    print([name for name, _ in modelkit.named_parameters(model, unwrap=True)][:3])


def cut(model: nn.Module, data: dict) -> list[dict]:
    print("\n4. A data set is moved and cut whole")
    batches = list(modelkit.split(modelkit.move_to(data, model), BATCH))
    print(f"{len(batches)} batches. The last has {batches[-1]['file']}.")
    return batches


def load(model: nn.Module) -> None:
    print("\n5. A checkpoint of a bare model, for another number of classes")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "old.pt")
        torch.save({"epoch": 3, "model": UNet(classes=9).state_dict()}, path)
        report = modelkit.load_state_dict(model, path, ignore="head")
    print(f"Loaded all but {report.ignored_keys}.")


def shrink(model: nn.Module) -> None:
    print("\n6. What training keeps for backward, on 4 images of 256 x 256")
    # A recent CUDA build of torch can answer for a GPU that is not there.
    simulate = "cuda" if torch.backends.cuda.is_built() and torch.__version__ >= "2.10" else None
    inputs = (modelkit.move_to(torch.zeros(4, 1, 256, 256), model),)
    options = {"dtype": torch.bfloat16, "simulate": simulate}
    before = modelkit.amp.audit(model, inputs, **options)
    modelkit.amp.optimize(model, recompute=True)
    after = modelkit.amp.audit(model, inputs, **options)
    sizes = [sum(report.saved_bytes.values()) for report in (before, after)]
    print(f"{sizes[0] >> 20} MiB. After amp.optimize, {sizes[1] / sizes[0]:.0%} of that.")


def train(model: nn.Module) -> None:
    print("\n7. Train in bfloat16")
    optimizer = torch.optim.AdamW(modelkit.named_parameters(model), lr=5e-3)
    for step in range(STEPS + 1):
        batch = modelkit.move_to(noisy_discs(BATCH), model)
        with torch.autocast(modelkit.module_device(model).type, torch.bfloat16):
            loss = model(batch["image"], batch["label"]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:2} of {STEPS}  loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def evaluate(model: nn.Module, batches: list[dict]) -> None:
    print("\n8. Join an epoch, and take its worst samples")
    data = modelkit.concatenate(batches)
    epoch = modelkit.concatenate(model(batch["image"]) for batch in batches)
    right = (epoch.logits.argmax(1) == data["label"]).float().mean((1, 2))
    worst = modelkit.take(data, right.argsort()[:3])
    print(f"{right.mean():.0%} of pixels are right. The worst are {worst['file']}.")


if __name__ == "__main__":
    torch.manual_seed(0)
    unet = nn.DataParallel(UNet(classes=2), device_ids=[0])
    ask(unet)
    validation = cut(unet, noisy_discs(100))
    load(unet)
    shrink(modelkit.unwrap(unet))
    train(unet)
    evaluate(unet, validation)
