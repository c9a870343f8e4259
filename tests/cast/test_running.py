"""A cast model gives float32's answer, with autocast off or on."""

import copy
import io
import pickle
import random
from pathlib import Path

import diffusers
import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.networks import nets
from torch import nn
from torch.utils.checkpoint import checkpoint

import modelkit
from modelkit import module_dtype
from modelkit.amp import cast, optimize, restore
from modelkit.amp._steps.forward import steps_of
from tests.cast.models import error, llama, t5, vae, wide_names
from tests.marks import mostly_slow, needs_newer_compile, on_old_torch
from tests.replicas import run_replicated
from tests.wrapping import WRAPPERS

F16 = torch.float16


@pytest.fixture(params=[False, True], ids=["plain", "autocast"])
def running(request):
    return lambda dtype: torch.autocast("cpu", dtype, enabled=request.param)


@torch.no_grad()
def test_far_positions_of_a_rotary_model(half, running):
    model, tokens = llama(), torch.randint(64, (1, 256))
    options = {"input_ids": tokens, "position_ids": torch.arange(0, 4096, 16)[None]}
    expected, plain = model(**options).logits, copy.deepcopy(model).to(half)
    with running(half):
        output = cast(model, half).to(half)(**options)
        assert error(output.logits, expected) < error(plain(**options).logits, expected) / 2
    assert type(output.past_key_values.layers[0].keys) is torch.Tensor


@pytest.mark.parametrize(
    "block",
    [
        "mid_block.resnets.0",
        "up_blocks.0.resnets.0",
        "up_blocks.1.resnets.0",
        "up_blocks.1.resnets.1",
    ],
)
@torch.no_grad()
def test_a_decoder_whose_one_block_overflows(block, running):
    model, latent, peaks = vae(block := f"decoder.{block}"), torch.randn(1, 4, 4, 4), []
    with model.get_submodule(block).register_forward_hook(lambda *io: peaks.append(io[2].max())):
        expected = model.decode(latent).sample
    assert peaks[0] > 5e5
    assert not copy.deepcopy(model).half().decode(latent.half()).sample.isfinite().all()
    cast(model, F16, float32=block)
    assert all(name.startswith(block) for name in wide_names(model))
    with running(F16):
        image = model.decode(latent.half()).sample
    assert (type(image), image.dtype) == (torch.Tensor, F16)
    assert error(image, expected) < 0.02


@torch.no_grad()
def test_t5_with_a_residual_path_beyond_float16(running):
    model, tokens = t5(), torch.randint(64, (1, 8))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e5)
    expected = model(tokens, decoder_input_ids=tokens).logits
    with running(F16):
        assert error(cast(model, F16)(tokens, decoder_input_ids=tokens).logits, expected) < 0.01


class Norm(nn.Module):
    def forward(self, x):
        return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


class Residual(nn.Module):
    """Loud makes values near 1e6, which take each road that hand-written networks have."""

    def __init__(self, road, norm):
        super().__init__()
        self.first, self.loud, self.next, self.last = (nn.Linear(8, 8) for _ in range(4))
        self.road, self.norm = road, norm
        self.loud.weight.data *= 1e5
        self.loud.bias.data += 1e6 * torch.randn(8)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.norm(ROADS[self.road](self, x, self.loud(x))))


def in_place(model, x, loud):
    x = x * 1
    x += loud
    return x


def into_slice(model, x, loud):
    loud = loud.clone()
    loud[:, :2] = x[:, :2]
    return loud.index_add(1, torch.tensor([3]), x[:, :1])


ROADS = {
    "sum": lambda model, x, loud: x + loud,
    "in place": in_place,
    "into it": lambda model, x, loud: model.next(loud.clone().add_(x).relu_()),
    "slice": into_slice,
    "layer": lambda model, x, loud: model.next(F.relu(loud)),
    "matmul": lambda model, x, loud: loud @ model.next.weight.t(),
    "einsum": lambda model, x, loud: torch.einsum("bi,oi->bo", loud, model.next.weight),
    "cat": lambda model, x, loud: torch.cat([loud.chunk(2, 1)[0], x[:, 4:]], 1),
    "its dtype": lambda model, x, loud: loud + model.next(x.to(loud.dtype)),
    "its weight": lambda model, x, loud: model.next(x @ model.loud.weight.t() + model.loud.bias),
    "sort": lambda model, x, loud: model.next(loud.sort().values),
    "own cast": lambda model, x, loud: loud.to(x.dtype) + loud.type_as(x),
    "checkpoint": lambda model, x, loud: checkpoint(model.next, loud, use_reentrant=False),
    "reentrant": lambda model, x, loud: checkpoint(model.next, loud, use_reentrant=True),
}


@pytest.mark.parametrize(
    "norm", [lambda: nn.LayerNorm(8), lambda: nn.RMSNorm(8), Norm, lambda: nn.BatchNorm1d(8)]
)
@pytest.mark.parametrize("road", ROADS)
def test_large_values_reach_the_next_norm_and_no_further(road, norm, running):
    model, x = Residual(road, norm()), torch.randn(16, 8)
    ours = cast(copy.deepcopy(model), F16, float32="loud")
    expected = model(x)
    with running(F16):
        output = ours(x.half())
    assert (type(output), output.dtype) == (torch.Tensor, F16)
    assert error(output, expected) < 0.01
    for result in expected, output:
        (result.float() * x).sum().backward()
    assert error(ours.loud.weight.grad, model.loud.weight.grad) < 0.02


