"""`cast` spares buffers, all of an adapter, and a quantised layer's scales."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.models.ibert.quant_modules import QuantAct

from modelkit.amp import cast
from modelkit.amp._steps.forward import steps_of
from tests.cast.models import TEXT, error, llama, wide_names
from tests.marks import mostly_slow
from tests.modules.setups import WIDTH
from tests.modules.test_mixed import Dequantising, frozen

F16 = torch.float16
SCHEDULE = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
BUFFERS = [
    SCHEDULE,
    SCHEDULE.to_sparse(),
    torch.tensor(2e-8),
    torch.tensor([1e6 + 1]),
    torch.ones(3, 3).tril(),
    torch.tensor([0.5, -torch.inf, torch.nan]),
    torch.ones(0),
    torch.tensor([1.001]).half(),
    torch.zeros(2).bfloat16(),
]


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_is_half_only_if_it_was_already(persistent, half):
    model = nn.Linear(2, 2)
    for index, value in enumerate(BUFFERS):
        model.register_buffer(f"b{index}", value.clone(), persistent)
    cast(model, half).to(half)
    for buffer, value in zip(model.buffers(), BUFFERS, strict=True):
        torch.testing.assert_close(buffer.float(), value.float(), rtol=0, atol=0, equal_nan=True)
        assert buffer.dtype == (half if value.dtype == half else torch.float32)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return (self.layer(x) + self.mask).softmax(-1) @ x


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("run", ["eager", "scripted", "compiled"])
def test_a_mask_that_is_converted_first_stays_half_and_needs_no_steps(run, half):
    model, x = Masked(), torch.randn(4, 4)
    model.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
    expected = model(x)
    if run == "scripted":
        model = torch.jit.script(model)
    model.mask = model.mask.to(half)
    cast(model, half)
    call = torch.compile(model, fullgraph=True, backend="eager") if run == "compiled" else model
    output = call(x.to(half))
    assert (model.mask.dtype, output.dtype, steps_of(model)) == (half, half, ())
    assert error(output, expected) < 4 * torch.finfo(half).eps


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_buffer_that_is_loaded_after_the_cast(device, half):
    model = nn.Linear(2, 2, device=device)
    model.register_buffer("schedule", torch.arange(4.0, device=device))
    cast(model, half).to_empty(device="cpu")
    model.load_state_dict({"schedule": SCHEDULE[:4], **nn.Linear(2, 2).state_dict()})
    assert torch.equal(model.schedule, SCHEDULE[:4])


@pytest.mark.parametrize("start", [[0.0, 0.0], [0.0, 2.0]])
def test_a_buffer_that_fits_at_first_keeps_its_updates(start, half):
    class Averaging(nn.Linear):
        def forward(self, x):
            self.average.lerp_(x.detach().mean(0).to(self.average.dtype), 1e-2)
            self.steps += 1
            return super().forward(x - self.average)

    model, x = Averaging(2, 2), torch.ones(4, 2)
    model.register_buffer("average", torch.tensor(start))
    model.register_buffer("steps", torch.tensor(2048.0))
    ours = cast(copy.deepcopy(model), half)
    for _ in range(200):
        output, expected = ours(x.to(half)), model(x)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()))
    assert error(output, expected) < 4 * torch.finfo(half).eps


def test_a_layer_of_transformers_keeps_the_updates_of_its_buffers(half):
    model = QuantAct(8, act_range_momentum=1 - 2**-10)
    ours = cast(copy.deepcopy(model), half)
    for x in (torch.tensor([-1.0, 1.0]), *[torch.tensor([-1.25, 1.25])] * 200):
        model(x), ours(x.to(half))
    torch.testing.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize("bias", [0.0, 0.1])
def test_barts_logits_are_half_unless_that_would_round_their_bias(bias, half):
    config = transformers.BartConfig(vocab_size=64, d_model=32, encoder_layers=1, decoder_layers=1)
    model, ids = transformers.BartForConditionalGeneration(config).eval(), torch.tensor([[5, 6, 7]])
    model.final_logits_bias.fill_(bias)
    expected = model(ids).logits
    logits = cast(model, half)(ids).logits
    assert logits.dtype == (torch.float32 if bias else half)
    assert error(logits, expected) < 4 * torch.finfo(half).eps


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8))
        self.register_buffer("alphas_cumprod", SCHEDULE.clone())

    def forward(self, noise):
        return self.sample(noise)

    def sample(self, noise):
        return self.net((1 - self.alphas_cumprod[:4, None]).sqrt() * noise * 100)


class Tiny(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("eps", torch.tensor(2e-8))

    def forward(self, x):
        return super().forward(x * self.eps * 1e7)


class Huge(nn.Module):
    """It reads a buffer of its child's."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.layer.register_buffer("gain", torch.rand(8) * 1e6)

    def forward(self, x):
        return self.norm(self.layer(x * self.layer.gain))


