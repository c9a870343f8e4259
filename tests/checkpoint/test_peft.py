"""Base weights and adapters' files into PEFT's models."""

import copy
import json
import warnings

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

from modelkit import CheckpointError, LoadReport, load_state_dict, state_dict
from tests.checkpoint.models import advised, assert_same, refused, shaken, snapshot
from tests.checkpoint.test_folders import IMAGE, PRETRAINED, TEXT, TOKENS
from tests.checkpoint.test_pretrained import rewrite
from tests.checkpoint.tiny import tiny
from tests.marks import mostly_slow
from tests.wrapping import data_parallel

CONFIGS = {
    "lora": lambda: peft.LoraConfig(),
    "head": lambda: peft.LoraConfig(task_type="SEQ_CLS"),
    "dora": lambda: peft.LoraConfig(use_dora=True),
    "bias": lambda: peft.LoraConfig(bias="all", modules_to_save=["pooler"]),
    "embedding": lambda: peft.LoraConfig(target_modules=["word_embeddings", "query"]),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[1, 2]),
    "ia3": lambda: peft.IA3Config(),
    "loha": lambda: peft.LoHaConfig(target_modules=["query"]),
    "vera": lambda: peft.VeraConfig(r=2),
}


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT)).eval()


def adapted(base, config="lora", **options):
    return peft.get_peft_model(copy.deepcopy(base), CONFIGS[config](), **options).eval()


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * parameter.requires_grad)
    return model.eval()


def logits(model):
    return model(input_ids=TOKENS).logits


@pytest.mark.parametrize("name", mostly_slow(["default", "mine"], "mine"))
@pytest.mark.parametrize("config", CONFIGS)
def test_an_adapters_folder_or_file(config, name, tmp_path):
    base = bert()
    (saved := trained(adapted(base, config))).save_pretrained(tmp_path)
    for source in tmp_path, tmp_path / "adapter_model.safetensors":
        model = adapted(base, config, adapter_name=name)
        assert not torch.equal(logits(model), logits(saved))
        assert load_state_dict(data_parallel(model), source) == LoadReport()
        assert torch.equal(logits(model), logits(saved))


@pytest.mark.parametrize("key", ["query.lora_B.weight", "classifier.bias"])
def test_an_adapter_that_is_not_whole(key):
    state = peft.get_peft_model_state_dict(adapted(bert(), "head"))
    state = {name: value for name, value in state.items() if not name.endswith(key)}
    with refused(model := adapted(bert(), "head"), "Missing") as caught:
        load_state_dict(model, state)
    assert {key.split(".")[-2] for key in caught.value.report.missing_keys} == {"default"}


@pytest.mark.parametrize("config", ["lora", "embedding", "ia3", "loha", "vera"])
def test_the_base_models_weights_and_the_advice(config, tmp_path):
    (base := bert()).save_pretrained(tmp_path)
    model = trained(adapted(bert(), config))
    adapter = copy.deepcopy(peft.get_peft_model_state_dict(model))
    with refused(model, "leave the adapter as it is") as caught:
        load_state_dict(model, tmp_path)
    [ignore] = advised(caught.value, "ignore")
    assert load_state_dict(model, tmp_path, ignore=ignore).ignored_keys
    assert_same(peft.get_peft_model_state_dict(model), adapter)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))


def test_base_weights_that_transformers_renames(tmp_path):
    build, run = PRETRAINED["vit"]
    (base := build().eval()).save_pretrained(tmp_path)
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules="all-linear")).eval()
    load_state_dict(model, tmp_path, ignore="*.lora_*")
    assert torch.equal(run(model), run(base))


def test_a_whole_state_dict_is_still_held_to_every_key():
    source, model = snapshot(trained(adapted(bert(), "head"))), adapted(bert(), "head")
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)
    del source["base_model.model.bert.pooler.dense.bias"]
    with refused(model, r"Missing from the source \(1\)"):
        load_state_dict(model, source)