def test_bfloat16_has_the_range_to_narrow_at_the_next_layer():
    model = cast(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.bfloat16, float32="0")
    assert model(torch.ones(2).bfloat16()).dtype == torch.bfloat16


class Attention(nn.Module):
    """Hand-written, with a loose table of positions, a rotary cache and LoRA."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(6, 8))
        self.tables, self.q, self.k, self.v = Tables(), nn.Linear(8, 8), LoRA(), nn.Linear(8, 8)
        self.extra = nn.ParameterList([torch.randn(8)])

    def forward(self, x):
        x = x + self.positions * self.extra[0]
        q, k = (layer(x) * self.tables() for layer in (self.q, self.k))
        return F.scaled_dot_product_attention(q / 4, k, self.v(x))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos_cached", torch.randn(6, 8).cos())

    def forward(self):
        return self.cos_cached


class LoRA(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.lora_A, self.lora_up = nn.Parameter(torch.randn(2, 8) / 4), nn.Linear(2, 8)

    def forward(self, x):
        return super().forward(x) + self.lora_up(x @ self.lora_A.t())


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)


NETWORKS = {
    "attention": (Attention, (2, 6, 8)),
    "encoder": (encoder, (2, 6, 8)),
    "segresnet": (lambda: nets.SegResNet(2), (1, 1, 16, 16)),
    "dynunet": (lambda: nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2]), (1, 1, 16, 16)),
    "resnet": (lambda: nets.resnet10(spatial_dims=2, widen_factor=0.125), (2, 3, 8, 8)),
    "vit": (lambda: nets.ViT(1, 8, 4, 8, 8, 2, 2, spatial_dims=2), (1, 1, 8, 8)),
    "vae": (diffusers.AutoencoderKL, (1, 3, 8, 8)),
}


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@pytest.mark.parametrize("name", mostly_slow(NETWORKS, "attention", "encoder", "vit"))
@torch.no_grad()
def test_any_choice_of_modules_and_tensors_runs(name, half, running):
    build, shape = NETWORKS[name]
    model, x, rng = build().eval(), torch.randn(shape), random.Random(0)
    expected, names = first(model(x)), [*dict(model.named_modules()), *model.state_dict()]
    names = [name for name in names if not name.endswith("num_batches_tracked")]
    for _ in range(12):
        chosen = rng.sample(names, rng.randint(0, 3))
        ours = cast(copy.deepcopy(model), half, float32=chosen)
        with running(half):
            output = first(ours(x.to(half)))
        assert type(output) is torch.Tensor, chosen
        assert error(output, expected) < 12 * torch.finfo(half).eps, chosen


def test_running_statistics_are_updated_in_float32(running):
    model, x = nn.Sequential(nn.BatchNorm1d(2)), torch.randn(8, 2).half() * 4000
    ours = cast(copy.deepcopy(model), F16)
    model(x.float())
    with running(F16):
        assert ours(x).dtype == ours[0].weight.dtype == F16
    assert model[0].running_var.max() > 65504
    torch.testing.assert_close(ours[0].running_var, model[0].running_var)


def test_statistics_under_other_names_are_still_updated():
    class Hand(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))
            self.register_buffer("var", torch.ones(2))

        def forward(self, x):
            return F.batch_norm(x, self.mean, self.var, training=True)

    model, x = nn.Sequential(nn.Linear(2, 2), Hand()), torch.randn(8, 2)
    ours = copy.deepcopy(model)
    ours[1].half()
    cast(ours, F16, float32="0")
    assert error(ours(x.half()), model(x)) < 0.01
    assert ours[1].mean.dtype == F16
    assert error(ours[1].mean, model[1].mean) < 0.01


def test_a_metatensor_keeps_its_metadata():
    model, image = nets.SegResNet(2).eval(), MetaTensor(torch.randn(1, 1, 16, 16), meta={"id": 7})
    expected = model(image)
    for float32 in "convInit", "conv_final":
        output = cast(copy.deepcopy(model), F16, float32=float32)(image.half())
        assert (type(output), output.meta["id"]) == (MetaTensor, 7)
        assert error(output.as_tensor(), expected.as_tensor()) < 0.01


def test_a_model_that_expects_its_float32_weights_gets_few_steps():
    def with_steps(model):
        return {name for name, module in cast(model, F16).named_modules() if steps_of(module)}

    assert with_steps(nn.Sequential(nn.Linear(1, 1))) == set()
    assert with_steps(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))) == {"1"}
    assert with_steps(llama()) == {"", "model.rotary_emb"}


def test_what_a_part_of_the_model_returns_acts_as_a_tensor():
    model = cast(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), F16, float32="0")
    with torch.no_grad():
        value = model[0](torch.ones(2).half())
    assert repr(value).startswith("tensor(")
    assert value.half().dtype == F16
    assert not hasattr(value, "meta")
    for twin in pickle.loads(pickle.dumps(value)), copy.deepcopy(value):
        assert type(twin) is torch.Tensor
        assert twin.tolist() == value.tolist()
    assert model[1](value).isfinite().all()


def mixed():
    """Has each kind of step."""
    torch.manual_seed(0)
    model = nn.Sequential(Attention(), Residual("layer", nn.LayerNorm(8)), nn.BatchNorm1d(6))
    return model.eval(), torch.randn(4, 6, 8)


KEPT = ("1.loud", "0.positions")


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, through_a_file])
def test_a_copy_runs_and_guards_its_own_weights(twin_of):
    model, x = mixed()
    expected = model(x)
    twin = twin_of(cast(model, F16, float32=KEPT))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert wide_names(twin.bfloat16().half()) == wide_names(model)
    assert model[1].first.weight.dtype == F16
    assert error(twin(x.half()), expected) < 0.05


def test_a_stored_model_opens():
    stored = torch.load(Path(__file__).with_name("stored") / "cast.pt", weights_only=False)
    model = stored["model"].half()
    assert wide_names(model) == stored["kept"]
    assert error(model(stored["x"].half()), stored["expected"]) < 0.01
    assert not wide_names(restore(model).half())


def test_data_parallel(replica_device):
    model, x = mixed()
    model, x = cast(model, F16, float32=KEPT).to(replica_device), x.to(replica_device, F16)
    assert error(run_replicated(model, x, device=replica_device), model(x)) < 0.002


def test_ddp(process_group):
    model, x = mixed()
    twin = copy.deepcopy(cast(model, F16, float32=KEPT))
    for runner in WRAPPERS["ddp"](model), twin:
        runner(x.half()).float().square().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@needs_newer_compile
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(backend):
    model, x = mixed()
    expected = model(x)
    compiled = torch.compile(cast(model, F16, float32=KEPT), fullgraph=True, backend=backend)
    output = compiled(x.half())
    assert type(output) is torch.Tensor
    assert error(output, expected) < 0.01
    output.float().sum().backward()
    assert model[1].loud.weight.grad.isfinite().all()


@on_old_torch(AttributeError)  # It lacks the option below.
@pytest.mark.parametrize(
    ("road", "part"),
    [
        ("in place", ""),
        ("sum", "norm"),
        *(
            pytest.param(road, "", marks=pytest.mark.slow)
            for road in ("sum", "into it", "matmul", "cat", "own cast")
        ),
    ],
)
def test_large_values_in_and_into_a_compiled_part(road, part):
    model, x = Residual(road, Norm()), torch.randn(4, 8)
    expected = model(x)
    cast(model, F16, float32="loud").get_submodule(part).compile(
        fullgraph=True, backend="aot_eager"
    )
    # As the docs advise for a part: torch's check of a graph's first run takes no tensor subclass.
    with torch._functorch.config.patch(check_custom_op_aliasing=not part):
        assert error(model(x.half()), expected) < 0.01


@pytest.mark.slow
@needs_newer_compile
@torch.no_grad()
def test_real_models_compile():
    model, latent = vae(block := "decoder.up_blocks.0.resnets.0"), torch.randn(1, 4, 4, 4)
    expected = model.decoder(latent)
    cast(model, F16, float32=block)
    decoder = torch.compile(model.decoder, fullgraph=True, backend="aot_eager")
    assert error(decoder(latent.half()), expected) < 0.02
    for model, name in (llama(), "labels"), (t5(), "decoder_input_ids"):
        options = dict.fromkeys(("input_ids", name), torch.randint(64, (1, 8)))
        expected = model(**options, use_cache=False).logits
        compiled = torch.compile(cast(model, F16), fullgraph=True, backend="aot_eager")
        assert error(compiled(**options, use_cache=False).logits, expected) < 0.01


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("order", ["cast first", "optimize first", "only optimize names it"])
def test_with_optimize_in_either_order(order, recompute, running):
    model, latent = vae(block := "decoder.up_blocks.0.resnets.0"), torch.randn(1, 4, 4, 4)
    expected = model.decode(latent).sample
    if order == "cast first":
        optimize(cast(model, F16, float32=block), recompute=recompute)
    else:
        optimize(model, float32=block, recompute=recompute)
        cast(model, F16, float32=block if order == "optimize first" else ())
    with running(F16):
        image = model.half().decode(latent.half()).sample
    assert error(image, expected) < 0.02
    image.float().mean().backward()
    assert model.decoder.conv_in.weight.grad.isfinite().all()
    assert module_dtype(model) == F16


def test_the_advice_of_optimize_for_a_half_model():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)), torch.randn(3, 2)
    expected = model(x)
    with pytest.raises(ValueError, match=r"amp\.cast") as caught:
        optimize(model.half(), float32="0")
    eval(str(caught.value).split("`")[1], {"modelkit": modelkit, "torch": torch, "model": model})
    assert error(optimize(model, float32="0")(x.half()), expected) < 0.01
