"""What was written against 0.1.0 (commit 2f15f17) still runs, and what it stored still opens."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

import modelkit
from modelkit import amp
from tests.marks import can_simulate
from tests.precision import distance
from tests.releases.stored.write import describe
from tests.test_docs import run

STORED = Path(__file__).parent / "stored"
RELEASE = json.loads((STORED / "0.1.0.json").read_text())
# After its first table, this prints advice and an error that the changelog lists as corrected.
CORRECTED = {"debugging.md"}


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_a_signature_has_gained_only_optional_arguments(name):
    old, new = RELEASE["signatures"][name], describe(pkgutil.resolve_name(name))
    assert [parameter for parameter in new if parameter in old] == old
    for index, (_, kind, default) in enumerate(new):
        if new[index] not in old:
            assert "inspect._empty" not in default
            assert kind == "KEYWORD_ONLY" or index >= len(old)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASE["pages"])
def test_the_examples_of_its_docs(name, tmp_path):
    page = RELEASE["pages"][name]
    if "simulate=" in page["code"] and not can_simulate:
        pytest.xfail("needs torch 2.10")
    printed = run("-c", page["code"], cwd=tmp_path)
    lines, expected = printed.splitlines(), page["printed"].splitlines()
    assert lines[:6] == expected[:6] if name in CORRECTED else lines == expected


@pytest.fixture
def stored():
    return torch.load(STORED / "0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("name", ["core", "diffusers", "monai"])
def test_an_optimised_model_and_its_state_dict(name, stored, as_on_cuda):
    model, inputs, expected, state = stored["models"][name]
    assert modelkit.load_state_dict(model, state) == modelkit.LoadReport()
    assert distance(model(*inputs)[0], expected) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*inputs)[0]
    assert distance(output, expected) < 0.05
    output.sum().backward()

    def kept():
        return sum(amp.audit(model, inputs, dtype=torch.bfloat16).saved_bytes.values())

    optimised = kept()
    amp.restore(model)
    assert optimised < kept()


def test_reports(stored):
    assert stored["load"] == modelkit.LoadReport(missing_keys=["weight"])
    assert stored["audit"].advice == "modelkit.amp.optimize(model)"
    assert "LayerNorm" in str(stored["audit"])
