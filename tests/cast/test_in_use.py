"""A cast model among the libraries and habits that surround it."""

import copy

import diffusers
import peft
import pytest
import timm
import torch
import transformers
from torch import nn

from modelkit.amp import cast
from tests.cast.models import TEXT, add_lora, error, llama, t5, unet, vae, wide_names

F16 = torch.float16


@torch.no_grad()
def test_a_model_that_has_run_drops_the_caches_that_it_drops_for_half(half):
    model, x = timm.models.levit.Attention(8, 4, 2, resolution=2), torch.randn(2, 4, 8)
    model.eval()
    model.proj.ln.bn.weight.fill_(1)  # It starts at zero, and so would the output.
    expected = model(x)
    assert error(cast(model, half)(x.to(half)), expected) < 4 * torch.finfo(half).eps


def test_a_head_that_peft_adds_by_itself_trains():
    config = transformers.BertConfig(**TEXT, num_attention_heads=2)
    base = transformers.BertForSequenceClassification(config)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    batch = {"input_ids": torch.randint(64, (4, 8)), "labels": torch.tensor([0, 1, 0, 1])}

    def last_loss(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            optimizer.step()
        return loss.float()

    assert not last_loss(copy.deepcopy(model).half()).isfinite()
    assert error(last_loss(cast(copy.deepcopy(model), F16)), last_loss(model)) < 0.01


@pytest.mark.parametrize("float32", ["conv_in", "conv_out"])
@torch.no_grad()
def test_a_sampler_feeds_a_float32_result_back(float32):
    def sample(model, dtype):
        scheduler, x = diffusers.DDIMScheduler(), noise.to(dtype)
        scheduler.set_timesteps(2)
        for step in scheduler.timesteps:
            x = scheduler.step(model(x, step, prompt.to(dtype)).sample, step, x).prev_sample
        return x

    model, noise, prompt = unet(), torch.randn(1, 4, 4, 4), torch.randn(1, 2, 16)
    expected = sample(model, torch.float32)
    # A pipeline makes its inputs in this dtype, which is that of the first parameter.
    assert error(sample(cast(model, F16, float32=float32), model.dtype), expected) < 0.02


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(4, 4), nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(self.first(x))[0]


def test_a_recurrent_layer_after_a_float32_one(half):
    model, x = Recurrent(), torch.randn(3, 2, 4)
    expected = model(x)
    assert error(cast(model, half, float32="first")(x.to(half)), expected) < 0.02


def test_a_value_that_is_too_large_for_a_recurrent_layer_and_the_advice():
    model, x = Recurrent(), torch.randn(3, 2, 4)
    model.first.weight.data *= 1e6
    model.lstm.weight_ih_l0.data /= 1e3
    expected = model(x)
    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        cast(copy.deepcopy(model), F16, float32="first")(x.half())
    assert error(cast(model, F16, float32=("first", "lstm"))(x.half()), expected) < 0.02


class Experts(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.loud, self.write = nn.Linear(4, 4), write
        nn.init.uniform_(self.loud.weight, 1e4, 6e4)

    def forward(self, x):
        total = torch.zeros_like(x)
        self.write(total, self.loud(x))
        return total


@pytest.mark.parametrize(
    "write",
    [
        lambda total, part: total.__setitem__(slice(None), part),
        lambda total, part: total.copy_(part),
    ],
)
def test_a_large_value_that_is_written_into_a_half_tensor_and_the_advice(write):
    model, x = nn.Sequential(Experts(write), nn.LayerNorm(4)), torch.rand(2, 4) + 5
    expected = model(x)
    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        cast(copy.deepcopy(model), F16, float32="0.loud")(x.half())
    assert error(cast(model, F16, float32=("0.loud", "0"))(x.half()), expected) < 0.01


class Codebook(nn.Linear):
    def encode(self, x):
        return (x.square().sum(1, keepdim=True) - 2 * x @ self.weight.T).argmin(1)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_float32_module_is_float32_through_its_other_methods(autocast, half):
    model, x = nn.ModuleDict({"codes": Codebook(8, 64)}), (torch.randn(32, 8) * 200).to(half)
    expected = model.codes.encode(x.float())
    with torch.autocast("cpu", half, enabled=autocast):
        assert torch.equal(cast(model, half, float32="codes").codes.encode(x), expected)


def test_another_method_of_a_half_module_reads_a_float32_weight(half):
    model, x = Codebook(8, 64), torch.randn(32, 8).to(half)
    expected = (x.square().sum(1, keepdim=True) - 2 * x.float() @ model.weight.T).argmin(1)
    assert torch.equal(cast(model, half, float32="weight").encode(x), expected)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("float32", ["*.k_proj", "*.v_proj", "*.embed_tokens"])
def test_generate(float32, cache):
    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        found = model.generate(tokens, max_new_tokens=2, cache_implementation=cache, **options)
        return torch.stack(found.logits)

    model, tokens = llama(), torch.randint(3, 64, (1, 5))
    expected, model = logits(), cast(copy.deepcopy(model), F16, float32=float32)
    assert error(logits(), expected) < 0.005


def test_a_value_from_another_method_than_forward_can_be_formatted():
    mean = cast(vae(), F16, float32="decoder").decode(torch.ones(1, 4, 2, 2).half()).sample.mean()
    assert f"{mean:.3f}" == f"{mean.item():.3f}"


def test_saving_and_loading_as_the_docs_advise(tmp_path):
    model = cast(t5(), F16, float32="*.wi")
    model.save_pretrained(tmp_path)
    loaded = cast(type(model).from_pretrained(tmp_path, dtype=torch.float32), F16, float32="*.wi")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_casting_again_after_adding_an_adapter():
    model = add_lora(cast(unet(), F16))
    assert not wide_names(model)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert wide_names(cast(model, F16).half()) == trained
