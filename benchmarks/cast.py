"""Weight bytes and output error of `amp.cast`, beside `.to(dtype)` and `from_pretrained`."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import Tensor, nn

from modelkit import amp
from tests.cast import models


class Case(NamedTuple):
    name: str
    model: Any
    dtype: torch.dtype
    run: Callable[[Any, torch.dtype], Tensor]
    float32: tuple[str, ...] = ()


def cases() -> Iterator[Case]:
    tokens = torch.randint(64, (1, 4096))
    yield Case(
        "Llama at 4,096 positions", models.llama(), torch.bfloat16, lambda m, _: m(tokens).logits
    )
    text = {"input_ids": tokens[:, :64], "decoder_input_ids": tokens[:, 64:128]}
    yield Case("T5", models.t5(), torch.float16, lambda m, _: m(**text).logits)

    # Stable Diffusion's sizes.
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    ).eval()
    block, latent = "decoder.up_blocks.2.resnets.1", torch.randn(1, 4, 4, 4)
    vae.get_submodule(block).conv2.weight.mul_(1e6)
    yield Case(
        "VAE with one overflowing block",
        vae,
        torch.float16,
        lambda m, dtype: m.decode(latent.to(dtype)).sample,
        (block,),
    )
    image, prompt = torch.randn(2, 4, 16, 16), torch.randn(2, 8, 16)
    yield Case(
        "UNet with LoRA",
        models.add_lora(models.unet()),
        torch.bfloat16,
        lambda m, dtype: m(image.to(dtype), 500, prompt.to(dtype)).sample,
    )


def from_pretrained(model: Any, dtype: torch.dtype) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        if not getattr(model, "peft_config", None):
            model.save_pretrained(folder)
            is_text = isinstance(model, transformers.PreTrainedModel)
            option = "dtype" if is_text else "torch_dtype"
            return copy.deepcopy(type(model).from_pretrained(folder, **{option: dtype}))
        base = copy.deepcopy(model)
        base.unload_lora()
        loaded = models.add_lora(from_pretrained(base, dtype))
        loaded.load_state_dict(model.state_dict())
        return loaded


def size(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    for library in diffusers, transformers:
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    print("Each cell is the weights' bytes over float32's, and the output's error.\n")
    print("| Model | `.to(dtype)` | `from_pretrained` | `cast` |\n|---|---|---|---|")
    missed = []
    for name, model, dtype, run, float32 in cases():
        expected = run(model, torch.float32)
        halves = (
            copy.deepcopy(model).to(dtype),
            from_pretrained(model, dtype),
            amp.cast(copy.deepcopy(model), dtype, float32=float32),
        )
        sizes = [size(half) / size(model) for half in halves]
        errors = [models.error(run(half.eval(), dtype), expected) for half in halves]
        cells = (f"{share:.3f}, {error:.2%}" for share, error in zip(sizes, errors, strict=True))
        row = f"| {name}, {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |"
        print(row.replace("nan%", "NaN"))
        if not errors[2] < 1 or any(errors[2] > error for error in errors[:2]):
            missed.append(f"{name}: less exact than a peer")
        if sizes[2] > 1.05 * sizes[1]:
            missed.append(f"{name}: over 5% larger than from_pretrained")
    for miss in missed:
        print("Missed:", miss)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
