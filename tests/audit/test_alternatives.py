"""`cast`, checkpointing and torch's own layers: each is followed as printed, and then checked."""

import copy
import re

import peft
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from modelkit import amp
from tests.amp.architectures import ARCHITECTURES, Called, image, tokens
from tests.amp.families import TEXT
from tests.amp.models import run
from tests.audit.models import Apply, activations, mlp, slow
from tests.audit.test_exactness import Residual, error, followed, printed_advice
from tests.audit.test_isolation import both_ways
from tests.marks import needs_simulation
from tests.precision import Meter, distance, results

BF16, F32 = torch.bfloat16, torch.float32


def language(kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **TEXT | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora(kind="llama", **options):
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    return Called(peft.get_peft_model(language(kind, **options), config), pick=0), tokens()


def frozen_backbone():
    model = timm.create_model("test_vit", img_size=32).requires_grad_(False)
    model.blocks[0].requires_grad_(True)
    return model, image(3, 32, 32)


def held(model, args):
    """By the tests' own meter, and without the weights themselves."""
    with Meter() as meter:
        output = run(model, *args)
    assert output.requires_grad
    own = {id(weight.untyped_storage()) for weight in model.parameters()}
    return sum(size for key, (_, size, _) in meter.storages.items() if key not in own)


class TestCast:
    @both_ways
    @pytest.mark.parametrize(
        "build",
        [
            lora,
            slow(lambda: lora("gpt2")),
            slow(lambda: lora(tie_word_embeddings=True)),
            slow(frozen_backbone),
        ],
        ids=["Llama", "GPT-2", "tied", "a frozen backbone"],
    )
    def test_frozen_weights(self, build, simulate):
        model, args = build()
        report = amp.audit(model, args, dtype=BF16, simulate=simulate)
        (code,) = [code for code in printed_advice(report) if ".cast(" in code]
        assert "rounds the frozen weights for good" in report.alternatives[0].description
        assert {weight.dtype for weight in model.parameters()} == {F32}
        half = followed(code, model)
        assert {weight.dtype for weight in half.parameters() if weight.requires_grad} == {F32}
        assert error(half, args, model) <= 1.5 * error(model, args, model)
        assert distance(results(half, args, BF16)[1], results(model, args, F32)[1]) < 0.1
        assert held(half, args) < 0.95 * held(model, args)
        after = amp.audit(half, args, dtype=BF16, simulate=simulate)
        assert activations(after) == report.alternatives[0].saved_bytes
        assert ".cast(" not in str(after)

    def test_it_is_the_advice_where_optimize_has_none_and_its_figures_are_right(self):
        layers = [nn.Linear(64, 64).requires_grad_(False) for _ in range(2)]
        model, x = nn.Sequential(*layers), torch.randn(8, 64, requires_grad=True)
        model.append(nn.Sigmoid())
        report = amp.audit(model, x, dtype=BF16)
        assert report.advice == "modelkit.amp.cast(model, torch.bfloat16)"
        assert report.advised_bytes == 8 * 64 * 2
        assert "this call keeps 1,024 B, not 17 KiB." in report.alternatives[0].description
        assert printed_advice(report) == [report.advice]

    def test_a_deep_residual_path_stays_float32(self):
        blocks = [Residual(0).requires_grad_(False) for _ in range(40)]
        blocks[0] = peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["layer"]), blocks[0]
        )
        model, args = nn.Sequential(nn.Embedding(50, 32).requires_grad_(False), *blocks), tokens()
        stock = error(model, args, model)
        assert error(amp.cast(copy.deepcopy(model), BF16), args, model) > 1.5 * stock
        advice = amp.audit(model, args, dtype=BF16).advice
        assert advice == "modelkit.amp.cast(model, torch.bfloat16, float32=('0',))"
        assert error(followed(advice, model), args, model) <= 1.5 * stock

    def test_weights_that_are_trained_are_never_rounded(self):
        assert ".cast(" not in str(amp.audit(language(), tokens(), dtype=BF16))

    @pytest.mark.usefixtures("process_group")
    def test_a_distributed_model_is_told_to_cast_first(self):
        model, args = lora()
        report = amp.audit(DistributedDataParallel(model), args, dtype=BF16)
        assert report.advice is None
        assert "before you distribute" in report.alternatives[0].description
        half = DistributedDataParallel(followed(report.alternatives[0].code, model))
        assert error(half, args, model) <= 1.5 * error(model, args, model)


SWITCHED = {
    "gradient_checkpointing_enable": lambda: (Called(language("phi"), pick=0), tokens()),
    "enable_gradient_checkpointing": ARCHITECTURES["diffusers AutoencoderKL"],
    "set_grad_checkpointing": lambda: (timm.create_model("test_efficientnet"), image(3, 64, 64)),
}