@pytest.mark.parametrize("strict", [True, False])
def test_several_adapters_and_the_advice(strict, tmp_path):
    base = bert()
    (saved := trained(adapted(base, "head"))).save_pretrained(tmp_path)
    model = adapted(base, "head")
    model.add_adapter("second", CONFIGS["head"]())
    before = logits(model.eval())
    with refused(model, "the model has several") as caught:
        load_state_dict(model, tmp_path, strict=strict)
    load_state_dict(model, tmp_path, ignore=advised(caught.value, "ignore")[1])
    assert torch.equal(logits(model), before)
    model.set_adapter("second")
    assert torch.equal(logits(model), logits(saved))


def test_another_scaling_and_the_advice(tmp_path):
    base = bert()
    saved = trained(peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(lora_alpha=64)))
    saved.save_pretrained(tmp_path)
    with refused(model := adapted(base), "lora_alpha=64, but the model's has 8"):
        load_state_dict(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "option", "values"),
    [
        (peft.LoraConfig, "lora_alpha", (64, 8)),
        (peft.LoraConfig, "use_rslora", (True, False)),
        (peft.LoraConfig, "init_lora_weights", ("pissa", True)),
        (peft.LoraConfig, "init_lora_weights", (True, "olora")),
        (peft.LoraConfig, "trainable_token_indices", ([1, 2], [3, 4])),
        (peft.LoHaConfig, "alpha", (64, 8)),
        (peft.LoKrConfig, "alpha", (64, 8)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*changes the base weights")
def test_options_that_the_weights_do_not_show_and_the_advice(kind, option, values, tmp_path):
    base = bert()
    saved, model = (
        peft.get_peft_model(copy.deepcopy(base), kind(target_modules=["dense"], **{option: value}))
        for value in values
    )
    trained(saved).save_pretrained(tmp_path)
    with refused(model.eval(), rf"{option}=.*from_pretrained\(base_model, folder, is_trainable"):
        load_state_dict(model, tmp_path)
    # Without the config beside it, the file loads and gives other results.
    load_state_dict(model, safetensors.torch.load_file(tmp_path / "adapter_model.safetensors"))
    assert not torch.allclose(logits(model), logits(saved))
    model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).eval()
    torch.testing.assert_close(logits(model), logits(saved))


def test_options_that_change_no_result(tmp_path):
    base, config = bert(), peft.LoraConfig(lora_dropout=0.5, init_lora_weights="gaussian")
    (saved := trained(peft.get_peft_model(copy.deepcopy(base), config))).save_pretrained(tmp_path)
    load_state_dict(model := adapted(base), tmp_path)
    assert torch.equal(logits(model), logits(saved))


QUERY = {"target_modules": ["query"], "r": 2}
INDEPENDENT = {
    "lora": lambda: peft.LoraConfig(use_rslora=True, lora_bias=True, lora_dropout=0.1, **QUERY),
    "random": lambda: peft.LoraConfig(init_lora_weights=False, rank_pattern={"query": 3}, **QUERY),
    "gaussian": lambda: peft.LoraConfig(init_lora_weights="gaussian", **QUERY),
    "orthogonal": lambda: peft.LoraConfig(init_lora_weights="orthogonal", **QUERY),
    "loha": lambda: peft.LoHaConfig(init_weights=False, alpha=3, **QUERY),
    "lokr": lambda: peft.LoKrConfig(init_weights=False, decompose_both=True, **QUERY),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "vera": lambda: peft.VeraConfig(init_weights=False, **QUERY),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_loading_the_base_under_these_adapters_is_like_loading_it_first(name):
    def with_adapter(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, INDEPENDENT[name]()).eval()

    base, other = shaken(bert()), bert()
    load_state_dict(model := with_adapter(other), base.state_dict(), ignore="*.default")
    assert_same(model.state_dict(), (expected := with_adapter(base)).state_dict())
    assert torch.equal(logits(model), logits(expected))


DEPENDENT = {
    "use_dora=True": lambda: peft.LoraConfig(use_dora=True),
    "init_lora_weights='pissa'": lambda: peft.LoraConfig(init_lora_weights="pissa"),
    "kasa_config=": lambda: peft.LoraConfig(kasa_config=peft.KasaConfig(), **QUERY),
    "trainable_token_indices=": CONFIGS["tokens"],
    "copy of the old weights of .*classifier": CONFIGS["head"],
    "peft_type='PROMPT_TUNING'": lambda: peft.PromptTuningConfig(
        task_type="SEQ_CLS", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB"
    ),
    "peft_type='LN_TUNING'": lambda: peft.LNTuningConfig(target_modules=["LayerNorm"]),
}


@pytest.mark.parametrize("cause", DEPENDENT)
@pytest.mark.parametrize("layout", mostly_slow(["base", "peft", "nested"], "base"))
def test_the_base_under_an_adapter_that_was_made_from_it_and_the_advice(layout, cause):
    if "kasa" in cause and not hasattr(peft, "KasaConfig"):
        pytest.xfail("needs a newer PEFT")

    def with_adapter(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, DEPENDENT[cause]()).eval()

    base, model = bert(), with_adapter(bert())
    source, expected = snapshot(base), with_adapter(copy.deepcopy(base))
    given = expected.state_dict() if layout == "peft" else source
    options = {"rename": {"": "0"}} if layout == "nested" else {}
    model = torch.nn.Sequential(model) if layout == "nested" else model
    with refused(model, f"{cause}.*Load the base weights first, and add the adapter afterwards"):
        load_state_dict(model, given, ignore="*.default", strict=False, **options)
    load_state_dict(fresh := bert(), source)
    assert torch.equal(logits(with_adapter(fresh)), logits(expected))


def test_a_copied_head_does_not_keep_the_rest_of_the_base_from_loading():
    base, model = bert(), adapted(bert(), "head")
    load_state_dict(model, base.state_dict(), ignore=("*.default", "*.classifier"))
    assert torch.equal(model.bert(TOKENS)[0], base.bert(TOKENS)[0])


def test_a_copied_head_that_is_tied_to_the_embedding(tmp_path):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    config = peft.LoraConfig(modules_to_save=["lm_head"], fan_in_fan_out=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(tiny("GPT2LMHeadModel"), config)
    with refused(model, "copy of the old weights of .*lm_head"):
        load_state_dict(model, tmp_path, ignore="*.default")


def test_a_merged_adapter_is_refused_in_both_calls_and_the_advice():
    saved, model = trained(adapted(bert())), adapted(bert())
    expected = logits(saved)
    saved.merge_adapter()
    with pytest.raises(CheckpointError, match=r"unmerge_adapter\(\) first, or merge_and_unload"):
        state_dict(saved)
    with refused(saved, "Cannot load into .* merged"):
        load_state_dict(saved, model.state_dict())
    saved.unmerge_adapter()
    load_state_dict(model, state_dict(saved))
    torch.testing.assert_close(logits(model), expected)
    load_state_dict(plain := bert(), state_dict(saved.merge_and_unload()))
    torch.testing.assert_close(logits(plain), expected)


@pytest.mark.parametrize("version", [None, "0.21.0", "installed"])
@pytest.mark.filterwarnings("ignore:.*were doubled")
def test_lora_on_attention_from_an_older_peft_and_the_advice(version, tmp_path):
    def build():
        config = peft.LoraConfig(target_modules=["self_attn"])
        return peft.get_peft_model(copy.deepcopy(base), config).eval()

    base, x = torch.nn.TransformerEncoderLayer(4, 2, 4), torch.randn(3, 4)
    trained(build()).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    if version != "installed":
        del config["peft_version"]
        path.write_text(json.dumps(config | ({"peft_version": version} if version else {})))
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path, is_trainable=True).eval()
    if version != "installed" and peft.__version__ >= "0.22":
        with refused(model := build(), r"MultiheadAttention.*from_pretrained\(base_model, folder"):
            load_state_dict(model, tmp_path)
        # The same weights without their config would compute something else.
        load_state_dict(model, safetensors.torch.load_file(tmp_path / "adapter_model.safetensors"))
        assert not torch.allclose(model(x), theirs(x))
        theirs.save_pretrained(tmp_path)
    load_state_dict(model := build(), tmp_path)
    assert torch.equal(model(x), theirs(x))


def test_a_peft_whose_api_has_changed(tmp_path, monkeypatch):
    trained(adapted(bert())).save_pretrained(tmp_path)
    monkeypatch.setattr(peft, "get_peft_model_state_dict", lambda model: None)
    with refused(model := adapted(bert()), r"asked peft \d.*TypeError.*may have changed its API"):
        load_state_dict(model, tmp_path, strict=False)


@pytest.mark.parametrize("config", ["lora", "head", "dora", "ia3"])
def test_pefts_layout_for_a_plain_model_and_the_advice(config):
    (saved := trained(adapted(bert(), config))).merge_adapter()
    with refused(model := bert(), r"If the adapter was fused .*'\*\.base_layer': '\*'") as caught:
        load_state_dict(model, source := data_parallel(saved).state_dict())
    [rename], [ignore] = advised(caught.value, "rename"), advised(caught.value, "ignore")
    load_state_dict(model, source, rename=rename, ignore=ignore)
    torch.testing.assert_close(logits(model), logits(saved), atol=1e-4, rtol=1e-4)


def test_a_model_that_diffusers_fused_and_the_advice(tmp_path):
    saved = trained(vae_with_lora(diffusers.AutoencoderKL()))
    expected = saved(IMAGE).sample
    saved.fuse_lora()
    saved.save_pretrained(tmp_path)
    with refused(model := diffusers.AutoencoderKL().eval(), "was fused") as caught:
        load_state_dict(model, tmp_path)
    [rename], [ignore] = advised(caught.value, "rename"), advised(caught.value, "ignore")
    assert rename == {"*.base_layer": "*"}
    load_state_dict(model, tmp_path, rename=rename, ignore=ignore)
    torch.testing.assert_close(model(IMAGE).sample, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(CheckpointError, match=r"unfuse_lora\(\)"):
        state_dict(saved)
    saved.unfuse_lora()
    load_state_dict(model := vae_with_lora(diffusers.AutoencoderKL()), state_dict(saved))
    torch.testing.assert_close(model(IMAGE).sample, expected, atol=1e-3, rtol=1e-3)


def denoiser(name):
    if name == "transformer":
        sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
        widths = {"attention_head_dim": 6, "joint_attention_dim": 4, "pooled_projection_dim": 4}
        return diffusers.FluxTransformer2DModel(axes_dims_rope=(2, 2, 2), **sizes, **widths)
    return diffusers.UNet2DConditionModel(
        block_out_channels=(4,),
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )


@pytest.mark.parametrize("has_text_encoder", [False, True])
@pytest.mark.parametrize("use_dora", mostly_slow([False, True], False))
@pytest.mark.parametrize("name", ["unet", "transformer"])
def test_the_lora_file_of_diffusers_training_scripts(name, use_dora, has_text_encoder, tmp_path):
    def build():
        targets = ["to_q", "to_k", "to_v", "to_out.0", "proj_out"]
        model = copy.deepcopy(base)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, use_dora=use_dora))
        return model

    base = denoiser(name)
    layers = peft.get_peft_model_state_dict(saved := trained(build()))
    pipeline = diffusers.StableDiffusionPipeline if name == "unet" else diffusers.FluxPipeline
    layers = diffusers.utils.convert_state_dict_to_diffusers(layers) if name == "unet" else layers
    text = {"q_proj.lora_A.weight": torch.ones(2, 2)} if has_text_encoder else {}
    options = {f"{name}_lora_layers": layers, "text_encoder_lora_layers": text}
    pipeline.save_lora_weights(tmp_path, **options)
    report = load_state_dict(model := build(), tmp_path)
    assert report == LoadReport(ignored_keys=[f"text_encoder.{key}" for key in text])
    assert_same(model.state_dict(), saved.state_dict())
    load_state_dict(model := build(), tmp_path, select=name)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_lora_file_for_two_transformers_and_the_advice():
    base = diffusers.AutoencoderKL()
    saved = {name: trained(vae_with_lora(base)) for name in ("transformer", "transformer_2")}
    parts = {name: peft.get_peft_model_state_dict(model) for name, model in saved.items()}
    source = {f"{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
    with refused(model := vae_with_lora(base), "select") as caught:
        load_state_dict(model, source)
    for select, expected in zip(advised(caught.value, "select"), saved.values(), strict=True):
        load_state_dict(model, source, select=select)
        assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["no adapter", "prompt"])
def test_an_adapter_that_only_peft_can_load_and_the_advice(kind, tmp_path):
    def build():
        prompt = peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        return peft.get_peft_model(
            copy.deepcopy(base), prompt if kind == "prompt" else CONFIGS["head"]()
        )

    base = bert()
    (saved := trained(build())).save_pretrained(tmp_path)
    with refused(model := build() if kind == "prompt" else base, r"PeftModel\.from_pretrained"):
        load_state_dict(model, tmp_path, strict=False)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(logits(model), logits(saved))


def test_an_adapter_that_was_added_in_place(tmp_path):
    def build():
        model = copy.deepcopy(base)
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"]))
        return model

    base = diffusers.AutoencoderKL().eval()
    (saved := trained(build())).save_lora_adapter(tmp_path)
    load_state_dict(model := shaken(build()), base.state_dict(), ignore="*.lora_*")
    load_state_dict(model, tmp_path)
    assert torch.equal(model(IMAGE).sample, saved(IMAGE).sample)


def test_lora_names_of_another_tool_get_no_guess(tmp_path):
    state = peft.get_peft_model_state_dict(adapted(bert()))
    state = {k.replace("lora_A", "up").replace("lora_B", "down"): v for k, v in state.items()}
    safetensors.torch.save_file(state, path := tmp_path / "lora.safetensors")
    with refused(model := adapted(bert()), "Unexpected") as caught:
        load_state_dict(model, path)
    assert not advised(caught.value, "rename")


def vae_with_lora(base, **options):
    model = copy.deepcopy(base)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], **options))
    return model.eval()


