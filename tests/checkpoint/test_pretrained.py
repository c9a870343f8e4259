"""If `from_pretrained` takes a folder with no missing or unexpected key, we load the same bits."""

import copy
import json
import pkgutil

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

from modelkit import LoadReport, load_state_dict, state_dict, tied_parameters
from tests.checkpoint.models import advised, assert_same, refused, shaken, snapshot
from tests.checkpoint.test_folders import choices, old_attention_names
from tests.checkpoint.tiny import tiny
from tests.modules.setups import unet
from tests.wrapping import WRAPPERS, fsdp2

FAST = """MixtralForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM
NomicBertModel LlavaForConditionalGeneration"""
SLOW = """AfmoeForCausalLM DeepseekV2ForCausalLM DeepseekV3ForCausalLM Ernie4_5_MoeForCausalLM
FlexOlmoForCausalLM Glm4MoeForCausalLM JambaForCausalLM JinaEmbeddingsV3Model MiniMaxForCausalLM
PhimoeForCausalLM Qwen3NextForCausalLM Qwen3VLMoeForConditionalGeneration GraniteMoeForCausalLM
AriaForConditionalGeneration ASTModel CLIPModel CLIPTextModel DINOv3ViTModel FuyuForCausalLM
Gemma3ForConditionalGeneration GPTNeoXForCausalLM PaliGemmaForConditionalGeneration
Qwen2VLForConditionalGeneration Qwen2AudioForConditionalGeneration SiglipVisionModel
SwinForImageClassification ViTForImageClassification ViTMAEModel YolosForObjectDetection
BertForMaskedLM RobertaForSequenceClassification DistilBertForQuestionAnswering GPT2LMHeadModel
LlamaForCausalLM BartForConditionalGeneration T5ForConditionalGeneration MarianMTModel
WhisperForConditionalGeneration Wav2Vec2ForCTC Dinov2Model"""
VAE = {"block_out_channels": (4,), "norm_num_groups": 2}


def wan():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1}
    return diffusers.WanTransformer3DModel(text_dim=4, freq_dim=4, ffn_dim=4, **sizes)


def cosmos(**options):
    encoder = {"enc_dim": 2, "enc_latent_dim": 4, "enc_num_blocks": 1, **options}
    return diffusers.Cosmos3AVAEAudioTokenizer(vocoder_input_dim=2, dec_dim=2, **encoder)


def assert_law(model, folder):
    theirs, faults = type(model).from_pretrained(folder, output_loading_info=True)
    assert [*faults["missing_keys"], *faults["unexpected_keys"]] == []
    report = load_state_dict(model, folder)
    assert report == LoadReport(ignored_keys=report.ignored_keys)
    assert_same(dict(sorted(state_dict(model).items())), dict(sorted(theirs.state_dict().items())))
    return report


def rewrite(folder, change):
    [path] = folder.glob("*.safetensors")
    state = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(state), path, {"format": "pt"})


def without(state, text):
    return {key: value for key, value in state.items() if text not in key}


@pytest.mark.parametrize(
    "name", [*FAST.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW.split())]
)
def test_transformers(name, tmp_path):
    (trained := shaken(tiny(name))).save_pretrained(tmp_path, max_shard_size="40KB")
    assert_law(tiny(name), tmp_path)
    # The library's rules must leave a plain state dict alone.
    load_state_dict(model := tiny(name), trained.state_dict())
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("build", [unet, lambda: diffusers.AutoencoderKL(**VAE), wan, cosmos])
def test_diffusers(build, tmp_path):
    shaken(build()).save_pretrained(tmp_path)
    assert_law(build(), tmp_path)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """A model, its folder, and what that holds."""
    folder = tmp_path_factory.mktemp("mixtral")
    (trained := shaken(tiny("MixtralForCausalLM"))).save_pretrained(folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.11.w1.weight" in stored
    return trained, folder, stored


@pytest.mark.parametrize("setup", ["meta", "half", "fsdp2", "hooked", "mapping"])
def test_experts_into_any_model(setup, mixtral, process_group):
    trained, folder, stored = mixtral
    with init_empty_weights() if setup == "meta" else torch.no_grad():
        model = tiny("MixtralForCausalLM").to(torch.half if setup == "half" else torch.float)
    if setup == "hooked":
        model.register_load_state_dict_pre_hook(lambda *_: None)
    model, before = fsdp2(model) if setup == "fsdp2" else model, copy.deepcopy(stored)
    assert load_state_dict(model, stored if setup == "mapping" else folder) == LoadReport()
    for key, value in state_dict(model).items():
        value = value.full_tensor() if setup == "fsdp2" else value
        assert torch.equal(value, trained.state_dict()[key].to(value.dtype))
    assert_same(stored, before)


def test_experts_that_do_not_fit(mixtral):
    stored, model = mixtral[2], tiny("MixtralForCausalLM")
    with refused(model, r"down_proj has shape \(11, 16, 24\) in the source"):
        load_state_dict(model, without(stored, "experts.5."))
    odd = {"model.layers.0.block_sparse_moe.experts.5.w2.weight": torch.ones(1)}
    with refused(model, r"transformers cannot make model\.layers\.0\.mlp\.experts\.down_proj"):
        load_state_dict(model, stored | odd)
    with refused(model, r"Missing from the source \(2\)"):
        load_state_dict(model, stored, ignore="*.experts.5.w2.weight")


@pytest.mark.parametrize("ignore", ["*.mlp.experts", "*.block_sparse_moe.experts"])
def test_experts_are_ignored_by_either_name(ignore, mixtral):
    before = snapshot(model := tiny("MixtralForCausalLM"))
    load_state_dict(model, mixtral[1], ignore=ignore)
    kept = {key: value for key, value in before.items() if ".experts." in key}
    assert_same(model.state_dict(), mixtral[0].state_dict() | kept)


PASSED = {
    "LlamaForCausalLM": [f"model.layers.{n}.self_attn.rotary_emb.inv_freq" for n in range(2)],
    "CLIPTextModel": ["text_model.embeddings.position_ids"],
    "wan": ["blocks.0.attn2.norm_added_q.weight"],
}


@pytest.mark.parametrize("name", PASSED)
def test_keys_that_the_library_passes_over(name, tmp_path):
    build = wan if name == "wan" else lambda: tiny(name)
    shaken(build()).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: state | {key: torch.ones(4) for key in PASSED[name]})
    assert assert_law(build(), tmp_path).ignored_keys == PASSED[name]
    load_state_dict(build(), tmp_path, ignore=PASSED[name])


