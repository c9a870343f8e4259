"""The files in stored/ stand for users' files. Never regenerate them: add new ones."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from diffusers.models import normalization, upsampling
from monai.networks.blocks import CrossAttentionBlock, SABlock
from torch import nn

from modelkit import amp
from modelkit.adapters import diffusers, monai
from modelkit.amp._rules import TABLE
from tests import test_docs
from tests.amp.architectures import MONAI
from tests.amp.models import Net, kept, run
from tests.precision import distance

STORED = Path(__file__).parent / "stored"
# What a pickle of an optimised model may name. Each must stay importable under this name.
NAMES = """
modelkit.adapters.diffusers._rms_norm half_rms_norm
modelkit.adapters.diffusers._rms_norm rms_norm
modelkit.adapters.monai._attention CrossAttention
modelkit.adapters.monai._attention SelfAttention
modelkit.adapters.monai._embeddings Projection
modelkit.adapters.monai._embeddings narrow_image
modelkit.adapters.monai._embeddings widen_image
modelkit.adapters.monai._maisi maisi_group_norm
modelkit.adapters.monai._maisi maisi_groups
modelkit.adapters.monai._swin stage_norms
modelkit.adapters.monai._swin window_attention
modelkit.amp._fused.steps Block
modelkit.amp._fused.steps Fused
modelkit.amp._fused.steps group_for_each_channel
modelkit.amp._fused.steps own_groups
modelkit.amp._layers._batch_norm batch_norm
modelkit.amp._layers._group_norm group_norm
modelkit.amp._layers._instance_norm instance_norm
modelkit.amp._layers._layer_norm half_layer_norm
modelkit.amp._layers._layer_norm half_rms_norm
modelkit.amp._layers._layer_norm layer_norm
modelkit.amp._layers._layer_norm rms_norm
modelkit.amp._layers._upsample upsample
modelkit.amp._recompute.watch recompute_inside
modelkit.amp._steps.float32 Float32
modelkit.amp._steps.forward Forward
modelkit.amp._steps.forward Unbindable
modelkit.amp._steps.forward blank
modelkit.amp._steps.functional Functional
modelkit.amp._steps.functional reroute
modelkit.amp._steps.options Options
"""
NAMES_IN_0_2_0 = """
modelkit.adapters.diffusers._rms_norm rms_norm
modelkit.adapters.monai._attention CrossAttention
modelkit.adapters.monai._attention SelfAttention
modelkit.adapters.monai._embeddings Projection
modelkit.adapters.monai._embeddings narrow_image
modelkit.adapters.monai._embeddings widen_image
modelkit.adapters.monai._maisi maisi_group_norm
modelkit.adapters.monai._maisi maisi_groups
modelkit.adapters.monai._swin stage_norms
modelkit.adapters.monai._swin window_attention
modelkit.amp._float32 Float32
modelkit.amp._forward Forward
modelkit.amp._forward Unbindable
modelkit.amp._forward blank
modelkit.amp._functional Functional
modelkit.amp._functional reroute
modelkit.amp._fused.steps AdapterBlock
modelkit.amp._fused.steps Block
modelkit.amp._fused.steps Fused
modelkit.amp._fused.steps group_for_each_channel
modelkit.amp._fused.steps own_groups
modelkit.amp._layers._batch_norm batch_norm
modelkit.amp._layers._group_norm group_norm
modelkit.amp._layers._instance_norm instance_norm
modelkit.amp._layers._layer_norm layer_norm
modelkit.amp._layers._layer_norm residual_layer_norm
modelkit.amp._layers._layer_norm residual_rms_norm
modelkit.amp._layers._layer_norm rms_norm
modelkit.amp._layers._layer_norm same_dtype_layer_norm
modelkit.amp._layers._layer_norm same_dtype_rms_norm
modelkit.amp._layers._upsample upsample
modelkit.amp._recompute.watch recompute_inside
"""
NAMES_IN_0_1_0 = """
modelkit.adapters.diffusers._optimize rms_norm
modelkit.adapters.monai._attention CrossAttention
modelkit.adapters.monai._attention SelfAttention
modelkit.adapters.monai._embeddings Projection
modelkit.adapters.monai._embeddings narrow_image
modelkit.adapters.monai._embeddings widen_image
modelkit.adapters.monai._optimize maisi_group_norm
modelkit.amp._float32 Float32
modelkit.amp._forward Forward
modelkit.amp._layers group_norm
modelkit.amp._layers layer_norm
modelkit.amp._layers reroute
modelkit.amp._layers rms_norm
modelkit.amp._layers upsample
modelkit.amp._recompute scope
"""
RENAMED = {"scope": "recompute_inside", "AdapterBlock": "Block"}
RENAMED |= dict.fromkeys(("residual_layer_norm", "same_dtype_layer_norm"), "layer_norm")
RENAMED |= dict.fromkeys(("residual_rms_norm", "same_dtype_rms_norm"), "rms_norm")


def test_the_names_in_a_pickle():
    unet, _ = MONAI["DiffusionModelUNet, conditioned"]()
    layers = nn.ModuleList([upsampling.Upsample2D(1), normalization.RMSNorm(2, 1e-6)])
    patched = nn.Identity()
    patched.forward = torch.neg
    models = [
        amp.optimize(Net(), recompute=True, functional="blocks.0", fused=True),
        amp.optimize(patched, float32=nn.Identity),
        diffusers.optimize(layers),
        monai.optimize(unet, upcast_embeddings=True, fused=True),
    ]
    rules = [rule for rows in TABLE.values() for rule in rows]
    steps = [(rule.step, *rule.variants.values()) for rule in rules]
    operations = pickletools.genops(pickle.dumps([models, steps], protocol=2))
    named = {argument for op, argument, _ in operations if op.name == "GLOBAL"}
    assert sorted(name for name in named if "modelkit" in name) == NAMES.strip().splitlines()


@pytest.mark.parametrize("line", sorted({*(NAMES_IN_0_1_0 + NAMES_IN_0_2_0).splitlines()} - {""}))
def test_older_names_still_open(line):
    module, name = line.split()
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert f"{found.__module__} {found.__name__}" in NAMES.splitlines()
    assert found.__name__ == RENAMED.get(name, name)


@pytest.mark.slow
def test_an_old_name_opens_before_modelkit_is_imported():
    script = "import pickle; print(pickle.loads(b'cmodelkit.amp._forward\\nblank\\n.').__name__)"
    assert test_docs.run("-c", script, cwd=STORED) == "blank\n"


def test_a_stored_model_is_still_optimised():
    stored = torch.load(STORED / "optimized.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    assert distance(model(x), stored["output"]) < 1e-5
    assert run(model[:4], x).dtype == torch.bfloat16
    assert run(model, x).dtype == torch.float32
    size = kept(model, x)
    assert size == kept(amp.optimize(model, float32="6", recompute=True), x)
    assert size < 0.7 * kept(amp.restore(model), x)


def test_stored_attention_is_still_float32():
    blocks = pickle.loads((STORED / "attention.pkl").read_bytes())
    assert [type(block) for block in blocks] == [SABlock, CrossAttentionBlock]
    x = torch.randn(1, 16, 8) * 1000
    for block in blocks:
        assert run(block, x, dtype=torch.float16).isfinite().all()
        assert not run(amp.restore(block), x, dtype=torch.float16).isfinite().all()