def test_the_config_in_a_header_of_diffusers_and_the_advice(tmp_path):
    base = diffusers.AutoencoderKL().eval()
    (saved := trained(vae_with_lora(base, lora_alpha=16))).save_lora_adapter(tmp_path)
    model = vae_with_lora(base, lora_alpha=2)
    with refused(model, "lora_alpha=16, but the model's has 2.*these options in its config"):
        load_state_dict(model, tmp_path, strict=False)
    load_state_dict(model := vae_with_lora(base, lora_alpha=16), tmp_path)
    assert torch.equal(model(IMAGE).sample, saved(IMAGE).sample)


def test_the_configs_in_a_pipelines_header(tmp_path):
    base = diffusers.AutoencoderKL()
    saved = trained(vae_with_lora(base, lora_alpha=16))
    layers = peft.get_peft_model_state_dict(saved)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path,
        unet_lora_layers=layers,
        text_encoder_lora_layers={key: value + 1 for key, value in layers.items()},
        unet_lora_adapter_metadata=saved.peft_config["default"].to_dict(),
        text_encoder_lora_adapter_metadata={"lora_alpha": 2},
    )
    with refused(model := vae_with_lora(base, lora_alpha=2), "lora_alpha=16, but"):
        load_state_dict(model, tmp_path, select="unet")
    load_state_dict(model := vae_with_lora(base, lora_alpha=16), tmp_path, select="unet")
    assert_same(model.state_dict(), saved.state_dict())

    safetensors.torch.save_file(layers, path := tmp_path / "a", {"lora_adapter_metadata": "{"})
    with refused(model, "config in its header is no JSON"):
        load_state_dict(model, path)


