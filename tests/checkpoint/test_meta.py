"""Models that were built on the meta device."""

import os

import pytest
import safetensors.torch
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict, tied_parameters
from modelkit._checkpoint.read import source as sources
from tests.checkpoint.models import Model, assert_same, linears
from tests.checkpoint.test_folders import TEXT, TOKENS
from tests.checkpoint.test_shared_memory import autoencoder
from tests.wrapping import data_parallel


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
def test_a_buffer_that_would_stay_on_meta_and_the_advice(strict, tmp_path):
    config = transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)
    (trained := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path, max_shard_size=999)
    model = on_meta(lambda: transformers.LlamaForCausalLM(config))
    with pytest.raises(CheckpointError, match=r"(?s)rotary_emb\.inv_freq.*init_empty_weights"):
        load_state_dict(model, tmp_path, strict=strict)
    assert is_all_meta(model)
    with init_empty_weights():
        model = transformers.LlamaForCausalLM(config)
    load_state_dict(model, tmp_path, strict=strict)
    assert torch.equal(model(TOKENS).logits, trained(TOKENS).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight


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


def large():
    """It takes several mappings of its file."""
    return nn.Sequential(*(nn.Linear(1024, 1024 + extra) for extra in range(4)))


def test_a_file_that_is_replaced_halfway(tmp_path, monkeypatch):
    def read_file(path):
        content = stock(path)
        torch.save(large().state_dict(), tmp_path / "next.pt")
        os.replace(tmp_path / "next.pt", path)
        return content

    torch.save(large().state_dict(), path := tmp_path / "last.pt")
    stock = sources.read_file
    monkeypatch.setattr(sources, "read_file", read_file)
    with pytest.raises(CheckpointError, match="was written to while it was being loaded"):
        load_state_dict(model := on_meta(large), path)
    assert is_all_meta(model)


def test_a_file_that_takes_several_mappings(tmp_path):
    torch.save({"model": (source := large().state_dict())}, tmp_path / "last.pt")
    load_state_dict(model := on_meta(large), tmp_path / "last.pt")
    assert_same(model.state_dict(), source)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True))


@pytest.mark.parametrize("nest", [lambda model: model, lambda model: nn.Sequential(model)])
def test_a_declared_tie_that_to_empty_broke_and_the_advice(nest):
    source = nest(llama()).state_dict()
    model = on_meta(llama).to_empty(device="cpu")
    with pytest.warns(UserWarning, match=r"declares weights to be tied.*tie_weights\(\)") as caught:
        load_state_dict(nest(model), source)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.lm_head.weight is not model.model.embed_tokens.weight

    model = on_meta(llama).to_empty(device="cpu")
    model.tie_weights()
    load_state_dict(nest(model), source)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(nest(model).state_dict(), source)


def test_the_recipe_that_keeps_any_tie_through_to_empty():
    model, source = on_meta(tied), tied().state_dict()
    ties = tied_parameters(model)
    model.to_empty(device="cpu")
    assert not tied_parameters(model)
    for first, *others in ties:
        for path, _, name in (other.rpartition(".") for other in others):
            setattr(model.get_submodule(path), name, model.get_parameter(first))
    load_state_dict(model, source)
    assert tied_parameters(model) == ties == [["0.weight", "2.weight"]]
    assert_same(model.state_dict(), source)
