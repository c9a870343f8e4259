import copy
import functools
import pickle
import re

import pytest
import torch
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from diffusers.models import attention_processor, normalization, upsampling
from torch import nn

from modelkit import amp
from modelkit.adapters.diffusers import optimize
from tests import workloads
from tests.amp.architectures import DIFFUSERS
from tests.amp.models import gradients, kept, run
from tests.marks import mostly_slow
from tests.precision import distance, errors, simulated_peak, wake

pytestmark = pytest.mark.usefixtures("as_on_cuda")
lean = functools.partial(optimize, recompute=True)

IMAGE = 2, 32, 8, 8
LAYERS = {
    "AdaGroupNorm": (lambda: normalization.AdaGroupNorm(4, 32, 2), [IMAGE, (2, 4)]),
    "SpatialNorm": (lambda: attention_processor.SpatialNorm(32, 32), [IMAGE, IMAGE]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_stay_in_half(name, half):
    build, shapes = LAYERS[name]
    stock = wake(build())
    args = [torch.randn(shape).to(half).requires_grad_() for shape in shapes]
    assert run(stock, *args, dtype=half).dtype == torch.float32
    layer = pickle.loads(pickle.dumps(optimize(copy.deepcopy(stock))))
    output, wide = run(layer, *args, dtype=half), [arg.float() for arg in args]
    assert output.dtype == half
    assert distance(output, stock(*wide)) < 2 * torch.finfo(half).eps
    assert torch.equal(layer(*wide), stock(*wide))
    assert run(amp.restore(layer), *args, dtype=half).dtype == torch.float32


@pytest.mark.parametrize(("cls", "rank"), [(upsampling.Upsample1D, 3), (upsampling.Upsample2D, 4)])
def test_upsampling_is_half_only_before_its_own_convolution(cls, rank, half):
    layer, seen, x = cls(32, use_conv=True), [], torch.randn(IMAGE[:rank]).to(half)
    layer.conv.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    assert torch.equal(run(layer, x, dtype=half), run(optimize(layer), x, dtype=half))
    assert seen == [torch.float32, half]
    both = optimize(nn.ModuleList([layer, cls(32)]))
    assert run(both[1], x, dtype=half).dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"bias": True}, {"elementwise_affine": False}], ids=str)
@pytest.mark.parametrize("has_half_weights", [False, True])
@pytest.mark.parametrize("is_pre_norm", [False, True])
def test_rms_norm(options, has_half_weights, is_pre_norm, half):
    stock = wake(normalization.RMSNorm(32, 1e-6, **options))
    stock, holder = stock.to(half) if has_half_weights else stock, attention_processor.Attention(8)
    holder.norm_q = layer = copy.deepcopy(stock)
    optimize(holder if is_pre_norm else layer)
    layer, x = pickle.loads(pickle.dumps(layer)), torch.randn(8, 32, 32).to(half).requires_grad_()
    expected, output = (run(norm, x, dtype=half) for norm in (stock, layer))
    assert output.dtype == (half if is_pre_norm else expected.dtype)
    assert distance(output, expected) < 2 * torch.finfo(output.dtype).eps
    assert kept(layer, x, dtype=half) < 0.6 * kept(stock, x, dtype=half)
    assert torch.equal(layer(x), stock(x))


@pytest.mark.parametrize("name", mostly_slow(DIFFUSERS, "AutoencoderKL"))
def test_error_is_close_to_stock_autocasts(name, half):
    model, args = DIFFUSERS[name]()
    stock, ours = errors(wake(model), args, half), errors(model, args, half, lean)
    assert ours[0] < 1.5 * stock[0]
    assert ours[1] < 1.5 * stock[1]


@pytest.mark.parametrize("name", [n for n in DIFFUSERS if not re.search("Transformer|resnet", n)])
def test_no_activation_of_a_convolutional_model_is_widened(name):
    def widened(model):
        found = set()
        for path, module in model.named_modules():
            if isinstance(module, nn.Conv2d) and path not in ("conv_in", "encoder.conv_in"):
                module.register_forward_pre_hook(lambda _, args: found.add(args[0].dtype))
        run(model, *(arg.bfloat16() if arg.is_floating_point() else arg for arg in args))
        return torch.float32 in found

    model, args = DIFFUSERS[name]()
    assert errors(wake(model), args, torch.float32, lean) == [0, 0]
    assert widened(copy.deepcopy(model))
    assert not widened(optimize(model))


@pytest.mark.parametrize("workload", [workloads.diffusers_2d, workloads.sd_vae])
@pytest.mark.slow
def test_memory_targets(workload):
    stock = simulated_peak(workload, amp.restore)
    for prepare, target in zip((optimize, lean), workloads.TARGETS[workload], strict=True):
        assert simulated_peak(workload, prepare) < target * stock


def test_keep_in_fp32_modules():
    def dtypes(model):
        seen = []
        for module in model.time_embedding, model.conv_norm_out, model.mid_block.resnets[0].norm1:
            module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        run(model, *args)
        return [dtype == torch.float32 for dtype in seen]

    model, args = DIFFUSERS["UNet2DModel"]()
    model._keep_in_fp32_modules = ["time_embedding", "norm1", "norm", "absent"]
    assert dtypes(optimize(copy.deepcopy(model))) == [True, True, False]
    wrapped = optimize(nn.Sequential(torch.compile(copy.deepcopy(model), backend="eager")))
    assert dtypes(wrapped[0]._orig_mod) == [True, True, False]
    # Someone who casts the whole model has chosen against the list.
    assert dtypes(optimize(copy.deepcopy(model).bfloat16())) == [False] * 3
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.bfloat16)
    assert dtypes(optimize(model)) == [False, True, False]


def test_gradient_checkpointing_offloading_and_saving(tmp_path):
    model, args = DIFFUSERS["UNet2DConditionModel"]()
    expected = run(lean(wake(model)), *args).sample
    slope = gradients(model, expected)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    apply_group_offloading(loaded, torch.device("cpu"), offload_type="leaf_level")
    assert torch.equal(run(lean(loaded), *args).sample, expected)
    model.enable_gradient_checkpointing()
    assert distance(gradients(model, run(model, *args).sample), slope) < 0.01


def test_an_autoencoders_own_entry_points():
    model, (x,) = DIFFUSERS["AutoencoderKL"]()
    sizes = [kept(prepare(model).encode, x) for prepare in (amp.restore, optimize, lean)]
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.slow
def test_compile_with_a_full_graph():
    model, args = DIFFUSERS["UNet2DModel, resnet sampling"]()
    model = nn.ModuleList([model, upsampling.Upsample2D(3, use_conv=True)])

    def forward(*args):
        return model[1](model[0](*args).sample)

    lean(wake(model))
    output = run(
        torch.compile(forward, fullgraph=True, backend="eager"), *args, dtype=torch.float16
    )
    assert output.dtype == torch.float16
    assert distance(output, run(forward, *args, dtype=torch.float16)) < 5e-3
