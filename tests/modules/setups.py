"""Real models in real set-ups, each with the dtype and device that it wants and that it holds.

The benchmarks score the peers on this table too. Building one may need a process group.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import accelerate
import bitsandbytes as bnb
import diffusers
import peft
import torch
import torchao.quantization as ao
import transformers
from accelerate import hooks
from accelerate.big_modeling import attach_layerwise_casting_hooks
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from torch import bfloat16, complex64, float16, float32, float64, int8, nn, qint8, uint8
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

from tests.wrapping import WRAPPERS, data_parallel, fabric, fsdp1, fsdp2

float8 = torch.float8_e4m3fn
WIDTH = 64


def feed(model, dtype, device):
    return model(torch.ones(2, WIDTH, dtype=dtype, device=device))


class SetUp(NamedTuple):
    build: Callable[[], nn.Module]
    dtype: torch.dtype
    device: torch.device
    held_dtype: torch.dtype
    held_device: torch.device
    run: Callable | None
    """Runs the model on an input of a given dtype and device, where a CPU can."""


SETUPS = {}


def case(name, build, dtype, device="cpu", *, held=None, on=None, run=feed):
    assert name not in SETUPS
    devices = torch.device(device), torch.device(on or device)
    SETUPS[name] = SetUp(build, dtype, devices[0], held or dtype, devices[1], run)


def setup(*answers, **options):
    return lambda build: case(build.__name__, build, *answers, **options)


def linear(dtype=float32, bias=True):
    return nn.Linear(WIDTH, WIDTH, bias, dtype=dtype)


def net(dtype=float32, bias=True):
    return nn.Sequential(nn.Identity(), linear(dtype, bias), nn.ReLU(), linear(dtype, bias))


def changed(change, build=net):
    """For the functions that work in place."""

    def apply():
        model = build()
        change(model)
        return model

    return apply


def folder():
    return tempfile.mkdtemp(dir=_FOLDERS.name)


_FOLDERS = tempfile.TemporaryDirectory()


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)


def denoise(model, dtype, device):
    return model(torch.ones(1, 3, 8, 8, dtype=dtype, device=device), 1)


# Distributed mixed precision

HALF1, HALF2 = MixedPrecision(bfloat16), MixedPrecisionPolicy(bfloat16)
case("fsdp1", lambda: fsdp1(net(float64)), float64)
case("fsdp1_mixed", lambda: fsdp1(net(), mixed_precision=HALF1), bfloat16, held=float32)
case(
    "fsdp1_mixed_flat",
    lambda: fsdp1(net(), mixed_precision=HALF1, use_orig_params=False),
    bfloat16,
    held=float32,
)
case(
    "fsdp1_mixed_compiled",
    lambda: WRAPPERS["compile"](fsdp1(net(), mixed_precision=HALF1)),
    bfloat16,
    held=float32,
    run=None,
)
case("fsdp2", lambda: fsdp2(net(float64)), float64)
case("fsdp2_mixed", lambda: fsdp2(net(), mp_policy=HALF2), bfloat16, held=float32)
case(
    "fsdp2_after_forward",
    changed(lambda model: feed(fsdp2(model, mp_policy=HALF2), bfloat16, "cpu")),
    bfloat16,
    held=float32,
)
case(
    "fsdp2_mixed_child",
    changed(lambda model: [fsdp2(model[index], mp_policy=HALF2) for index in (1, 3)]),
    bfloat16,
    held=float32,
)
case(
    "fsdp2_meta",
    lambda: fsdp2(net().to("meta"), mp_policy=HALF2),
    bfloat16,
    "meta",
    held=float32,
    run=None,
)
case(
    "fsdp2_materialised",
    lambda: fsdp2(net().to("meta"), mp_policy=HALF2).to_empty(device="cpu"),
    bfloat16,
    held=float32,
)


@setup(bfloat16, held=float32, run=None)
def ddp_mixed():
    # DDP copies the weights on an accelerator's stream.
    with contextlib.nullcontext() if torch.cuda.is_available() else mock.patch("torch.Stream"):
        return DistributedDataParallel(net(), mixed_precision=_MixedPrecision(*[bfloat16] * 3))


case("fabric_true_half", lambda: fabric(net(), precision="bf16-true"), bfloat16)
case("fabric_autocast", lambda: fabric(net(), precision="bf16-mixed"), float32)

# Float32 weights in a half-precision model


def wan():
    """Its first parameter, `scale_shift_table`, is one that `from_pretrained` keeps in float32."""
    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "attention_head_dim": 12}
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=1, in_channels=2, out_channels=2, num_layers=1, **sizes
    )
    model.save_pretrained(path := folder())
    return type(model).from_pretrained(path, torch_dtype=bfloat16)


def run_wan(model, dtype, device):
    video, text = torch.ones(1, 2, 1, 4, 4), torch.ones(1, 2, 8)
    return model(video.to(device, dtype), torch.ones(1), text.to(device, dtype))


case("keep_in_fp32", wan, bfloat16, run=run_wan)
case("keep_in_fp32_wrapped", lambda: data_parallel(wan()), bfloat16, run=run_wan)
case("keep_in_fp32_nested", lambda: nn.ModuleDict({"net": wan()}), bfloat16, run=None)


@setup(float16, run=None)
def keep_in_fp32_transformers():
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small["num_attention_heads"] = 1
    config = transformers.Blip2Config(
        vision_config={**small, "image_size": 4, "patch_size": 2},
        qformer_config={**small, "vocab_size": 8},
        text_config={**small, "model_type": "opt", "vocab_size": 8, "ffn_dim": 8},
    )
    transformers.Blip2Model(config).save_pretrained(path := folder())
    model = transformers.Blip2Model.from_pretrained(path, dtype=float16)
    assert next(model.parameters()).dtype == float32
    return model


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"]))


case("peft_lora", lambda: with_lora(net(bfloat16)), bfloat16)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.lora_A = nn.Parameter(torch.ones(WIDTH, 1))
        self.lora_B = nn.Parameter(torch.ones(1, WIDTH))
        self.base = linear(bfloat16)

    def forward(self, x):
        return self.base(x) + (x.float() @ self.lora_A @ self.lora_B).to(x.dtype)


case("lora_registered_first", LoRA, bfloat16)


class Adapted(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors, self.base = nn.ModuleList(factors), linear(bfloat16)

    def forward(self, x):
        down, up = sorted(self.factors, key=lambda factor: factor.out_features)
        return self.base(x) + up(down(x.float())).to(x.dtype)


case("lora_layers_first", lambda: Adapted([nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)]), bfloat16)
case("lora_up_first", lambda: Adapted([nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4)]), bfloat16)
case("batch_norm_first", lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), net(bfloat16)), bfloat16)
case("layer_norm_first", lambda: nn.Sequential(nn.LayerNorm(WIDTH), net(bfloat16)), bfloat16)


class Tower(nn.Module):
    """Casts its loose parameters where it uses them, as vision towers do."""

    def __init__(self, listed=False):
        super().__init__()
        positions = nn.Parameter(torch.ones(WIDTH))
        self.positions = nn.ParameterList([positions]) if listed else positions
        self.layers = net(float16)

    def forward(self, x):
        return self.layers(x + next(self.parameters()).to(x.dtype))


case("loose_parameter", Tower, float16)
case("loose_parameter_nested", lambda: nn.Sequential(Tower()), float16)
case("loose_parameter_list", lambda: Tower(listed=True), float16)


@setup(float32, run=None)
def loose_parameter_without_a_layer():
    first = nn.Sequential(nn.ReLU())
    first.kernel = nn.Parameter(torch.ones(1))
    return nn.Sequential(first, linear(float16))


class Widening(nn.Module):
    """Its float32 layer reads the input, although it has the name and shape of one of LoRA's."""

    def __init__(self):
        super().__init__()
        self.lora_down, self.head = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH).half()

    def forward(self, x):
        return self.head(self.lora_down(x).half())