def test_a_key_that_the_library_lets_a_file_lack(tmp_path):
    shaken(tiny("BartForConditionalGeneration")).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: without(state, "final_logits_bias"))
    report = assert_law(tiny("BartForConditionalGeneration"), tmp_path)
    assert report.ignored_keys == ["final_logits_bias"]


def test_a_config_that_names_the_file(tmp_path):
    (trained := shaken(tiny("GPT2LMHeadModel"))).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))
    assert_law(model := tiny("GPT2LMHeadModel"), tmp_path)
    assert_same(model.state_dict(), trained.state_dict())
    text = path.read_text()
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(text, encoding)
        load_state_dict(shaken(model), tmp_path)
        assert_same(model.state_dict(), trained.state_dict())
    path.write_text(text.removesuffix("}") + ",}")
    with refused(model, r"config\.json is empty or not valid JSON"):
        load_state_dict(model, tmp_path)
    for name, why in ("lost.safetensors", "not in its folder"), ("../a.safetensors", "outside"):
        path.write_text(json.dumps(config | {"transformers_weights": name}))
        with refused(model, rf"config\.json .*{why}"):
            load_state_dict(model, tmp_path)


@pytest.mark.parametrize("build", [unet, lambda: tiny("GPT2LMHeadModel")])
def test_a_whole_file_beside_the_shards_of_another_save_and_the_advice(build, tmp_path):
    (sharded := build()).save_pretrained(tmp_path, max_shard_size="10KB")
    (whole := build()).save_pretrained(tmp_path / "whole")
    for path in (tmp_path / "whole").glob("*.safetensors"):
        path.rename(tmp_path / path.name)
    with refused(model := build(), "several checkpoints") as caught:
        load_state_dict(model, tmp_path)
    for choice, saved in zip(choices(caught.value), (whole, sharded), strict=True):
        load_state_dict(model, choice)
        assert_same(model.state_dict(), saved.state_dict())


def test_a_head_in_a_file_of_its_own(tmp_path):
    def build():
        return tiny("JevForDecision")

    shaken(build()).save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    head = {key: value.clone() for key, value in state.items() if not key.startswith("model.")}
    assert 0 < len(head) < len(state)
    safetensors.torch.save_file(head, (path := tmp_path / "head"), {"format": "pt"})
    rewrite(tmp_path, lambda state: {key: state[key] for key in state.keys() - head.keys()})
    path.rename(tmp_path / "head.safetensors")
    model = build()
    assert load_state_dict(model, tmp_path) == LoadReport()
    assert_same(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tie_that_transformers_undoes(device, tmp_path):
    saved = tiny("T5ForConditionalGeneration")
    saved.lm_head.weight = nn.Parameter(torch.randn_like(saved.shared.weight))
    saved.config.save_pretrained(tmp_path)
    torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    with torch.device(device):
        model = tiny("T5ForConditionalGeneration")
    ties = tied_parameters(model)
    with pytest.raises(RuntimeError, match="without that tie"):
        load_state_dict(model, saved.state_dict())
    with (
        model.lm_head.register_load_state_dict_post_hook(lambda *_: 1 / 0),
        pytest.warns(UserWarning, match="parameter of its own"),
        pytest.raises(RuntimeError, match="put back"),
    ):
        load_state_dict(model, tmp_path)
    assert tied_parameters(model) == ties
    with pytest.warns(UserWarning, match=r"lm_head\.weight becomes a parameter of its own"):
        assert_law(model, tmp_path)
    assert tied_parameters(model) == tied_parameters(saved) != ties
    assert_law(model, tmp_path)


def test_a_plain_state_dict_beside_a_config_is_not_converted(tmp_path):
    """This model's rules rearrange a weight whose name stays as it is."""
    rule = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])

    class Transposed(transformers.LlamaForCausalLM):
        pass

    register_checkpoint_conversion_mapping("Transposed", [rule])
    trained, model = (Transposed(tiny("LlamaForCausalLM").config) for _ in range(2))
    trained.save_pretrained(tmp_path)
    torch.save(trained.state_dict(), tmp_path / "last.pt")
    for source in tmp_path, tmp_path / "last.pt":
        load_state_dict(shaken(model), source)
        assert_same(model.state_dict(), trained.state_dict())
    load_state_dict(shaken(model), trained.model.state_dict(), ignore="lm_head")
    assert_same(model.model.state_dict(), trained.model.state_dict())
    # As huggingface_hub's mixin saves a module that holds the model.
    safetensors.torch.save_model(nn.Sequential(trained), tmp_path / "model.safetensors")
    load_state_dict(nn.Sequential(shaken(model)), tmp_path)
    assert_same(model.state_dict(), trained.state_dict())