BUILDS = {
    "schedule": Diffusion,
    "tiny": Tiny,
    "huge": Huge,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "older spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "float64": lambda: nn.Sequential(nn.BatchNorm1d(8), Diffusion()).double(),
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_model_runs_with_its_float32_buffers(name, half):
    model, x = BUILDS[name](), torch.randn(4, 8)
    expected = copy.deepcopy(model).float()(x)
    output = cast(model, half)(x.to(half))
    assert (type(output), output.dtype == torch.float64) == (torch.Tensor, False)
    assert error(output, expected) < 4 * torch.finfo(half).eps


def test_another_method_than_forward_reads_a_float32_buffer(half):
    model, x = Diffusion(), torch.randn(4, 8)
    expected = model.sample(x)
    output = cast(model, half).sample(x.to(half))
    assert (type(output), output.dtype) == (torch.Tensor, half)
    assert error(output, expected) < 4 * torch.finfo(half).eps


@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.float32), ("cpu", F16)])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_only_the_cpu_and_cuda_get_a_half_input_with_float32_statistics(norm, device, dtype):
    """The meta device stands for MPS, where older torch aborts on that mix."""

    class Inputs(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "_norm" in str(func):
                seen.add(args[0].dtype)
            return func(*args, **kwargs or {})

    model, seen = cast(norm(2, affine=True, track_running_stats=True).eval(), F16), set()
    model, x = model.to(device), torch.ones(3, 2, 4, dtype=F16, device=device)
    with Inputs():
        assert model(x).dtype == F16
    assert seen == {dtype}


TARGETS = {"target_modules": ["q_proj"]}
ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(**TARGETS, init_lora_weights=False, modules_to_save=["norm"]),
    "DoRA": lambda: peft.LoraConfig(**TARGETS, init_lora_weights=False, use_dora=True),
    "tokens": lambda: peft.LoraConfig(**TARGETS, trainable_token_indices=[1, 2]),
    "IA3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=[]),
    "VeRA": lambda: peft.VeraConfig(**TARGETS, r=4),
    "LoHa": lambda: peft.LoHaConfig(**TARGETS),
    "OFT": lambda: peft.OFTConfig(**TARGETS),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "p-tuning": lambda: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8
    ),
}


@pytest.mark.parametrize("name", mostly_slow(ADAPTERS, "LoRA", "VeRA", "prompt"))
def test_an_adapter_that_is_frozen_during_the_cast_trains_afterwards(name, half):
    model, tokens = peft.get_peft_model(llama(), ADAPTERS[name]()).eval(), torch.randint(64, (2, 6))
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    expected = model(input_ids=tokens).logits
    cast(model.requires_grad_(False), half).to(half)
    assert trained.keys() <= wide_names(model)
    assert model.get_base_model().model.layers[0].mlp.up_proj.weight.dtype == half
    for parameter in trained.values():
        parameter.requires_grad_()
    logits = model(input_ids=tokens).logits
    assert error(logits, expected) < 8 * torch.finfo(half).eps
    logits.float().square().mean().backward()
    assert any(p.grad is not None and p.grad.norm() > 0 for p in trained.values())


def test_the_scales_of_float8_layers_and_experts(half):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(**TEXT, **sizes, num_experts=2, num_experts_per_tok=1)
    fp8 = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    model = replace_with_fp8_linear(transformers.Qwen3MoeForCausalLM(config), ["lm_head"], fp8)
    before = {key: value.dtype for key, value in model.state_dict().items()}
    assert any(".experts." in key and "scale" in key for key in before)
    for key, value in cast(model, half).half().to(half).state_dict().items():
        assert value.dtype == (before[key] if "_proj" in key else half), key


@pytest.mark.parametrize("hold", [frozen, nn.Buffer])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float8_e4m3fn])
def test_what_lies_beside_a_quantised_tensor_of_any_name(dtype, hold, half):
    class Layer(Dequantising):
        def forward(self, x):
            return nn.functional.linear(x, self.codes.to(x.dtype) * self.scale, self.bias)

    model, x = Layer(dtype, hold), torch.randn(2, WIDTH)
    model.bias = nn.Parameter(torch.randn(WIDTH))
    expected, scale = model(x), model.scale.clone()
    cast(model, half).to(half)
    assert (model.codes.dtype, model.bias.dtype) == (dtype, half)
    assert torch.equal(model.scale, scale)
    assert error(model(x.to(half)), expected) < 4 * torch.finfo(half).eps
