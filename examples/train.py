"""Train a diffusers denoiser and a MONAI segmenter with one loop, on a CPU, in bfloat16."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import UNet2DModel
from monai.networks.nets import SegResNet
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from modelkit import ModelOutput, module_device, module_dtype, move_to, named_parameters, unwrap

STEPS, BATCH, SIZE = 30, 8, 16


class DenoiserOutput(ModelOutput):
    noise: Tensor
    loss: Tensor | None = None


class SegmenterOutput(ModelOutput):
    logits: Tensor
    mask: Tensor
    loss: Tensor | None = None


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet2DModel(
            in_channels=1,
            out_channels=1,
            block_out_channels=(16, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            norm_num_groups=4,
        )

    def forward(self, image: Tensor, step: Tensor, target: Tensor | None = None) -> DenoiserOutput:
        noise = self.unet(image, step).sample
        return DenoiserOutput(noise, loss=None if target is None else F.mse_loss(noise, target))


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = SegResNet(spatial_dims=2, blocks_down=(1, 1), blocks_up=(1,))

    def forward(self, image: Tensor, target: Tensor | None = None) -> SegmenterOutput:
        logits = self.net(image)
        out = SegmenterOutput(logits=logits, mask=logits.argmax(1))
        if target is not None:
            out.loss = F.cross_entropy(logits, target)
        return out


def discs() -> Tensor:
    """Images of one random disc each. They are float64, as data from NumPy often is."""
    y, x = (torch.rand(2, BATCH, 1, 1, 1) * SIZE).unbind()
    axis = torch.arange(SIZE)
    return ((axis[:, None] - y) ** 2 + (axis - x) ** 2 < (SIZE / 3) ** 2).double()


def denoising_batch() -> dict[str, Tensor]:
    clean, step = discs(), torch.randint(200, 1000, (BATCH,))
    noise, level = torch.randn_like(clean), step.view(-1, 1, 1, 1) / 1000
    return {
        "image": (1 - level).sqrt() * clean + level.sqrt() * noise,
        "step": step,
        "target": noise,
    }


def segmentation_batch() -> dict[str, Tensor]:
    clean = discs()
    return {"image": clean + 0.3 * torch.randn_like(clean), "target": clean[:, 0].long()}


def train(model: nn.Module, next_batch: Callable[[], dict[str, Tensor]]) -> None:
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    optimizer = torch.optim.AdamW(named_parameters(model, unwrap=True), lr=5e-3)
    model, optimizer = accelerator.prepare(model, optimizer)

    dtype, device = module_dtype(model), module_device(model)
    print(f"{type(unwrap(model)).__name__} in {type(model).__name__} takes {dtype} on {device}")
    for step in range(STEPS + 1):
        # Only floating tensors are cast: timesteps and class labels stay integers.
        batch = move_to(next_batch(), model, dtype=dtype)
        out = model(**batch)  # accelerate takes the output apart and rebuilds it in float32.
        accelerator.backward(out.loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"  step {step:2}  loss {out.loss.item():.3f}")
    print(f"  {type(out).__name__} with keys {list(out)}")


def main() -> None:
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(DistributedDataParallel(Denoiser()), denoising_batch)
    finally:
        dist.destroy_process_group()
    # The eager backend traces the whole model as the default does, but needs no C++ compiler.
    train(torch.compile(Segmenter(), fullgraph=True, backend="eager"), segmentation_batch)


if __name__ == "__main__":
    main()
