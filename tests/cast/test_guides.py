"""What the guides say would go wrong does, and what they advise in passing works."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from diffusers import StableDiffusionXLPipeline

from modelkit.amp import cast
from tests.cast.models import wide_names

GUIDES = Path(__file__).parents[2] / "docs" / "guides"


def follow(name):
    """Run a guide, and return its variables."""
    scope = {}
    exec(
        "".join(re.findall(r"^```python\n(.*?)^```", (GUIDES / name).read_text(), re.M | re.S)),
        scope,
    )
    return scope


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:`upcast_vae` is deprecated")
def test_the_vae_runs_in_half_and_only_the_guides_round_trip_keeps_it_finite():
    guide = follow("diffusion.md")
    pipeline, draw, seen = guide["loaded"], guide["draw"], []
    assert wide_names(pipeline.vae) == {f"{guide['KEPT']}.{key}" for key in ("weight", "bias")}
    layer = pipeline.vae.decoder.conv_in
    layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    draw(pipeline)
    pipeline.vae.register_to_config(force_upcast=True)
    draw(pipeline)
    assert seen == [torch.float16, torch.float32]
    options = {"torch_dtype": torch.float16, **guide["NO_TEXT"]}
    assert draw(StableDiffusionXLPipeline.from_pretrained("half", **options)).isnan().any()


def test_pefts_own_loader_gives_the_same_model():
    guide = follow("lora.md")
    expected = guide["forward"](guide["model"]).logits
    base = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    model = cast(peft.PeftModel.from_pretrained(base, "adapter"), torch.bfloat16)
    assert torch.equal(guide["forward"](model.bfloat16().eval()).logits, expected)
