"""The files in stored/ stand for users' files. Never regenerate them: add new ones."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from diffusers.models import normalization, upsampling
from monai.networks.blocks import CrossAttentionBlock, SABlock
from torch import nn

from modelkit import _stored, amp
from modelkit.adapters import diffusers, monai
from modelkit.amp._rules import TABLE
from modelkit.amp._steps.forward import steps_of
from modelkit.amp._steps.functional import reroute
from tests import test_docs
from tests.amp.architectures import MONAI
from tests.amp.models import Net, kept, run
from tests.precision import distance

STORED = Path(__file__).parent / "stored"
# What the pickles of each release may name. Each must stay importable under this name.
NAMES_IN_0_3_0 = """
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
modelkit.amp._cast.protect apply_around_kept
modelkit.amp._cast.steps HalfInputs
modelkit.amp._cast.steps InFloat32
modelkit.amp._cast.steps Mixed
modelkit.amp._cast.steps PlainResults
modelkit.amp._debug.audit.report Alternative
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
OLD_NAMES = sorted({*(NAMES_IN_0_1_0 + NAMES_IN_0_2_0 + NAMES_IN_0_3_0).splitlines()} - {""})


def private_names(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    named = {argument for op, argument, _ in operations if op.name == "GLOBAL"}
    return {name for name in named if name.startswith("modelkit")}


def test_a_pickle_names_no_file_but_the_table_of_ids():
    unet, _ = MONAI["DiffusionModelUNet, conditioned"]()
    layers = nn.ModuleList([upsampling.Upsample2D(1), normalization.RMSNorm(2, 1e-6)])
    patched = nn.Identity()
    patched.forward = torch.neg
    mixed = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.GRU(2, 2))
    models = [
        amp.optimize(Net(), recompute=True, functional="blocks.0", fused=True),
        amp.optimize(patched, float32=nn.Identity),
        amp.cast(mixed, torch.bfloat16, float32=("0", "2.bias")),
        diffusers.optimize(layers),
        monai.optimize(unet, upcast_embeddings=True, fused=True),
    ]
    rules = [rule for rows in TABLE.values() for rule in rows]
    steps = [step for r in rules for step in (r.step, r.count_groups, *r.variants.values())]
    stable = {"modelkit._stored create", "modelkit._stored find"}
    assert private_names([models, [*map(_stored.by_id, steps)]]) == stable
    assert private_names(pickle.loads(pickle.dumps(models))) == stable
    assert private_names(torch.load(STORED / "optimized.pt", weights_only=False)) == stable


def test_a_step_that_has_moved_still_opens(monkeypatch):
    file = pickle.dumps(amp.optimize(nn.GroupNorm(1, 2)))
    monkeypatch.setitem(_stored.PLACES, "group_norm", "amp._steps.functional:reroute")
    assert steps_of(pickle.loads(file)) == (reroute,)
    monkeypatch.delitem(_stored.PLACES, "group_norm")
    with pytest.raises(AttributeError, match=r"'group_norm', which a later version .* Upgrade"):
        pickle.loads(file)


def test_each_id_and_each_name_of_an_earlier_release_opens():
    known = [_stored.find(key) for key in _stored.PLACES]
    for module, name in map(str.split, OLD_NAMES):
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) in known, name
    with pytest.raises(AttributeError, match="attribute 'other'"):
        pickle.loads(b"cmodelkit.amp._forward\nother\n.")


@pytest.mark.slow
def test_an_old_name_opens_before_modelkit_is_imported():
    script = "import pickle; print(pickle.loads(b'cmodelkit.amp._forward\\nblank\\n.').__name__)"
    assert test_docs.run("-c", script, cwd=STORED) == "blank\n"


def test_a_stored_model_is_still_optimised():
    stored = torch.load(STORED / "optimized.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    assert distance(model(x), stored["output"]) < 1e-5
    assert run(model[:3], x).dtype == torch.bfloat16
    # It ends in upsampling, which returned half when this was stored.
    assert run(model[:4], x).dtype == torch.float32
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
