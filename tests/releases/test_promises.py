"""What was written against an earlier release still runs, and what it stored still opens."""

import io
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import modelkit
from modelkit import amp
from tests.marks import can_simulate
from tests.precision import distance
from tests.releases.stored.classes import Prediction
from tests.releases.stored.write import describe
from tests.test_docs import run

STORED = Path(__file__).parent / "stored"
# Commits 2f15f17 and 4e67cf7.
RELEASES = {
    version: json.loads((STORED / f"{version}.json").read_text()) for version in ("0.1.0", "0.2.0")
}
MODELS = {"0.1.0": ["core", "diffusers", "monai"]}
MODELS["0.2.0"] = [*MODELS["0.1.0"], "norms", "diffusers' RMSNorm", "fused", "fused, monai"]
# After its first table, this prints advice and an error that the changelog lists as corrected.
CORRECTED = {"debugging.md"}
# A page -> the lines that a corrected result has changed, by their positions.
CHANGED = {
    # GroupNorm's recipe holds no table of scales and shifts.
    ("0.2.0", "audit.md"): {
        19: "float32                768 KiB      0 B",
        34: "others                        60  4,124 KiB     0%  middle_block",
    },
    # F.layer_norm of a float32 input gives float32, as it does under stock autocast.
    ("0.2.0", "mixed-precision.md"): {3: "torch.float32"},
}


def each(part):
    return [(version, name) for version in RELEASES for name in RELEASES[version][part]]


def stored(version):
    return torch.load(STORED / f"{version}.pt", weights_only=False)


@pytest.mark.parametrize(("version", "name"), each("signatures"))
def test_a_signature_has_gained_only_optional_arguments(version, name):
    old, new = RELEASES[version]["signatures"][name], describe(pkgutil.resolve_name(name))
    assert [parameter for parameter in new if parameter in old] == old
    for index, (_, kind, default) in enumerate(new):
        if new[index] not in old:
            assert "inspect._empty" not in default
            assert kind == "KEYWORD_ONLY" or index >= len(old)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), each("pages"))
def test_the_examples_of_its_docs(version, name, tmp_path, monkeypatch):
    if name == "segmentation.md":
        # With AVX512-BF16, oneDNN's weight gradient of its 2 x 2 x 2 volume is garbage.
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    page = RELEASES[version]["pages"][name]
    if "simulate=" in page["code"] and not can_simulate:
        pytest.xfail("needs torch 2.10")
    printed = run("-c", page["code"], cwd=tmp_path)
    lines, expected = printed.splitlines(), page["printed"].splitlines()
    for index, line in CHANGED.get((version, name), {}).items():
        expected[index] = line
    end = 6 if name in CORRECTED else None
    assert lines[:end] == expected[:end]


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in MODELS for name in MODELS[v]])
def test_an_optimised_model_and_its_state_dict(version, name, as_on_cuda):
    model, inputs, expected, state = stored(version)["models"][name]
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


def test_a_cast_model_and_its_state_dict():
    model, tokens, expected, state = stored("0.2.0")["cast"]
    assert modelkit.load_state_dict(model.bfloat16(), state) == modelkit.LoadReport()
    dtypes = {name: tensor.dtype for name, tensor in modelkit.state_dict(model).items()}
    assert dtypes == {name: tensor.dtype for name, tensor in state.items()}
    assert dtypes["gain"] == dtypes["inv_freq"] == dtypes["wide.0.weight"] == torch.float32
    output = model(tokens)
    assert (type(output), output.dtype) == (torch.Tensor, expected.dtype)
    # Another CPU may round a product the other way.
    assert distance(output, expected) < 0.01


@pytest.mark.xfail(torch.__version__ < "2.14", reason="torch opens no program from a later torch")
def test_an_exported_program():
    file, tokens, expected = stored("0.2.0")["exported"]
    output = torch.export.load(io.BytesIO(file)).module()(tokens)
    assert type(output) is Prediction
    assert distance(output.logits, expected) < 1e-5


def test_an_output():
    output = stored("0.2.0")["output"]
    assert type(output) is Prediction
    assert (output.logits.tolist(), output["names"]) == ([0, 1, 2], ["a", "b", "c"])


@pytest.mark.parametrize("version", RELEASES)
def test_reports(version):
    found = stored(version)
    assert found["load"] == modelkit.LoadReport(missing_keys=["weight"])
    assert found["audit"].advice == "modelkit.amp.optimize(model)"
    assert "LayerNorm" in str(found["audit"])
    for name, text in found.get("texts", {}).items():
        assert str(found[name]) == text