class TestCheckpointing:
    @pytest.mark.parametrize(
        "switch", [s if s.startswith("gradient") else slow(s) for s in SWITCHED]
    )
    def test_alone_and_with_optimize(self, switch):
        model, args = SWITCHED[switch]()
        report = amp.audit(model, args, dtype=BF16)
        alone, both = report.alternatives
        assert alone.code.endswith(f".{switch}()")
        assert "costs a second forward pass" in alone.description
        assert printed_advice(report) == [
            report.advice,
            alone.code,
            f"{alone.code}; {report.advice}",
        ]
        for other, without in (alone, model), (both, followed(report.advice, model)):
            changed = followed(other.code, model)
            after = amp.audit(changed, args, dtype=BF16)
            assert activations(after) == other.saved_bytes < 0.95 * activations(report)
            assert not after.alternatives
            assert distance(results(changed, args, BF16)[1], results(without, args, BF16)[1]) < 0.02
        assert amp.audit(model, args, dtype=BF16) == report

    def test_it_is_still_named_if_it_fails_together_with_optimize(self):
        class Switched(nn.Sequential):
            is_on = False

            def enable_gradient_checkpointing(self):
                self.is_on = True

            def forward(self, x):
                if self.is_on and "forward" in vars(self[1]):
                    raise NotImplementedError("a patched norm")
                layers = super().forward
                return checkpoint(layers, x, use_reentrant=False) if self.is_on else layers(x)

        model, x = Switched(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 4)), torch.ones(9, 8)
        report = amp.audit(model, x, dtype=BF16)
        (alone,) = report.alternatives
        assert (
            activations(amp.audit(followed(alone.code, model), x, dtype=BF16)) == alone.saved_bytes
        )
        assert "raised NotImplementedError: a patched norm" in report.notes[0]

    def test_lora_still_gets_its_gradients(self):
        model, args = lora()
        code = amp.audit(model, args, dtype=BF16).alternatives[-1].code
        assert code == "model.get_submodule('model').gradient_checkpointing_enable()"
        assert torch.equal(
            results(followed(code, model), args, BF16)[1], results(model, args, BF16)[1]
        )

    @pytest.mark.usefixtures("process_group")
    def test_the_code_reaches_through_a_wrapper(self):
        model = DistributedDataParallel(language())
        (other,) = amp.audit(model, tokens(), dtype=BF16).alternatives
        exec(other.code, {"model": model})
        assert activations(amp.audit(model, tokens(), dtype=BF16)) == other.saved_bytes

    @pytest.mark.filterwarnings("error::UserWarning")
    def test_a_switch_that_does_nothing_or_is_refused_is_not_named(self):
        assert not amp.audit(language().eval(), tokens(), dtype=BF16).alternatives
        model = language("openai-gpt")
        assert not model.supports_gradient_checkpointing
        assert not amp.audit(model, tokens(), dtype=BF16).alternatives


class Gelu(nn.Module):
    def forward(self, x):
        return x * 0.5 * (1 + torch.erf(x / 2**0.5))


class Norm(nn.Module):
    def __init__(self, dim=-1):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(16)), nn.Parameter(torch.rand(16))
        self.eps, self.dim = 1e-5, dim

    def forward(self, x):
        x = x - x.mean(self.dim, keepdim=True)
        return (
            x / (x.square().mean(self.dim, keepdim=True) + self.eps).sqrt() * self.weight
            + self.bias
        )


class TestFormulas:
    @both_ways
    @pytest.mark.parametrize(
        ("build", "layer"),
        [
            (lambda: ACT2FN["gelu_new"], "nn.GELU('tanh')"),
            (Gelu, "nn.GELU()"),
            (lambda: LlamaRMSNorm(16), "nn.RMSNorm(16, eps=1e-06)"),
            (Norm, "nn.LayerNorm(16, eps=1e-05)"),
            # These only resemble a layer of torch's.
            (lambda: ACT2FN["quick_gelu"], None),
            (lambda: GemmaRMSNorm(16), None),
            (lambda: Norm(0), None),
        ],
    )
    def test_the_layer_that_is_named_gives_the_same_and_keeps_less(self, build, layer, simulate):
        model, args = mlp()
        model = nn.Sequential(model[0], build(), model[3])
        report = amp.audit(model, args, simulate=simulate)
        (note,) = report.notes
        assert note.startswith(f"{type(model[1]).__name__} holds ")
        assert re.findall(r"one op, (.*\))\.", note) == [layer] * bool(layer)
        if layer:
            expected, theirs = model(*args), eval(layer)
            theirs.load_state_dict(model[1].state_dict())
            model[1] = theirs
            assert distance(model(*args), expected) < 1e-6
            if note.endswith("call optimize."):
                amp.optimize(model)
            after = amp.audit(model, args, simulate=simulate)
            assert activations(after) < activations(report)
            assert not after.notes

    @needs_simulation
    def test_gpt2_on_the_meta_device(self):
        with torch.device("meta"):
            model = language("gpt2")
        report = amp.audit(model, tokens(), simulate="cuda")
        assert re.search(r"NewGELUActivation holds \d+ KiB of \d+ KiB", str(report))
        assert report.notes[0].endswith("nn.GELU('tanh').")

    def test_trying_a_module_leaves_it_as_it_was(self):
        def forward(self, x):
            self.calls.append(1)
            return x * torch.rand(()).sin() * x.sin().sin()

        model, state = Apply(forward, calls=[]), torch.get_rng_state()
        assert amp.audit(model, torch.ones(64, requires_grad=True)).notes
        assert not model.calls
        assert torch.equal(torch.get_rng_state(), state)
