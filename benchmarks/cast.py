"""Weight bytes, output error and time of `amp.cast`, beside `.to(dtype)` and `from_pretrained`."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import Tensor, nn

from benchmarks.figures import Figure, finish
from benchmarks.modules import ratio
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
    # Here the three differ only by rounding, and one random model's errors vary more than that.
    for _ in range(8):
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


def measure(case: Case) -> list[list[float]]:
    """The sizes, and then the errors, of `.to(dtype)`, `from_pretrained` and `cast`."""
    _, model, dtype, run, float32 = case
    expected = run(model, torch.float32)
    halves = (
        copy.deepcopy(model).to(dtype),
        from_pretrained(model, dtype),
        amp.cast(copy.deepcopy(model), dtype, float32=float32),
    )
    return [
        [size(half) / size(model) for half in halves],
        [models.error(run(half.eval(), dtype), expected) for half in halves],
    ]


def host_time() -> Figure:
    """A tiny Llama's time is nearly all Python's, so this is the most that `float32=` can cost."""
    model, tokens = models.llama(), torch.randint(64, (1, 4))
    plain = copy.deepcopy(model).half()
    amp.cast(model, torch.float16, float32="model.layers.1.mlp.down_proj")
    value = ratio(lambda: model(tokens), lambda: plain(tokens))
    return Figure("cast with float32=, tiny Llama: time", value, 3, ".half()")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    for library in diffusers, transformers:
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    print("Each cell is the weights' bytes over float32's, and the output's error.\n")
    print("| Model | `.to(dtype)` | `from_pretrained` | `cast` |\n|---|---|---|---|")
    figures = []
    for (name, dtype), draws in itertools.groupby(cases(), lambda case: (case.name, case.dtype)):
        found = torch.tensor([measure(case) for case in draws], dtype=torch.float64)
        sizes, errors = found.mean(0).tolist()
        cells = (f"{share:.3f}, {error:.2%}" for share, error in zip(sizes, errors, strict=True))
        row = f"| {name}, {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |"
        print(row.replace("nan%", "NaN"))
        # A peer that gives NaN counts as wholly wrong.
        best = min(error if error < 1 else 1.0 for error in errors[:2])
        figures += [
            Figure(
                f"cast, {name}: error", errors[2] / best, 1, "the better of .to and from_pretrained"
            ),
            Figure(f"cast, {name}: bytes", sizes[2] / sizes[1], 1.05, "from_pretrained"),
        ]
    finish([*figures, host_time()])


if __name__ == "__main__":
    main()