def test_an_option_that_an_old_config_lacks_has_its_default(tmp_path):
    base = bert()
    (saved := trained(adapted(base))).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    old = ("peft_type", "r", "lora_alpha", "target_modules")
    path.write_text(json.dumps({option: config[option] for option in old}))
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(use_rslora=True))
    with refused(model, "trained with use_rslora=False, but the model's has True"):
        load_state_dict(model, tmp_path)
    load_state_dict(model := adapted(base), tmp_path)
    assert torch.equal(logits(model), logits(saved))


def as_version_4_named_it(base, folder):
    """A tree of plain layers with the names of the model's files, which version 4 had in memory."""
    base.save_pretrained(folder)
    root = torch.nn.Module()
    for key, value in safetensors.torch.load_file(folder / "model.safetensors").items():
        *parents, name, kind = key.split(".")
        if kind == "weight" and value.dim() == 2:
            module = root
            for parent in parents:
                module = module._modules.setdefault(parent, torch.nn.Module())
            module.add_module(name, torch.nn.Linear(*reversed(value.shape), bias=False))
            module.get_submodule(name).weight.data.copy_(value)
    return root


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("ViTForImageClassification", ["query", "value"], ["q_proj", "v_proj"]),
        ("LlavaForConditionalGeneration", ["q_proj", "linear_1"], ["q_proj", "linear_1"]),
        ("MixtralForCausalLM", ["q_proj", "w1", "w2", "w3"], ["q_proj", "w1", "w2", "w3"]),
        ("MixtralForCausalLM", ["w2"], ["w2"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_an_adapter_with_the_names_of_transformers_4(name, old, new, tmp_path):
    base, folder = tiny(name), tmp_path / "base"
    saved = as_version_4_named_it(base, folder)
    saved = trained(peft.get_peft_model(saved, peft.LoraConfig(target_modules=old)))
    saved.save_pretrained(tmp_path / "adapter")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=new))
    assert (
        peft.get_peft_model_state_dict(saved).keys() != peft.get_peft_model_state_dict(model).keys()
    )
    assert load_state_dict(model, tmp_path / "adapter") == LoadReport()
    # Merging under the old names and then converting gives the same as the other way round.
    rewrite(folder, lambda state: state | saved.merge_and_unload().state_dict())
    expected = type(base).from_pretrained(folder).state_dict()
    torch.testing.assert_close(model.merge_and_unload().state_dict(), expected)


def test_another_kind_of_adapter_with_the_names_of_transformers_4(tmp_path):
    base = tiny("ViTForImageClassification")
    saved = as_version_4_named_it(base, tmp_path)
    saved = trained(peft.get_peft_model(saved, peft.LoHaConfig(target_modules=["query"])))
    model = peft.get_peft_model(base, peft.LoHaConfig(target_modules=["q_proj"]))
    load_state_dict(model, stored := peft.get_peft_model_state_dict(saved))
    loaded = peft.get_peft_model_state_dict(model)
    assert_same(dict(enumerate(loaded.values())), dict(enumerate(stored.values())))


def test_experts_of_the_base_model_inside_a_larger_module(tmp_path):
    (base := shaken(tiny("MixtralForCausalLM"))).save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = torch.nn.ModuleDict({"net": peft.get_peft_model(tiny("MixtralForCausalLM"), config)})
    load_state_dict(model, tmp_path, rename={"": "net"}, ignore="*.default")
    assert torch.equal(logits(model.net.eval()), logits(base))
