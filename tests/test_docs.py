"""The examples in the documentation run, and print what it says they print."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


def run(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page(page, tmp_path):
    def blocks(language):
        return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))

    assert run("-c", blocks("python"), cwd=tmp_path) == blocks("text")


def test_the_demo_learns(tmp_path):
    printed = run(ROOT / "examples" / "train.py", cwd=tmp_path)
    denoiser, segmenter = printed.split("Segmenter in OptimizedModule")
    assert "Denoiser in DistributedDataParallel" in denoiser
    assert "DenoiserOutput with keys ['noise', 'loss']" in denoiser
    assert "SegmenterOutput with keys ['logits', 'mask', 'loss']" in segmenter
    for part in denoiser, segmenter:
        first, *_, last = map(float, re.findall(r"loss (\S+)\n", part))
        assert last < first / 2
