"""Models that were built on the meta device."""

import pytest
import safetensors.torch
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from modelkit import CheckpointError, LoadReport, load_state_dict
from modelkit._checkpoint.apply.meta import Devices
from tests.checkpoint.models import Model, assert_same, linears, shaken
from tests.checkpoint.test_folders import TEXT, TOKENS
from tests.checkpoint.test_shared_memory import autoencoder
from tests.checkpoint.tiny import tiny
from tests.marks import mostly_slow
from tests.wrapping import data_parallel, fsdp2


def on_meta(build):
    with torch.device("meta"):
        return build()


def is_all_meta(model):
    return all(tensor.is_meta for tensor in model.state_dict().values())


def tied():
    model = nn.Sequential(nn.Embedding(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 4))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model[1].bias.no_decay = True
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file, None])
def test_weights_ties_and_identity(save, dtype, tmp_path):
    trained, model = tied(), on_meta(tied).to(dtype)
    source = {
        key: value.clone() for key, value in trained.state_dict().items() if key != "2.weight"
    }
    if save:
        save(source, source := tmp_path / "model")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with torch.inference_mode():
        assert load_state_dict(data_parallel(model), source) == LoadReport()
    # The model keeps nothing of the source.
    if save:
        source.write_bytes(bytes(source.stat().st_size))
    else:
        source["0.weight"].zero_()
    assert_same(model.state_dict(), trained.to(dtype).state_dict())
    assert model[2].weight is model[0].weight
    assert (model[1].bias.requires_grad, model[1].bias.no_decay) == (False, True)
    model(torch.tensor([0, 1])).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, trained[0].weight)


def test_a_transposed_tie_stays_one_memory():
    load_state_dict(model := on_meta(autoencoder), source := autoencoder().state_dict())
    assert_same(model.state_dict(), source)
    assert model.dec.weight.data_ptr() == model.enc.weight.data_ptr()


@pytest.mark.parametrize(
    "build", [lambda: nn.LSTM(2, 2), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))]
)
def test_modules_with_machinery_of_their_own(build):
    trained, model, x = build(), on_meta(build), torch.randn(3, 2)
    load_state_dict(model, trained.state_dict())
    assert torch.equal(model(x)[0], trained(x)[0])


def test_a_model_that_is_partly_on_meta():
    trained, model = Model(), Model()
    model.body[:2].to("meta")
    load_state_dict(model, trained.state_dict())
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_would_stay_on_meta_and_the_advice(strict):
    def build():
        model = linears("a")
        model.register_buffer("table", torch.arange(3.0), persistent=False)
        return model

    source, model = build().state_dict(), on_meta(build)
    with pytest.raises(CheckpointError, match=r"(?s)device: table.*init_empty_weights"):
        load_state_dict(model, source, strict=strict)
    assert is_all_meta(model)
    with init_empty_weights():
        model = build()
    load_state_dict(model, source, strict=strict)
    assert_same(model.state_dict(), source)
    assert model.table.tolist() == [0, 1, 2]


def test_a_new_head_that_would_stay_on_meta_and_the_advice():
    source, model = linears("a", "head").state_dict(), on_meta(lambda: linears("a", "head"))
    with pytest.raises(CheckpointError, match=r"(?s)head\.weight.*on a real device first"):
        load_state_dict(model, source, ignore="head")
    model.head = nn.Linear(2, 5)
    load_state_dict(model, source, ignore="head")
    assert torch.equal(model.a.weight, source["a.weight"])


def test_a_failure_leaves_the_model_on_meta():
    model = on_meta(tied)
    handle = model[2].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        load_state_dict(model, source := tied().state_dict())
    assert is_all_meta(model)
    handle.remove()
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)


def llama(tie=True):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=tie))


@pytest.mark.parametrize("nest", [lambda model: model, lambda model: nn.Sequential(model)])
def test_a_declared_tie_that_to_empty_broke_and_the_advice(nest):
    source = nest(llama()).state_dict()
    model = on_meta(llama).to_empty(device="cpu")
    with pytest.raises(CheckpointError, match=r"declares weights to be tied.*tie_weights\(\)"):
        load_state_dict(nest(model), source)
    model.tie_weights()
    load_state_dict(nest(model), source)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(nest(model).state_dict(), source)
    load_state_dict(nest(model := llama(tie=False)), source)
    assert_same(nest(model).state_dict(), source)


