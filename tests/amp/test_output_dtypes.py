"""The law: a model's outputs have the dtypes that stock autocast gives them."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models import resnet
from monai.losses import DiceLoss
from monai.networks import blocks, nets
from torch import nn

from modelkit import amp
from modelkit.adapters import diffusers, monai
from tests.amp.architectures import ARCHITECTURES, Called, image
from tests.amp.models import run
from tests.marks import mostly_slow, on_old_torch
from tests.precision import autocast, distance, outputs_of, wake, without_onednn

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to optimise")


def dpt(cls):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32}
    sizes |= {"neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "num_hidden_layers": 4}
    config = transformers.DPTConfig(backbone_out_indices=[0, 1, 2, 3], **sizes)
    return Called(cls(config), pick=0), image(3, 32, 32)


def glpn():
    sizes = {"hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4}
    config = transformers.GLPNConfig(decoder_hidden_size=8, drop_path_rate=0.0, **sizes)
    return Called(transformers.GLPNForDepthEstimation(config), pick=0), image(3, 32, 32)


def swin2sr():
    sizes = {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4, "image_size": 8}
    config = transformers.Swin2SRConfig(upsampler="nearest+conv", upscale=4, **sizes)
    return Called(transformers.Swin2SRForImageSuperResolution(config), pick=0), image(3, 8, 8)


class Registration(nn.Module):
    """Upsamples a coarse field of displacements, and samples the image with it."""

    def __init__(self):
        super().__init__()
        self.conv, self.warp = nn.Conv2d(1, 2, 4, 4), blocks.Warp()
        self.up = blocks.UpSample(2, 2, 2, 4, mode="nontrainable", pre_conv=None)

    def forward(self, x):
        field = self.up(self.conv(x))
        return self.warp(x, field), field


def smooth(size):
    return (F.interpolate(torch.randn(2, 1, 8, 8), size, mode="bicubic"),)


def sequence(*tail):
    layers = nn.Conv2d(1, 4, 1), nn.Upsample(scale_factor=2, mode="bilinear"), *tail
    return nn.Sequential(*layers), image(1, 8, 8)


MODELS = {
    "segmentation, DPT": lambda: dpt(transformers.DPTForSemanticSegmentation),
    "segmentation, SegResNet": lambda: (nets.SegResNet(2, blocks_up=(1, 1, 1)), image(1, 16, 16)),
    "segmentation, SegResNet's features": lambda: (
        nets.SegResNet(2, blocks_down=(1, 1), blocks_up=(0,), use_conv_final=False),
        image(1, 16, 16),
    ),
    "segmentation, SegResNetVAE": lambda: (
        nets.SegResNetVAE((32, 32), spatial_dims=2, vae_nz=4).eval(),
        image(1, 32, 32),
    ),
    "segmentation, SegResNetDS": ARCHITECTURES["MONAI SegResNetDS"],
    "segmentation, BasicUNet": ARCHITECTURES["MONAI BasicUNet"],
    "registration, Warp": lambda: (Registration(), smooth(64)),
    "registration, LocalNet": lambda: (nets.LocalNet(2, 1, 4, (0, 1)), smooth(16)),
    "registration, VoxelMorph": lambda: (nets.VoxelMorph(spatial_dims=3), image(1, 16, 16, 16) * 2),
    "depth, DPT": lambda: dpt(transformers.DPTForDepthEstimation),
    "depth, GLPN": glpn,
    "super-resolution, Swin2SR": swin2sr,
    "super-resolution, a last upsampling": sequence,
    "super-resolution, a last BatchNorm": lambda: sequence(nn.BatchNorm2d(4), nn.Tanh()),
    "super-resolution, a last convolution": lambda: sequence(nn.Conv2d(4, 1, 3)),
    "super-resolution, diffusers' block": lambda: (
        nn.Sequential(
            nn.Conv2d(1, 8, 1),
            Untimed(resnet.ResnetBlock2D(in_channels=8, temb_channels=None, groups=2, up=True)),
        ),
        image(1, 8, 8),
    ),
}


class Untimed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(x, None)


def step(model, args, dtype, is_loss_inside):
    model.zero_grad()
    torch.manual_seed(1)
    with autocast(dtype):
        outputs = outputs_of(model(*args))
    with autocast(dtype) if is_loss_inside else contextlib.nullcontext():
        loss = sum((output - 1).square().mean() for output in outputs)
    with without_onednn():
        (loss * 64).backward()
    slopes = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return [tensor.dtype for tensor in (*outputs, loss)], torch.cat(slopes)


FAST = "segmentation, DPT", "segmentation, SegResNet's features", "registration, Warp", "depth, DPT"


@pytest.mark.parametrize("name", mostly_slow(MODELS, *FAST, *list(MODELS)[-4:]))
@pytest.mark.parametrize("is_loss_inside", [False, True])
def test_dtypes_and_gradients_are_stock_autocasts(name, is_loss_inside, half, request):
    if "LocalNet" in name and inspect.isbuiltin(torch.Tensor.split):
        # Importing torch 2.7's functorch.dim replaces that method with one that MONAI cannot call.
        request.applymarker(on_old_torch(TypeError))
    model, args = MODELS[name]()
    exact = step(wake(model), args, torch.float32, False)[1]
    dtypes, slopes = step(model, args, half, is_loss_inside)
    for optimize in amp.optimize, monai.optimize, diffusers.optimize:
        ours = step(optimize(copy.deepcopy(model), recompute=True), args, half, is_loss_inside)
        assert ours[0] == dtypes
        assert distance(ours[1], exact) < 2 * distance(slopes, exact)


@pytest.mark.parametrize("name", mostly_slow(ARCHITECTURES, "MONAI SegResNetDS"))
def test_the_other_architectures_keep_their_dtypes_too(name):
    model, args = ARCHITECTURES[name]()
    optimize = diffusers.optimize if name.startswith("diffusers") else monai.optimize
    stock = [output.dtype for output in outputs_of(run(model, *args))]
    assert [output.dtype for output in outputs_of(run(optimize(model), *args))] == stock


SETTINGS = {
    "norm_first": lambda: (nn.TransformerEncoderLayer(8, 2, 8, 0.0, norm_first=True), image(2, 8)),
    "use_conv_final": lambda: (
        nets.SegResNet(2, blocks_down=(1, 1), blocks_up=(0,)),
        image(1, 16, 16),
    ),
    "use_conv": lambda: (resnet.Upsample2D(1, use_conv=True), image(1, 8, 8)),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_that_is_turned_off_afterwards_is_refused_and_the_advice(setting):
    stock, args = SETTINGS[setting]()
    optimize = diffusers.optimize if setting == "use_conv" else monai.optimize
    model = pickle.loads(pickle.dumps(optimize(copy.deepcopy(stock))))
    for each in stock, model:
        setattr(each, setting, False)
    assert torch.equal(model(*args), stock(*args))
    with pytest.raises(RuntimeError, match=f"{setting} was turned off.* optimize again"):
        run(model, *args)
    ours, expected = run(optimize(model), *args), run(stock, *args)
    assert ours.dtype == expected.dtype
    assert distance(ours, expected) < 0.02


def test_a_changed_setting_is_refused_in_other_methods_too():
    model, (x,) = SETTINGS["use_conv_final"]()
    monai.optimize(model).use_conv_final = False
    low, skips = model.encode(x)
    with pytest.raises(RuntimeError, match="use_conv_final was turned off"):
        run(model.decode, low, skips[::-1])


def test_a_dice_loss_outside_autocast_has_a_gradient():
    """In float16, its sums over more than 65,504 pixels would overflow."""
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Upsample(None, 8, "bilinear"))
    x, dice = torch.randn(1, 1, 64, 64), DiceLoss(sigmoid=True)

    def slope():
        loss = dice(run(model, x, dtype=torch.float16), torch.ones(1, 1, 512, 512))
        return torch.autograd.grad(loss * 1024, model[0].bias)[0]

    stock = slope()
    amp.optimize(model, functional=nn.Sequential)
    assert slope() == stock != 0


def test_group_norm_is_the_one_exception(half):
    model, args = sequence(nn.GroupNorm(2, 4))
    assert run(model, *args, dtype=half).dtype == torch.float32
    assert run(amp.optimize(model), *args, dtype=half).dtype == half
