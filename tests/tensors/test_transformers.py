"""transformers' models with their default arguments, their caches, and beam search."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from modelkit import concatenate, map_tensors, move_to, named_tensors, split, take
from tests.tensors.helpers import advised, plain, refusal
from tests.tensors.producers import tokenizer

KEY = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"
TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 8,
    "sliding_window": 4,
    "rotary_dim": 4,
    "ffn_dim": 16,
    "word_embed_proj_dim": 16,
    "d_ff": 16,
    "d_kv": 8,
    "num_decoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
OWN = {
    "codegen": {"num_attention_heads": 4},
    "falcon": {"head_dim": ...},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1]},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 4},
    "qwen3_next": {"num_hidden_layers": 4, "num_experts_per_tok": 2},
}
DECODERS = """
    llama mistral mamba | bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_oss gptj granite jamba lfm2 mamba2 minimax mixtral olmo olmoe olmo2 opt phi
    phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next stablelm starcoder2 xglm
"""
OTHERS = "t5 | albert bart bert deberta-v2 distilbert electra marian mbart pegasus roberta"


def kinds(names):
    """Those after the bar are slow."""
    fast, slow = (part.split() for part in names.split("|"))
    return [*fast, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


def tiny(kind, auto=AutoModelForCausalLM):
    defaults = AutoConfig.for_model(kind)
    sizes = {key: value for key, value in TINY.items() if hasattr(defaults, key)}
    sizes = {key: value for key, value in (sizes | OWN.get(kind, {})).items() if value is not ...}
    return auto.from_config(AutoConfig.for_model(kind, **sizes)).eval()


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def ids(samples=5, tokens=6):
    return torch.randint(2, 32, (samples, tokens))


def cache_of(output):
    """The keyword by which a model takes its cache back, and the cache. Versions differ in that."""
    (key,) = {"cache", "past_key_values", "cache_params"} & set(output)
    return key, output[key]


def assert_close(a, b):
    torch.testing.assert_close(dict(named_tensors(a)), dict(named_tensors(b)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", kinds(DECODERS))
def test_a_decoder_goes_on_from_a_cache_that_was_joined_cut_or_moved(kind):
    model, prompt, new = tiny(kind), ids(), ids(tokens=1)
    whole = model(prompt)
    joined = concatenate(model(**part) for part in split({"input_ids": prompt}, 3))
    key, cache = cache_of(whole)
    assert (type(joined), type(joined[key])) == (type(whole), type(cache))
    assert_close(joined, whole)
    before = plain(dict(named_tensors(whole)))
    expected = model(new, **{key: copy.deepcopy(cache)}).logits
    step = {"input_ids": new, key: cache}
    assert_close(model(new, **{key: joined[key]}).logits, expected)
    assert_close(torch.cat([model(**part).logits for part in split(step, 2)]), expected)
    assert_close(model(**take(step, [4, 0])).logits, expected[[4, 0]])
    there_and_back = move_to(move_to(step, "cpu", dtype=torch.float64), "cpu", dtype=torch.float32)
    assert_close(model(**there_and_back).logits, expected)
    assert plain(dict(named_tensors(whole))) == before


@pytest.mark.parametrize("kind", kinds(OTHERS))
def test_encoders_and_encoder_decoders(kind):
    model, inputs = tiny(kind, AutoModel), {"input_ids": ids()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids(tokens=2)
    outputs = [model(**part) for part in split(inputs, 3)]
    assert_close(concatenate(outputs), model(**inputs))
    assert_close(split(model(**inputs), 3), outputs)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_tuples_with_as_many_layers_as_samples_are_fields(size):
    model, prompt = tiny("mixtral"), ids(6)
    outputs = [model(part, output_hidden_states=True) for part in split(prompt, size)]
    assert_close(split(concatenate(outputs), size), outputs)
    routed = concatenate(model(part, output_router_logits=True) for part in split(prompt, size))
    assert_close(routed.router_logits, model(prompt, output_router_logits=True).router_logits)


def test_generate_goes_on_from_joined_caches():
    model, prompt = tiny("llama"), ids()
    key, cache = cache_of(concatenate(model(part[:, :-1]) for part in split(prompt, 2)))
    resumed = model.generate(prompt, max_new_tokens=4, **{key: cache})
    assert torch.equal(resumed, model.generate(prompt, max_new_tokens=4))


class TestCaches:
    @pytest.mark.parametrize("kind", ["mistral", "mamba"])
    def test_its_device_follows_its_tensors(self, kind):
        _, cache = cache_of(tiny(kind)(ids()))
        moved = move_to(cache, "meta")
        assert {tensor.device.type for _, tensor in named_tensors(moved)} == {"meta"}
        assert (moved.layers[0].device.type, cache.layers[0].device.type) == ("meta", "cpu")

    def test_one_that_need_not_move_stays_the_object_that_the_model_writes_to(self):
        model, cache = tiny("mistral"), DynamicCache()
        for _ in range(2):
            model(**move_to({"input_ids": ids(), KEY: cache}, model))
        assert cache.get_seq_length() == 12

    def test_each_part_fills_an_empty_one_of_its_own(self):
        model, prompt = tiny("llama"), ids()
        inputs = {"input_ids": prompt, KEY: DynamicCache(config=model.config)}
        assert_close(concatenate(model(**part) for part in split(inputs, 2)), model(prompt))
        assert inputs[KEY].get_seq_length() == 0

    def test_detaching_reaches_it(self):
        with torch.enable_grad():
            output = map_tensors(torch.Tensor.detach, tiny("llama")(ids()))
        assert not output[KEY].layers[0].keys.requires_grad

    def test_what_is_refused_and_the_advice(self):
        model = tiny("llama")
        static = model(ids(), **{KEY: StaticCache(model.config, 8)})
        with pytest.raises(ValueError, match=rf"^{KEY} is a StaticCache.*use_cache=False"):
            split(static, 2)
        assert move_to(static, "meta")[KEY].layers[0].keys.is_meta
        prompts = [ids(2, 3), ids(2, 4)]
        with pytest.raises(ValueError, match=r"DynamicLayer with 3 tokens.*use_cache=False"):
            concatenate(map(model, prompts), pad=0)
        joined = concatenate((model(each, use_cache=False) for each in prompts), pad=0)
        assert_close(joined.logits[2:], model(prompts[1]).logits)


class TestBeamSearch:
    def search(self, model, prompt, **options):
        options = {"output_scores": True, "num_beams": 3, "max_new_tokens": 2, **options}
        return model.generate(prompt, return_dict_in_generate=True, **options)

    @pytest.mark.parametrize("options", [{}, {"num_return_sequences": 2, "use_cache": False}])
    def test_joined_batches_equal_one_run(self, options):
        model, prompt = tiny("llama"), ids()
        whole = self.search(model, prompt, **options)
        joined = concatenate(self.search(model, part, **options) for part in split(prompt, 2))
        assert joined.beam_indices is joined["beam_indices"]
        assert_close(joined, whole)

    def test_what_is_refused_and_the_advice(self):
        model, prompt = tiny("llama"), ids()
        with pytest.raises(ValueError, match="output_scores=True"):
            concatenate(self.search(model, part, output_scores=False) for part in split(prompt, 3))
        whole = self.search(model, prompt)
        with pytest.raises(ValueError, match="Pass only its sequences and sequences_scores"):
            split(whole, 3)
        last = self.search(model, prompt[3:])
        assert_close(split(whole[:2], 3)[1], (last.sequences, last.sequences_scores))


@pytest.mark.parametrize("size", [1, 2])
def test_detrs_auxiliary_outputs(size):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 3, "num_queries": 2}
    config = transformers.DetrConfig(backbone_config=backbone, auxiliary_loss=True, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    labels = [{"class_labels": torch.zeros(1).long(), "boxes": torch.rand(1, 4)} for _ in range(4)]
    inputs = {"pixel_values": torch.rand(4, 3, 16, 16), "labels": labels}
    joined = concatenate(model(**part) for part in split(inputs, size, per_sample="labels"))
    assert len(joined.auxiliary_outputs) == 2
    assert_close(joined.auxiliary_outputs, model(**inputs).auxiliary_outputs)


def test_the_recipe_for_a_vision_language_batch():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=1, image_size=4, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny("llama").config, image_token_index=1
    )
    model, counts, prompt = transformers.LlavaModel(config).eval(), [2, 1, 0, 1], ids(4)
    for row, count in zip(prompt, counts, strict=True):
        row[:count] = 1
    batch = {"input_ids": prompt, "pixel_values": torch.rand(4, 3, 4, 4)}
    expected = model(**batch)
    with pytest.raises(ValueError, match="do not match"):
        model(**split(batch, 2)[0])

    batch["pixel_values"] = batch["pixel_values"].split(counts)
    parts = split(batch, 2, per_sample="pixel_values")
    for part in parts:
        part["pixel_values"] = torch.cat(part["pixel_values"])
    assert_close(concatenate(model(**part) for part in parts), expected)


class TestRefusedByName:
    def follow(self, batches, dim, **dims):
        """Join with the option for `dim` that each error offers."""
        for _ in range(4):
            try:
                return concatenate(batches, dims=dims)
            except ValueError as error:
                dims = next(each for each in advised(error, "dims") if [*each.values()][-1] == dim)
        raise AssertionError(dims)

    def test_detrs_intermediate_states_with_as_many_layers_as_samples(self):
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 3}
        config = transformers.DetrConfig(backbone_config=backbone, auxiliary_loss=True, **sizes)
        model, images = transformers.DetrModel(config).eval(), torch.rand(4, 3, 16, 16)
        batches = [model(part) for part in images.split(2)]
        assert "a row for each layer" in refusal(concatenate, batches)
        assert_close(self.follow(batches, 1), model(images))

    def test_encodecs_codes(self):
        sizes = {"hidden_size": 8, "num_filters": 2, "upsampling_ratios": [2], "codebook_size": 4}
        model = transformers.EncodecModel(transformers.EncodecConfig(**sizes)).eval()
        audio = torch.rand(3, 1, 16)
        codes = [{"audio_codes": model.encode(part).audio_codes} for part in audio.split(2)]
        assert torch.equal(self.follow(codes, 1)["audio_codes"], model.encode(audio).audio_codes)
        assert "audio_codes has 4 dimensions" in refusal(split, model.encode(audio), 1)

    def test_the_tokens_of_one_text_are_no_batch(self):
        singles = [tokenizer()(text) for text in ("a b", "c b")]
        assert "a list of texts" in refusal(concatenate, singles)
        joined = concatenate(tokenizer()([text]) for text in ("a b", "c b"))
        assert joined.input_ids == [each.input_ids for each in singles]
        assert take(singles, [1])[0] is singles[1]

    def test_a_flattened_batch(self):
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        batches = [collate([{"input_ids": [3] * n}, {"input_ids": [4] * (4 - n)}]) for n in (1, 2)]
        assert refusal(split, batches[0], 1).startswith("cu_seq_lens_q holds positions")
        assert self.follow(batches, 0)["cu_seq_lens_k"].tolist() == [0, 1, 4, 0, 2, 4]

    @pytest.mark.parametrize("return_tensors", ["pt", None])
    def test_overflowing_tokens(self, return_tensors):
        options = {"truncation": True, "max_length": 2, "return_overflowing_tokens": True}
        batch = tokenizer()(["a b c a", "b c"], return_tensors=return_tensors, **options)
        assert refusal(concatenate, [batch, batch]).startswith("overflow_to_sample_mapping holds")
        assert list(self.follow([batch, batch], 0).overflow_to_sample_mapping) == [0, 0, 1] * 2

    def test_a_name_within_a_list_refuses_and_never_decides(self):
        views = [{"position_ids": torch.ones(3, 2, 4)} for _ in range(2)]
        assert "more than one way" in refusal(split, views, 1)
        assert "position_ids has 3" in refusal(split, views, 1, dims={"": 0})