WITH_UNSAVED_BUFFERS = """LlamaForCausalLM BertModel Gemma3ForConditionalGeneration CLIPModel
Qwen2VLForConditionalGeneration GPTNeoXForCausalLM MixtralForCausalLM SwinForImageClassification"""


@pytest.mark.parametrize(
    "name", mostly_slow(WITH_UNSAVED_BUFFERS.split(), "LlamaForCausalLM", "BertModel")
)
@pytest.mark.parametrize("is_emptied", [False, True])
def test_transformers_computes_the_buffers_that_no_file_holds(name, is_emptied, tmp_path):
    (saved := shaken(tiny(name))).save_pretrained(tmp_path)
    model = on_meta(lambda: tiny(name))
    if is_emptied:
        model.to_empty(device="cpu").tie_weights()
        for buffer in model.buffers():
            buffer.fill_(7)
    random_state = torch.get_rng_state()
    assert load_state_dict(model, tmp_path) == LoadReport()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert dict(saved.named_buffers()).keys() - saved.state_dict().keys()
    assert_same(dict(model.named_buffers()), dict(saved.named_buffers()))
    assert_same(model.state_dict(), saved.state_dict())


def test_computed_buffers_are_rolled_back_and_later_left_alone():
    saved, model = llama(), on_meta(lambda: nn.Sequential(data_parallel(llama())))
    source, rotary = nn.Sequential(saved).state_dict(), model[0].module.model.rotary_emb
    failing = rotary.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(CheckpointError, match="put back"):
        load_state_dict(model, source)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    load_state_dict(model, source)
    assert torch.equal(model[0].module(TOKENS).logits, saved(TOKENS).logits)
    rotary.inv_freq /= 2
    load_state_dict(model, source)
    assert torch.equal(rotary.inv_freq, saved.model.rotary_emb.inv_freq / 2)


def test_a_buffer_that_transformers_does_not_know_is_refused(monkeypatch):
    source, model = llama().state_dict(), on_meta(llama)
    model.model.rotary_emb.register_buffer("own", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match=r"meta device: model\.rotary_emb\.own\.\n"):
        load_state_dict(model, source)
    monkeypatch.setattr(transformers.PreTrainedModel, "_init_weights", lambda self: None)
    with pytest.raises(CheckpointError, match=r"TypeError.*may have changed its API"):
        load_state_dict(model, source)


@pytest.mark.parametrize("offload", [False, True])
def test_under_fsdp2_buffers_go_where_it_computes(offload, process_group):
    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    saved, model = llama(), fsdp2(on_meta(llama), **policy)
    weight, buffer = model.lm_head.weight, model.model.rotary_emb.inv_freq
    with pytest.MonkeyPatch.context() as on_a_gpu:
        on_a_gpu.setattr(model._get_fsdp_state(), "_device", torch.device("cuda", 1))
        on_a_gpu.setattr(type(weight.device_mesh), "device_type", "cuda", raising=False)
        on_a_gpu.setitem(vars(weight.device_mesh), "device_type", "cuda")
        devices = Devices(model.modules())
        found = str(devices.of(weight)), str(devices.of(buffer))
    assert found == ("cpu" if offload else "cuda", "cuda:1")
    load_state_dict(model, saved.state_dict())
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2_on_a_gpu(offload, process_group):
    policy = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    saved, model = (
        llama(),
        fully_shard(on_meta(llama), mesh=init_device_mesh("cuda", (1,)), **policy),
    )
    load_state_dict(model, saved.state_dict())
    assert {weight.device.type for weight in model.parameters()} == {"cpu" if offload else "cuda"}
    assert {buffer.device.type for buffer in model.buffers()} == {"cuda"}
    torch.testing.assert_close(model(TOKENS.cuda()).logits.cpu(), saved(TOKENS).logits)
