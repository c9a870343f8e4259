"""Record a release: `python write.py <its checkout> <its version>`, with it on PYTHONPATH.

Copy this folder into that checkout first, so that the stored classes are found under these names.

The files stand for users' programs and files. Never write one of them again. Keep every release's
`.pt`, and only the last release's `.json`.
"""

import io
import json
import re
import sys
from pathlib import Path

import torch
from diffusers import UNet2DModel
from diffusers.models.normalization import RMSNorm
from monai.networks.nets import DiffusionModelUNet, SegResNet
from torch import nn

import modelkit
from modelkit import amp
from modelkit.adapters import diffusers, monai
from tests.releases.stored.classes import Blocks, Exported, Mixture, Prediction


def programs(checkout):
    """The code on each page of the docs, and what the page says that it prints."""
    pages = {}
    for page in [checkout / "README.md", *checkout.glob("docs/**/*.md")]:
        code, printed = (
            "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
            for language in ("python", "text")
        )
        if code:
            pages[page.name] = {"code": code, "printed": printed}
    return {"pages": pages}


def optimised_models():
    torch.manual_seed(0)
    sizes = {"in_channels": 1, "out_channels": 1, "norm_num_groups": 2}
    layers = nn.Conv2d(1, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=2)
    theirs = UNet2DModel(block_out_channels=(8,) * 4, layers_per_block=1, **sizes)
    ours = DiffusionModelUNet(2, 1, 1, 1, (4, 4), (False, True), 2, num_head_channels=4)
    image, step = torch.randn(1, 1, 8, 8), torch.tensor([5])
    segmenter, tokens = SegResNet(2, 8, blocks_down=(1, 1), blocks_up=(1,)), torch.randn(2, 5, 8)
    pair = nn.Sequential(nn.Conv2d(1, 4, 1), nn.InstanceNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))
    rms = nn.Sequential(nn.Linear(8, 8), RMSNorm(8, 1e-6), nn.Linear(8, 8))
    models = {
        "core": (amp.optimize(nn.Sequential(*layers), float32="0", recompute=True), (image,)),
        "diffusers": (diffusers.optimize(theirs, recompute=True), (image, step)),
        "monai": (monai.optimize(ours, recompute=True, upcast_embeddings=True), (image, step)),
        "norms": (amp.optimize(Blocks(), recompute=True, functional="head"), (tokens,)),
        "diffusers' RMSNorm": (diffusers.optimize(rms), (tokens,)),
        "fused": (amp.optimize(pair, recompute=True, fused=True), (image,)),
        "fused, monai": (monai.optimize(segmenter, recompute=True, fused=True), (image,)),
    }
    found = {}
    for name, (model, inputs) in models.items():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) / 10)
            found[name] = model, inputs, model(*inputs)[0], modelkit.state_dict(model)
    return found


def cast_model():
    model = amp.cast(Mixture(), torch.bfloat16, float32=("wide", "gain"))
    tokens = torch.randn(2, 5, 8).bfloat16()
    with torch.no_grad():
        return model, tokens, model(tokens), modelkit.state_dict(model)


def exported_program():
    tokens, file = torch.randn(2, 5, 8), io.BytesIO()
    model = amp.optimize(Exported(), recompute=True)
    program = torch.export.export(model, (tokens,))
    for node in program.graph.nodes:
        # It has the paths of the machine that wrote it.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file)
    return file.getvalue(), tokens, model(tokens).logits.detach()


def objects():
    models = optimised_models()
    layers = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    audit = amp.audit(layers, (torch.ones(2),), simulate="cuda")
    frozen = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64).requires_grad_(False))
    alternatives = amp.audit(frozen, (torch.ones(2, 8),), dtype=torch.bfloat16)
    assert alternatives.alternatives
    load = modelkit.load_state_dict(nn.Linear(1, 1), {"bias": torch.ones(1)}, strict=False)
    try:
        modelkit.load_state_dict(nn.Linear(1, 1), {"bias": torch.ones(1)})
    except modelkit.CheckpointError as refusal:
        error = refusal
    return {
        "models": models,
        "cast": cast_model(),
        "exported": exported_program(),
        "output": Prediction(logits=torch.arange(3.0), names=["a", "b", "c"]),
        "audit": audit,
        "alternatives": alternatives,
        "load": load,
        "error": error,
        "texts": {
            "audit": str(audit),
            "alternatives": str(alternatives),
            "load": str(load),
            "error": str(error),
        },
    }


if __name__ == "__main__":
    checkout, stem = Path(sys.argv[1]), Path(__file__).parent / sys.argv[2]
    assert Path(modelkit.__file__).is_relative_to(checkout)
    Path(f"{stem}.json").write_text(json.dumps(programs(checkout), indent=1, sort_keys=True) + "\n")
    torch.save(objects(), f"{stem}.pt")