def test_a_renamed_key_that_the_layers_own_code_drops(tmp_path):
    def build():
        sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
        backbone = transformers.ResNetConfig(out_features=["stage1"], **sizes)
        return tiny("DetrModel", backbone_config=backbone)

    (trained := shaken(build())).save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    key = next(key for key in stored if "running_var" in key)
    assert key not in trained.state_dict()
    key, model = key.replace("running_var", "num_batches_tracked"), build()
    assert load_state_dict(model, stored | {key: torch.tensor(1)}).ignored_keys == [key]
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("wrapper", ["registered", "compile"])
def test_libraries_models_inside_a_larger_module(wrapper, mixtral, tmp_path):
    def build(wrap):
        vae, llava = diffusers.AutoencoderKL(**VAE), tiny("LlavaForConditionalGeneration")
        vae.encoder, llava.model.vision_tower = wrap(vae.encoder), wrap(llava.model.vision_tower)
        inner = nn.ModuleDict({"moe": wrap(tiny("MixtralForCausalLM")), "llava": llava})
        return nn.ModuleDict({"vae": wrap(vae), "inner": inner, "head": nn.Linear(2, 2)})

    trained, model = shaken(build(lambda module: module)), build(WRAPPERS[wrapper])
    trained.inner.moe = mixtral[0]
    trained.inner.llava.save_pretrained(tmp_path)
    parts = {
        "vae": old_attention_names(trained.vae.state_dict()),
        "inner.moe": mixtral[2],
        "inner.llava": safetensors.torch.load_file(tmp_path / "model.safetensors"),
        "head": trained.head.state_dict(),
    }
    source = {f"{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
    torch.save({"epoch": 1, "state_dict": source}, tmp_path / "last.ckpt")
    assert load_state_dict(model, tmp_path / "last.ckpt") == LoadReport()
    assert_same(state_dict(model), trained.state_dict())


def test_diffusers_removes_nothing_from_the_live_model(tmp_path):
    trained, model = shaken(cosmos()), cosmos()
    modules, config, before = list(model.named_modules()), model.config, snapshot(model)
    for source in trained.state_dict(), without(trained.state_dict(), "encoder."):
        with refused(model, "surplus"):
            load_state_dict(model, source | {"surplus": torch.ones(1)})
        assert list(model.named_modules()) == modules
        assert model.config is config
        assert model._encoder_available

    trained.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: without(state, "encoder."))
    with refused(model, r"(?s)Missing.*no weights for .* encoder, which from_pretrained") as caught:
        load_state_dict(model, tmp_path)
    report = load_state_dict(model, tmp_path, ignore=advised(caught.value, "ignore"))
    assert report.ignored_keys == [key for key in before if key.startswith("encoder.")]
    assert_same(model.state_dict(), before | type(model).from_pretrained(tmp_path).state_dict())
    load_state_dict(model := cosmos(encoder_enabled=False), tmp_path)
    assert_same(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize(
    "function",
    [
        "transformers.conversion_mapping.get_model_conversion_mapping",
        "transformers.PreTrainedModel._adjust_missing_and_unexpected_keys",
        "diffusers.ModelMixin._fix_state_dict_keys_on_load",
    ],
)
def test_a_library_whose_api_has_changed(function, monkeypatch):
    package = function.partition(".")[0]
    build = unet if package == "diffusers" else lambda: tiny("GPT2Model")
    source, model = build().state_dict(), build()
    owner, _, name = function.rpartition(".")
    monkeypatch.setattr(pkgutil.resolve_name(owner), name, lambda: None)
    with refused(model, rf"asked {package} \d.*TypeError.*may have changed its API"):
        load_state_dict(model, source | {"surplus": torch.ones(1)}, strict=False)
    # A source with the model's own keys needs no conversion.
    load_state_dict(model, {"model": source, "other": {"step": torch.ones(1)}})
    assert_same(model.state_dict(), source)