case("float32_stem", Widening, float32)

# Layerwise casting

for name, cast in ("diffusers", apply_layerwise_casting), ("hf", attach_layerwise_casting_hooks):
    build = changed(lambda model, cast=cast: cast(model, float8, bfloat16))
    case(f"layerwise_{name}", build, bfloat16, held=float8)
case(
    "layerwise_unet",
    changed(lambda model: model.bfloat16().enable_layerwise_casting(float8, bfloat16), unet),
    bfloat16,
    held=float8,
    run=denoise,
)
case(
    "layerwise_half_storage",
    changed(lambda model: apply_layerwise_casting(model, float16, float32)),
    float32,
    held=float16,
)


@setup(bfloat16, held=float8, on="meta", run=None)
def layerwise_chained_after_offload():
    model = net().to(float8)
    accelerate.cpu_offload(model, "cpu")
    # Chaining twice nests one chain in another.
    for hook in hooks.LayerwiseCastingHook(float8, bfloat16, False), hooks.ModelHook():
        hooks.add_hook_to_module(model[1], hook, append=True)
    return model


# Offloading. "cpu:0" stands for an accelerator: it runs, and it is not where the weights are.

case("cpu_offload", lambda: accelerate.cpu_offload(net(), torch.device("cpu")), float32, on="meta")
case("cpu_offload_root", lambda: accelerate.cpu_offload(linear(), "cpu"), float32, on="meta")
case("disk_offload", lambda: accelerate.disk_offload(net(), folder(), "cpu"), float32, on="meta")
case(
    "cpu_offload_unet",
    lambda: accelerate.cpu_offload(unet(), "cpu"),
    float32,
    on="meta",
    run=denoise,
)
for device in 0, 1, "cuda:1":
    case(
        f"cpu_offload_to_{device}",
        lambda device=device: accelerate.cpu_offload(net(), device),
        float32,
        f"cuda:{str(device)[-1]}",
        on="meta",
        run=None,
    )
