"""Each row with `half_outputs` narrows its norms and upsampling, at little cost in error."""

import diffusers
import pytest
import torch
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from monai.networks.nets import DecoderOnlyTransformer, SegResNetVAE
from torch import nn

from modelkit import amp
from modelkit.adapters import diffusers as diffusers_adapter
from modelkit.adapters import monai as monai_adapter
from modelkit.amp._layers import _kernels
from modelkit.amp._rules import TABLE
from tests.amp.architectures import DIFFUSERS, MONAI, image
from tests.amp.models import assert_close_to_stock, run
from tests.marks import needs_simulation
from tests.precision import wake
from tests.workloads import noised

pytestmark = pytest.mark.usefixtures("as_on_cuda")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 3, "in_channels": 4}
JOINT = HEADS | {"joint_attention_dim": 6, "pooled_projection_dim": 6}


def sd3():
    options = {"sample_size": 8, "caption_projection_dim": 16, "out_channels": 4}
    model = diffusers.SD3Transformer2DModel(qk_norm="rms_norm", **options, **JOINT)
    return model, (*image(4, 8, 8), *image(3, 6), *image(6), torch.tensor([1, 500]))


def flux():
    model = diffusers.FluxTransformer2DModel(num_single_layers=3, axes_dims_rope=(2, 2, 4), **JOINT)
    positions = torch.randint(4, (16, 3)).float(), torch.zeros(3, 3)
    return model, (*image(16, 4), *image(3, 6), *image(6), torch.rand(2), *positions)


def pixart():
    options = {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 6}
    model = diffusers.PixArtTransformer2DModel(**options, **HEADS)
    return model, (*image(4, 8, 8), *image(3, 6), torch.tensor([1, 500]))


def video():
    model = TransformerSpatioTemporalModel(4, 8, 32, num_layers=2, cross_attention_dim=6)
    return model, (torch.randn(4, 32, 4, 4), torch.randn(4, 3, 6), torch.zeros(2, 2))


def conditioned_transformer():
    model = DecoderOnlyTransformer(50, 24, 16, 3, 2, with_cross_attention=True)
    return model, (torch.randint(50, (2, 24)), *image(3, 16))


MODELS = {
    "adapters.diffusers": {
        "DiT": DIFFUSERS["DiTTransformer2DModel"],
        "UNet": DIFFUSERS["UNet2DConditionModel"],
        **{"SD3": sd3, "Flux": flux, "PixArt": pixart, "video": video},
    },
    "adapters.monai": {
        "transformer": conditioned_transformer,
        "UNet": MONAI["DiffusionModelUNet, conditioned"],
        "Swin": MONAI["SwinUNETR"],
        "SegResNet": MONAI["SegResNet"],
        "SegResNetVAE": lambda: (SegResNetVAE((32, 32), spatial_dims=2), image(1, 32, 32)),
    },
}
OPTIMIZE = {
    "adapters.diffusers": diffusers_adapter.optimize,
    "adapters.monai": monai_adapter.optimize,
}
CASES = [
    pytest.param(supplier, name, marks=() if name in ("DiT", "transformer") else pytest.mark.slow)
    for supplier in MODELS
    for name in MODELS[supplier]
]


@pytest.mark.parametrize(("supplier", "name"), CASES)
@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "as on cuda"])
def test_error_is_close_to_stock_autocasts(supplier, name, is_cpu, half, monkeypatch):
    monkeypatch.setattr(_kernels, "is_cpu", lambda tensor: is_cpu)
    model, args = MODELS[supplier][name]()
    assert_close_to_stock(wake(model), args, half, OPTIMIZE[supplier])


@pytest.mark.parametrize("supplier", MODELS)
def test_those_models_run_every_norm_of_every_row_in_half(supplier):
    rows = [rule for rule in TABLE[supplier] if rule.half_outputs]
    seen = {(cls, name): set() for row in rows for cls in row.classes for name in row.half_outputs}
    for build in MODELS[supplier].values():
        model, args = build()
        for block in OPTIMIZE[supplier](model).modules():
            for name, child in block.named_children():
                if (dtypes := seen.get((type(block), name))) is not None:
                    for norm in child.modules():
                        if isinstance(norm, (nn.LayerNorm, nn.RMSNorm, RMSNorm, nn.Upsample)):
                            norm.register_forward_hook(lambda *a, to=dtypes: to.add(a[2].dtype))
        run(model, *args)
    assert seen == {place: {torch.bfloat16} for place in seen}


@needs_simulation
def test_a_dits_memory():
    with torch.device("meta"):
        model = diffusers.DiTTransformer2DModel(num_layers=2)
    model, args = model.to_empty(device="cpu"), (*noised(8, 4, 32, 32), torch.arange(8))

    def saved():
        return sum(amp.audit(model, args, simulate="cuda").saved_bytes.values())

    stock = saved()
    diffusers_adapter.optimize(model)
    assert saved() <= 0.8 * stock
