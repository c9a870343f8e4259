"""Real pretrained folders give the weights that their own libraries load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers

from modelkit import LoadReport, load_state_dict
from tests.checkpoint.models import assert_same, refused, shaken

pytestmark = pytest.mark.slow


def download(name):
    """The tests themselves run with the hub switched off."""
    code = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], "
    code += "allow_patterns=['*.json', '*.safetensors', 'pytorch_model.bin']))"
    environment = os.environ | {"HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-c", code, name]
    return Path(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_transformers(name, cls, device):
    theirs = getattr(transformers, cls).from_pretrained(folder := download(name))
    with torch.device(device):
        model = type(theirs)(theirs.config)
    report = load_state_dict(model, folder)
    assert report == LoadReport(ignored_keys=report.ignored_keys)
    assert_same(model.state_dict(), theirs.state_dict())
    assert_same(dict(model.named_buffers()), dict(theirs.named_buffers()))


def test_timm_with_several_formats(tmp_path):
    shutil.copytree(download("timm/resnet18.a1_in1k"), folder := tmp_path / "resnet")
    # Whether or not the hub serves the second format, give it other values than the first.
    torch.save(shaken(timm.create_model("resnet18")).state_dict(), folder / "pytorch_model.bin")
    for leftover in "model.safetensors", "pytorch_model.bin":
        theirs = timm.create_model(f"local-dir:{folder}", pretrained=True)
        model = timm.create_model("resnet18")
        assert load_state_dict(model, folder) == LoadReport()
        assert_same(model.state_dict(), theirs.state_dict())
        (folder / leftover).rename(folder / f"{leftover}.old")
    with refused(model, "several checkpoints"):
        load_state_dict(model, folder)
