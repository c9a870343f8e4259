"""Load a sharded checkpoint, find out where training's memory goes, cut it, train and evaluate."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

import modelkit

STEPS, BATCH, SIZE = 40, 8, 16


class Segmentation(modelkit.ModelOutput):
    logits: Tensor
    loss: Tensor | None = None


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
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


def noisy_discs(count: int) -> dict[str, Tensor]:
    y, x = (torch.rand(2, count, 1, 1) * SIZE).unbind()
    axis = torch.arange(SIZE)
    disc = (axis[:, None] - y) ** 2 + (axis - x) ** 2 < (SIZE / 3) ** 2
    return {"image": (disc + torch.randn(disc.shape) / 2)[:, None], "label": disc.long()}


def load(model: nn.Module) -> None:
    print("1. Load a sharded checkpoint that DataParallel saved, for another number of classes")
    with tempfile.TemporaryDirectory() as folder:
        save_torch_state_dict(nn.DataParallel(UNet(9)).state_dict(), folder, max_shard_size="20KB")
        report = modelkit.load_state_dict(model, folder, ignore="head")
        shards = len(list(Path(folder).glob("*.safetensors")))
    print(f"Loaded {shards} shards, and left alone only {report.ignored_keys}.")


def shrink(model: nn.Module) -> None:
    print("\n2. See what training keeps for backward, on 4 images of 256 x 256")
    # A recent CUDA build of torch can answer for a GPU that is not there.
    simulate = "cuda" if torch.backends.cuda.is_built() and torch.__version__ >= "2.10" else None
    inputs = (torch.zeros(4, 1, 256, 256),)
    options = {"dtype": torch.bfloat16, "simulate": simulate}
    before = modelkit.amp.audit(model, inputs, **options)
    print(before)

    print("\n3. Follow the advice")
    assert before.advice is not None
    exec(before.advice, {"modelkit": modelkit, "model": model})
    after = modelkit.amp.audit(model, inputs, **options)
    share = sum(after.saved_bytes.values()) / sum(before.saved_bytes.values())
    print(f"It now keeps {share:.0%} of that.")


def train(model: nn.Module) -> None:
    print("\n4. Train in bfloat16")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(STEPS + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**modelkit.move_to(noisy_discs(BATCH), model)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:2} of {STEPS}  loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def evaluate(model: nn.Module) -> None:
    print("\n5. Join an epoch's outputs")
    data = noisy_discs(100)
    epoch = modelkit.concatenate(model(**batch) for batch in modelkit.split(data, BATCH))
    for name, tensor in modelkit.named_tensors(epoch):
        print(f"{type(epoch).__name__}.{name}: {tuple(tensor.shape)}")
    print(f"{(epoch.logits.argmax(1) == data['label']).float().mean():.0%} of pixels are right.")


if __name__ == "__main__":
    torch.manual_seed(0)
    unet = UNet(classes=2)
    for stage in load, shrink, train, evaluate:
        stage(unet)
