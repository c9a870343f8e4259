"""A cast model exports with default arguments, and the program gives the model's answer."""

import io

import onnxruntime
import pytest
import torch
from torch import nn

from modelkit.amp import cast, restore
from tests.cast.models import error, llama, t5, vae
from tests.cast.test_running import KEPT, Norm, Residual, mixed
from tests.marks import mostly_slow, needs_newer_compile
from tests.releases.stored.classes import Mixture

F16 = torch.float16
BLOCK = "up_blocks.0.resnets.0"


def loud_t5():
    model, tokens = t5(), torch.randint(64, (1, 8))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    return model, (), {"input_ids": tokens, "decoder_input_ids": tokens + 0, "use_cache": False}


CASES = {
    "attention": lambda: (mixed()[0], KEPT, {"input": torch.randn(4, 6, 8)}),
    "mixture": lambda: (Mixture().eval(), ("wide", "gain"), {"x": torch.randn(2, 5, 8)}),
    "T5": loud_t5,
    "Llama": lambda: (llama(), (), {"input_ids": torch.randint(64, (1, 8)), "use_cache": False}),
    "VAE": lambda: (vae().decoder, BLOCK, {"sample": torch.randn(1, 4, 4, 4)}),
}


def prepared(name):
    """The cast model, its arguments, and float32's answer."""
    model, float32, inputs = CASES[name]()
    expected = logits(model(**inputs))
    for key, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            inputs[key] = value.half()
    return cast(model, F16, float32=float32), inputs, expected


def logits(output):
    return getattr(output, "logits", output)


@needs_newer_compile  # On torch 2.7, export is strict by default.
@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
@pytest.mark.parametrize("name", mostly_slow(CASES, "attention"))
def test_export_with_default_arguments(name):
    model, inputs, expected = prepared(name)
    torch.export.save(torch.export.export(model, (), inputs), file := io.BytesIO())
    output = logits(torch.export.load(io.BytesIO(file.getvalue())).module()(**inputs))
    assert error(output, expected) < 0.02
    torch.testing.assert_close(output, logits(model(**inputs)), rtol=0, atol=0)


# The exporter takes no attention without heads, and T5's only without gradients, cast or not.
@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
@pytest.mark.parametrize("name", mostly_slow(["mixture", "T5", "Llama", "VAE"], "mixture"))
@torch.no_grad()
def test_onnx(name, tmp_path):
    model, inputs, expected = prepared(name)
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=inputs, dynamo=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {entry.name: inputs[entry.name].numpy() for entry in session.get_inputs()}
    assert error(torch.from_numpy(session.run(None, feed)[0]), expected) < 0.02


@pytest.mark.parametrize(
    "road", mostly_slow(["in place", "slice", "einsum", "own cast", "checkpoint"], "in place")
)
@needs_newer_compile
def test_large_values_and_a_dynamic_batch(road):
    model, x = Residual(road, Norm()), torch.randn(7, 8)
    expected = model(x)
    cast(model, F16, float32="loud")
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x[:4].half(),), dynamic_shapes=shapes)
    assert error(program.module()(x.half()), expected) < 0.01
    assert error(program.run_decompositions().module()(x.half()), expected) < 0.01


@needs_newer_compile
def test_strict_export_and_restoring():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    expected = model(x := torch.randn(2, 4))
    program = torch.export.export(cast(model, F16, float32="1"), (x.half(),), strict=True)
    assert error(program.module()(x.half()), expected) < 0.01
    assert error(restore(model).float()(x), expected) < 0.01