case(
    "offload_leaves_only",
    changed(lambda model: hooks.attach_align_device_hook(model, "cpu", offload=True)),
    float32,
    on="meta",
)
case(
    "offload_whole_model",
    lambda: accelerate.cpu_offload_with_hook(net(), "cpu:0")[0],
    float32,
    "cpu:0",
    on="cpu",
)
case(
    "hook_without_device",
    lambda: hooks.add_hook_to_module(net(), hooks.AlignDevicesHook(io_same_device=True)),
    float32,
)
case(
    "device_map",
    lambda: accelerate.dispatch_model(net(), {"1": "disk", "3": "cpu"}, offload_dir=folder()),
    float32,
    on="meta",
)


def group_offload(level, device="cpu:0", **options):
    return lambda model: apply_group_offloading(
        model, torch.device(device), offload_type=level, num_blocks_per_group=1, **options
    )


for level in "leaf_level", "block_level":
    for name, build, run in [
        ("", net, feed),
        ("_unet", unet, denoise),
        ("_norm_first", lambda: nn.Sequential(nn.LayerNorm(WIDTH), linear()), feed),
    ]:
        build = changed(group_offload(level), build)
        case(f"group_offload_{level}{name}", build, float32, "cpu:0", on="cpu", run=run)

# Quantisation


def four_bit(storage=uint8, compute=bfloat16, bias=True):
    options = {"quant_storage": storage, "compute_dtype": compute}
    return bnb.nn.Linear4bit(WIDTH, WIDTH, bias, **options).half().to("cpu")


def eight_bit(bias=True):
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias, has_fp16_weights=False).bfloat16().to("cpu")


for storage in uint8, float32, float16:
    case(f"bnb4_{storage}", lambda storage=storage: four_bit(storage), bfloat16, held=storage)
case("bnb4_no_compute_dtype", lambda: four_bit(float32, None, False), float16, held=float32)
case(
    "bnb4_among_other_layers",
    lambda: nn.Sequential(four_bit(bfloat16, float32), linear(float16)),
    float16,
    held=bfloat16,
)
case(
    "bnb4_lora",
    lambda: with_lora(nn.Sequential(nn.Identity(), four_bit(bias=False))),
    bfloat16,
    held=uint8,
)
case("bnb8", eight_bit, bfloat16, held=int8)
case(
    "bnb8_embedding",
    lambda: bnb.nn.Embedding8bit(4, WIDTH, dtype=bfloat16).to("cpu"),
    bfloat16,
    held=int8,
    run=None,
)
case("bnb8_no_bias", lambda: eight_bit(bias=False), float16, held=int8)
for held, config in (int8, ao.Int8WeightOnlyConfig), (float8, ao.Float8WeightOnlyConfig):
    build = changed(lambda model, c=config: ao.quantize_(model, c()), lambda: net(bfloat16, False))
    case(f"torchao_{held}", build, bfloat16, held=held)


