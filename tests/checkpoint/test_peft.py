"""Base weights and adapters' files into PEFT's models."""

import copy

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

from modelkit import LoadReport, load_state_dict
from tests.checkpoint.models import advised, assert_same, refused, shaken, snapshot
from tests.checkpoint.test_folders import IMAGE, PRETRAINED, TEXT, TOKENS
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


@pytest.mark.parametrize("name", ["default", "mine"])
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


@pytest.mark.parametrize("config", ["lora", "head", "ia3"])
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


def test_base_weights_under_an_adapter_that_has_changed_them_and_the_advice():
    base, config = bert(), peft.LoraConfig(init_lora_weights="pissa")
    with refused(model := peft.get_peft_model(bert(), config), "before peft.get_peft_model"):
        load_state_dict(model, base.state_dict(), ignore="*.default")
    load_state_dict(fresh := bert(), base.state_dict())
    torch.testing.assert_close(logits(peft.get_peft_model(fresh, config).eval()), logits(base))


def test_a_merged_adapter_and_the_advice(tmp_path):
    base = bert()
    (saved := trained(adapted(base))).save_pretrained(tmp_path)
    (model := adapted(base)).merge_adapter()
    with refused(model, "unmerge_adapter"):
        load_state_dict(model, tmp_path)
    model.unmerge_adapter()
    load_state_dict(model, tmp_path)
    assert torch.equal(logits(model), logits(saved))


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
