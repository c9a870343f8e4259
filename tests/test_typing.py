import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "typing_cases" / "usage.py"


@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_checkers_reject_exactly_the_marked_lines(checker, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Skips its check for updates.
    command = [sys.executable, "-m", *checker, CASES]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    errors = re.findall(r"usage\.py:(\d+):(?:\d+ -)? error", result.stdout)
    lines = enumerate(CASES.read_text().splitlines(), start=1)
    marked = {number for number, line in lines if line.endswith("# rejected")}
    assert set(map(int, errors)) == marked, result.stdout + result.stderr
