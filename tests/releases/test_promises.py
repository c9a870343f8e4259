"""The last release's documented programs still run, and what any release stored still opens."""

import io
import json
from pathlib import Path

import pytest
import torch

import modelkit
from modelkit import amp
from tests.marks import can_simulate
from tests.precision import distance
from tests.releases.stored.classes import Prediction
from tests.test_docs import run

STORED = Path(__file__).parent / "stored"
# Commits 2f15f17, 4e67cf7 and e1d3af7.
MODELS = {"0.1.0": ["core", "diffusers", "monai"]}
MODELS["0.2.0"] = [*MODELS["0.1.0"], "norms", "diffusers' RMSNorm", "fused", "fused, monai"]
MODELS["0.3.0"] = MODELS["0.2.0"]
since_the_second = pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
PAGES = json.loads((STORED / "0.3.0.json").read_text())["pages"]
# A page -> the lines that a corrected result has changed, by their positions.
ADAPTER = "modelkit.adapters.monai.optimize(model, recompute=True)"
CHANGED = {
    # Only the adapter knows that SegResNet's upsampling may return half, so audit advises that.
    "segmentation.md": {2: ADAPTER, 3: "torch.float16: 0.6 GiB", 4: ADAPTER},
}


def stored(version):
    return torch.load(STORED / f"{version}.pt", weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_the_programs_in_the_last_releases_docs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    page = PAGES[name]
    if "simulate=" in page["code"] and not can_simulate:
        pytest.xfail("needs torch 2.10")
    expected = page["printed"].splitlines()
    for index, line in CHANGED.get(name, {}).items():
        expected[index] = line
    assert run("-c", page["code"], cwd=tmp_path).splitlines() == expected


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


@since_the_second
def test_a_cast_model_and_its_state_dict(version):
    model, tokens, expected, state = stored(version)["cast"]
    assert modelkit.load_state_dict(model.bfloat16(), state) == modelkit.LoadReport()
    dtypes = {name: tensor.dtype for name, tensor in modelkit.state_dict(model).items()}
    assert dtypes == {name: tensor.dtype for name, tensor in state.items()}
    assert dtypes["gain"] == dtypes["inv_freq"] == dtypes["wide.0.weight"] == torch.float32
    output = model(tokens)
    assert (type(output), output.dtype) == (torch.Tensor, expected.dtype)
    # Another CPU may round a product the other way.
    assert distance(output, expected) < 0.01


@pytest.mark.xfail(torch.__version__ < "2.14", reason="torch opens no program from a later torch")
@since_the_second
def test_an_exported_program(version):
    file, tokens, expected = stored(version)["exported"]
    output = torch.export.load(io.BytesIO(file)).module()(tokens)
    assert type(output) is Prediction
    assert distance(output.logits, expected) < 1e-5


@since_the_second
def test_an_output(version):
    output = stored(version)["output"]
    assert type(output) is Prediction
    assert (output.logits.tolist(), output["names"]) == ([0, 1, 2], ["a", "b", "c"])


@pytest.mark.parametrize("version", MODELS)
def test_reports(version):
    found = stored(version)
    assert found["load"] == modelkit.LoadReport(missing_keys=["weight"])
    assert found["audit"].advice == "modelkit.amp.optimize(model)"
    assert "LayerNorm" in str(found["audit"])
    for name, text in found.get("texts", {}).items():
        assert str(found[name]) == text


def test_a_report_with_alternatives():
    (alternative,) = stored("0.3.0")["alternatives"].alternatives
    assert alternative.code == "modelkit.amp.cast(model, torch.bfloat16, float32=('0', '0.bias'))"