def dynamic(model=None, dtype=qint8):
    return torch.ao.quantization.quantize_dynamic(model or net(), dtype=dtype)


case("quantize_dynamic", dynamic, float32, held=qint8)
case("quantize_dynamic_half", lambda: dynamic(dtype=float16), float32, held=float16)
case(
    "quantize_dynamic_cell",
    lambda: dynamic(nn.Sequential(nn.GRUCell(WIDTH, 2))),
    float32,
    held=qint8,
)
case(
    "quantize_dynamic_lstm",
    lambda: dynamic(nn.Sequential(nn.LSTM(WIDTH, 2))),
    float32,
    held=qint8,
    run=lambda model, dtype, device: model(torch.ones(1, 2, WIDTH, dtype=dtype, device=device)),
)


@setup(bfloat16)
def integer_first_parameter():
    model = net(bfloat16)
    model.step = nn.Parameter(torch.tensor(0), requires_grad=False)
    return model


@setup(bfloat16, held=float8, run=None)
def float8_with_float32_scales():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    return nn.Sequential(FP8Linear(WIDTH, WIDTH, block_size=(8, 8)), linear(bfloat16))


# Graphs, and other unusual modules


class Scale(nn.Module):
    def __init__(self, dtype, buffer=False):
        super().__init__()
        if buffer:
            self.register_buffer("scale", torch.ones(WIDTH, WIDTH, dtype=dtype))
        else:
            self.scale = torch.ones(WIDTH, WIDTH, dtype=dtype)

    def forward(self, x):
        return (x * 0.5) @ self.scale


class CastsItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(bfloat16), linear(float64)

    def forward(self, x):
        return self.second(self.first(x.to(torch.bfloat16)).double())


def example(dtype):
    return (torch.ones(2, WIDTH, dtype=dtype),)


def frozen(model):
    return torch.jit.freeze(torch.jit.script(model.eval()))


def reloaded(model):
    torch.jit.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


def exported(model, dtype):
    return torch.export.export(model, example(dtype), strict=False)


case("scripted", lambda: torch.jit.script(net(float64)), float64)
case("scripted_attribute", lambda: reloaded(torch.jit.script(Scale(float64))), float64)
case("scripted_quantised", lambda: torch.jit.script(dynamic()), float32)
case("traced", lambda: torch.jit.trace(net(float64), example(float64)), float64)
case("traced_constant", lambda: torch.jit.trace(Scale(bfloat16), example(bfloat16)), bfloat16)
case("frozen", lambda: frozen(net(float64)), float64)
case("frozen_reloaded", lambda: reloaded(frozen(net(bfloat16))), bfloat16)
case("frozen_two_dtypes", lambda: frozen(CastsItsInput()), bfloat16)
case("frozen_quantised", lambda: frozen(dynamic()), float32)
case("frozen_lstm", lambda: frozen(nn.LSTM(WIDTH, 2).double()), float64, run=None)
case(
    "frozen_mkldnn",
    lambda: torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 3, 3).eval())),
    float32,
    run=lambda model, dtype, device: model(torch.ones(1, 3, 4, 4, dtype=dtype, device=device)),
)
case("exported", lambda: exported(net(float64), float64).module(), float64)
case("exported_then_cast", lambda: exported(net(), float32).module().double(), float64)
case("exported_constant", lambda: exported(Scale(float64), float64).module(), float64)
case("exported_no_weights", lambda: exported(nn.ReLU(), float64).module(), float64)
# Before torch 2.8 the graph does not insist on the example's dtype, so the weights decide.
_CAST_FROM = float32 if torch.__version__ >= "2.8" else bfloat16
case(
    "exported_cast", lambda: exported(CastsItsInput(), float32).module(), _CAST_FROM, held=bfloat16
)
case("unflattened", lambda: torch.export.unflatten(exported(net(float64), float64)), float64)
case("lazy", lambda: nn.LazyLinear(2, dtype=float64), float64)
case(
    "spectral_norm",
    lambda: nn.utils.parametrizations.spectral_norm(linear(float64, False)),
    float64,
)
case("weight_norm_then_cast", lambda: nn.utils.weight_norm(linear(bias=False)).double(), float64)
case("complex", lambda: linear(complex64), complex64)
case("buffer_only", lambda: Scale(float64, buffer=True), float64)
case("attribute_only", lambda: Scale(float64), float64)
