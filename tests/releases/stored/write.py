"""Record a release: `python write.py <its checkout> <its version>`, with it on PYTHONPATH.

The files stand for users' programs and files. Never write one of them again.
"""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import torch
from diffusers import UNet2DModel
from monai.networks.nets import DiffusionModelUNet
from torch import nn

import modelkit
from modelkit import amp
from modelkit.adapters import diffusers, monai

PACKAGES = "modelkit", "modelkit.amp", "modelkit.adapters.diffusers", "modelkit.adapters.monai"


def describe(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in parameters]


def interface(checkout):
    signatures = {}
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in set(module.__all__) - {"ModelOutput"}:
            signatures[f"{package}.{name}"] = describe(getattr(module, name))
    pages = {}
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        code, printed = (
            "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
            for language in ("python", "text")
        )
        if code:
            pages[page.name] = {"code": code, "printed": printed}
    return {"signatures": signatures, "pages": pages}


def objects():
    torch.manual_seed(0)
    sizes = {"in_channels": 1, "out_channels": 1, "norm_num_groups": 2}
    layers = nn.Conv2d(1, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=2)
    theirs = UNet2DModel(block_out_channels=(8,) * 4, layers_per_block=1, **sizes)
    ours = DiffusionModelUNet(2, 1, 1, 1, (4, 4), (False, True), 2, num_head_channels=4)
    image, step = torch.randn(1, 1, 8, 8), torch.tensor([5])
    models = {
        "core": (amp.optimize(nn.Sequential(*layers), float32="0", recompute=True), (image,)),
        "diffusers": (diffusers.optimize(theirs, recompute=True), (image, step)),
        "monai": (monai.optimize(ours, recompute=True, upcast_embeddings=True), (image, step)),
    }
    found = {}
    for name, (model, inputs) in models.items():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) / 10)
            found[name] = model, inputs, model(*inputs)[0], modelkit.state_dict(model)
    audit = amp.audit(
        nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), (torch.ones(2),), simulate="cuda"
    )
    load = modelkit.load_state_dict(nn.Linear(1, 1), {"bias": torch.ones(1)}, strict=False)
    return {"models": found, "audit": audit, "load": load}


if __name__ == "__main__":
    checkout, stem = Path(sys.argv[1]), Path(__file__).parent / sys.argv[2]
    assert Path(modelkit.__file__).is_relative_to(checkout)
    Path(f"{stem}.json").write_text(
        json.dumps(interface(checkout), indent=1, sort_keys=True) + "\n"
    )
    torch.save(objects(), f"{stem}.pt")
