"""The examples in the documentation run, and print what it says they print."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import modelkit
from tests.marks import can_simulate, mostly_slow

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
STRICT = """
import warnings
warnings.filterwarnings("error", module="modelkit")
warnings.filterwarnings("error", category=UserWarning, module="__main__")
"""


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def run(*arguments, cwd):
    # The Trainer imports DeepSpeed, which prints a warning unless it is told its accelerator.
    env = {"DS_ACCELERATOR": "cpu", **os.environ}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def example(name, cwd):
    return run("-c", STRICT + (ROOT / "examples" / name).read_text(), cwd=cwd)


WITH_CODE = [page for page in PAGES if blocks(page, "python")]


@pytest.mark.parametrize("page", mostly_slow(WITH_CODE, ROOT / "README.md"), ids=lambda p: p.name)
def test_page(page, tmp_path, monkeypatch):
    # The pages show what a machine without a GPU prints.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = blocks(page, "python")
    if "simulate=" in code and not can_simulate:
        pytest.xfail("needs torch 2.10")
    assert run("-c", STRICT + code, cwd=tmp_path) == blocks(page, "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_block_escapes_the_tests(page):
    text = page.read_text()
    assert set(re.findall(r"^ *```(.*)", text, re.M)[::2]) <= {"python", "text", "sh"}
    # make test covers make docs, the demo runs below, and test_install.py installs.
    for line in blocks(page, "sh").splitlines():
        assert line.startswith(("make demo", "make test", "make docs", "pip install "))
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings),
        ]


def test_what_the_readme_says_goes_wrong_without_modelkit(replica_device):
    plain = dataclasses.make_dataclass("Plain", ["logits", ("loss", object, None)])
    assert plain({"logits": 1}).logits == {"logits": 1}
    model = nn.Sequential(nn.Linear(2, 2, bias=False)).bfloat16()
    model.temperature = nn.Parameter(torch.ones(()))
    assert next(nn.DataParallel(model).parameters()).dtype == torch.float32
    (replica,) = nn.parallel.replicate(model.to(replica_device), [0])
    with pytest.raises(StopIteration):
        next(replica.parameters())
    assert modelkit.module_dtype(replica) == torch.bfloat16
    with pytest.raises(AttributeError, match="NoneType"):
        [weight.dtype for weight in model[0]._parameters.values()]


def test_the_audit_example_is_the_one_on_its_page():
    _, code = (ROOT / "examples" / "audit.py").read_text().split("\n\n", 1)
    assert blocks(ROOT / "docs" / "audit.md", "python").startswith(code)


@pytest.mark.slow
def test_the_diffusers_example(tmp_path):
    before, after = example("fix_diffusers.py", tmp_path).splitlines()
    assert "missing 1 required positional argument" in before
    assert after.endswith("ControlNetOutput with down_block_res_samples, mid_block_res_sample")


@pytest.mark.slow
def test_the_monai_example(tmp_path):
    theirs, ours = map(float, re.findall(r"(\S+)% off", example("fix_monai.py", tmp_path)))
    assert theirs > 10
    assert ours == 0


@pytest.mark.slow
def test_the_demo(tmp_path):
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Loaded all but ['head.weight', 'head.bias']" in result.stdout
    assert "['96.png', '97.png', '98.png', '99.png']" in result.stdout
    kept, right = map(int, re.findall(r"(\d+)% of (?:that|pixels)", result.stdout))
    assert kept == (33 if torch.__version__ >= "2.10" else 50)
    assert right > 95


@pytest.mark.slow
def test_the_training_example_learns(tmp_path):
    printed = run(ROOT / "examples" / "train.py", cwd=tmp_path)
    denoiser, segmenter = printed.split("Segmenter in OptimizedModule")
    assert "Denoiser in DistributedDataParallel" in denoiser
    assert "DenoiserOutput with keys ['noise', 'loss']" in denoiser
    assert "SegmenterOutput with keys ['logits', 'mask', 'loss']" in segmenter
    for part in denoiser, segmenter:
        first, *_, last = map(float, re.findall(r"loss (\S+)\n", part))
        assert last < first / 2
