"""Folders and shards, as the libraries' own savers write them."""

import itertools
import json
import pydoc
import re
import shutil
from pathlib import Path

import diffusers
import lightning
import monai
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from ignite.engine import Engine
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from modelkit import LoadReport, load_state_dict
from tests.checkpoint.models import advised, assert_same, linears, refused, shaken
from tests.checkpoint.stored import write_nnunet
from tests.modules.setups import unet

STORED = Path(__file__).with_name("stored")
TOKENS, IMAGE = torch.tensor([[1, 2, 3]]), torch.randn(1, 3, 8, 8)
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 8, "num_key_value_heads": 2}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}


def gpt2(cls=transformers.GPT2LMHeadModel):
    return cls(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=2, n_head=1)).eval()


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT),
    )
    return transformers.LlavaForConditionalGeneration(config)


def marian():
    sizes = {f"{side}_{n}": 1 for side in ("encoder", "decoder") for n in ("layers", "ffn_dim")}
    config = transformers.MarianConfig(
        vocab_size=8, d_model=16, pad_token_id=0, decoder_start_token_id=0, **sizes
    )
    return transformers.MarianMTModel(config)


PRETRAINED = {
    "gpt2": (gpt2, lambda model: model(TOKENS).logits),
    "vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        lambda model: model(IMAGE).logits,
    ),
    "llava": (llava, lambda model: model(TOKENS).logits),
    "marian": (marian, lambda model: model(TOKENS, decoder_input_ids=TOKENS).logits),
    "unet": (unet, lambda model: model(IMAGE, 1).sample),
}


def choices(error):
    return [Path(line.strip()) for line in str(error).splitlines()[1:]]


@pytest.mark.parametrize(
    ("name", "shard", "variant"),
    [
        *itertools.product(["gpt2", "unet"], ["1GB", "2KB"], [None, "fp16"]),
        *itertools.product(["vit", "llava", "marian"], ["1GB"], [None]),
    ],
)
def test_a_folder_from_save_pretrained(name, shard, variant, tmp_path):
    build, run = PRETRAINED[name]
    trained, model = build().eval(), build().eval()
    trained.save_pretrained(tmp_path, max_shard_size=shard, variant=variant)
    assert not torch.equal(run(model), run(trained))
    assert load_state_dict(model, tmp_path) == LoadReport()
    assert torch.equal(run(model), run(trained))


@pytest.fixture(params=[True, False], ids=["safetensors", "torch"])
def sharded(request, tmp_path):
    """A model, the folder of its shards, and their index."""
    trained, folder = unet(), tmp_path / "unet"
    trained.save_pretrained(folder, max_shard_size="8KB", safe_serialization=request.param)
    [index] = folder.glob("*.index.json")
    return trained, folder, index


def edit(index, change):
    content = json.loads(index.read_text())
    change(content["weight_map"])
    index.write_text(json.dumps(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index(sharded, encoding):
    trained, folder, index = sharded
    index.write_text(index.read_text(), encoding, newline="\r\n")
    for source in index, folder, str(folder):
        load_state_dict(model := unet(), source)
        assert_same(model.state_dict(), trained.state_dict())


def test_shards_from_accelerate(tmp_path):
    trained = linears(*"abc")
    Accelerator(cpu=True).save_model(trained, tmp_path, 30, safe_serialization=False)
    assert len(list(tmp_path.glob("*.bin"))) > 1
    load_state_dict(model := linears(*"abc"), tmp_path)
    assert_same(model.state_dict(), trained.state_dict())


def test_the_links_of_the_hugging_face_cache(sharded, tmp_path):
    trained, folder, _ = sharded
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    load_state_dict(model := unet(), snapshot)
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_a_missing_shard_or_index_and_the_advice(sharded, strict, tmp_path):
    trained, folder, index = sharded
    shard, model = max(folder.glob("*-of-*")), unet()
    for path, match in (shard, re.escape(shard.name)), (index, r"not the \*\.index\.json"):
        path.rename(tmp_path / "away")
        with refused(model, match):
            load_state_dict(model, folder, strict=strict)
        shutil.copy(tmp_path / "away", path)
    load_state_dict(model, folder)
    assert_same(model.state_dict(), trained.state_dict())


def test_a_key_that_its_shard_lacks(sharded):
    _, folder, index = sharded
    edit(index, lambda shards: shards.update({"conv_out.bias": shards["conv_in.weight"]}))
    with refused(model := unet(), r"says that conv_out\.bias is in .*00001.*, which lacks it"):
        load_state_dict(model, folder, strict=False)


def test_a_key_that_the_index_leaves_out_is_not_lost(sharded):
    trained, folder, index = sharded
    edit(index, lambda shards: shards.pop("conv_out.bias"))
    load_state_dict(model := unet(), folder)
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("name", ["../unet/{}", "{folder}/{}", "a/../../unet/{}", r"..\unet\{}"])
def test_a_shard_outside_the_folder(sharded, name):
    _, folder, index = sharded
    edit(index, lambda s: s.update({k: name.format(v, folder=folder) for k, v in s.items()}))
    with refused(model := unet(), "outside its folder"):
        load_state_dict(model, folder)


@pytest.mark.parametrize(
    ("text", "match"),
    [("{", "not valid JSON"), ("[]", "no index"), ('{"weight_map": {"a": 1}}', "no index")],
)
def test_json_that_is_no_index(text, match, tmp_path):
    (path := tmp_path / "config.json").write_text(text)
    with refused(model := linears("a"), match):
        load_state_dict(model, path)


@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_several_variants_and_the_advice(shard, tmp_path):
    saved = {variant: unet() for variant in ("ema", "fp16")}
    for variant, trained in saved.items():
        trained.save_pretrained(tmp_path, variant=variant, max_shard_size=shard)
    with refused(model := unet(), "several checkpoints") as caught:
        load_state_dict(model, tmp_path)
    for path, trained in zip(choices(caught.value), saved.values(), strict=True):
        load_state_dict(model, path)
        assert_same(model.state_dict(), trained.state_dict())


def test_the_file_that_from_pretrained_would_take(tmp_path):
    unet().save_pretrained(tmp_path, variant="fp16")
    unet().save_pretrained(tmp_path, safe_serialization=False)
    unet().save_pretrained(tmp_path)
    torch.save({"step": torch.ones(1)}, tmp_path / "optimizer.pt")
    load_state_dict(model := unet(), tmp_path)
    assert_same(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())


def test_a_pipeline_and_the_advice(tmp_path):
    trained = unet()
    diffusers.DDPMPipeline(trained, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    with refused(model := unet(), "is a pipeline") as caught:
        load_state_dict(model, tmp_path)
    assert choices(caught.value) == [tmp_path / "unet"]
    load_state_dict(model, tmp_path / "unet")
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_and_the_advice(tmp_path):
    dcp.save({"model": (source := linears("a").state_dict())}, checkpoint_id=tmp_path / "step")
    with refused(model := linears("a"), "dcp_to_torch_save"):
        load_state_dict(model, tmp_path / "step")
    dcp_to_torch_save(tmp_path / "step", tmp_path / "step.pt")
    load_state_dict(model, tmp_path / "step.pt")
    assert_same(model.state_dict(), source)


def test_a_base_models_folder_with_buffers_that_older_versions_saved(tmp_path):
    trained = transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)).eval()
    trained.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    state = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v.clone() for k, v in state.items()}
    state["bert.embeddings.position_ids"] = trained.bert.embeddings.position_ids.contiguous()
    safetensors.torch.save_file(state, path)
    model = shaken(transformers.BertModel(trained.config, add_pooling_layer=False))
    report = load_state_dict(model, tmp_path, ignore="cls")
    assert "bert.embeddings.position_ids" in report.ignored_keys
    assert torch.equal(model(TOKENS)[0], trained.bert(TOKENS)[0])


def old_attention_names(state):
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    return dict(sorted(state.items()))


def test_old_attention_names_in_a_vae():
    trained, model = diffusers.AutoencoderKL().eval(), diffusers.AutoencoderKL().eval()
    source = old_attention_names(trained.state_dict())
    assert load_state_dict(model, source) == LoadReport()
    assert torch.equal(model(IMAGE).sample, trained(IMAGE).sample)
    # A part of the model has no library to ask, and no hint may guess.
    with refused(model.decoder, "cannot tell") as caught:
        load_state_dict(model.decoder, source, select="decoder")
    assert not advised(caught.value, "rename")


class Task(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net, self.ema = nn.Linear(2, 2), nn.Linear(2, 2)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters())


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_run_with_omegaconf(tmp_path):
    config = OmegaConf.create({"optimiser": {"lr": 1}, "sizes": [1, 2]})
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(trained := Task(config), torch.utils.data.DataLoader(torch.ones(1, 2)))
    path = trainer.checkpoint_callback.best_model_path
    for source in tmp_path, path, torch.load(path, weights_only=False):
        load_state_dict(model := Task(config), source)
        assert_same(model.state_dict(), trained.state_dict())
    with refused(model := nn.Linear(2, 2), "Several entries fit") as caught:
        load_state_dict(model, path)
    assert advised(caught.value, "select") == ["state_dict.net", "state_dict.ema"]
    load_state_dict(model, path, select="state_dict.ema")
    assert_same(model.state_dict(), trained.ema.state_dict())


def test_a_monai_bundle(tmp_path):
    trained, model = (monai.networks.nets.SegResNet(2, in_channels=3).eval() for _ in range(2))
    monai.bundle.init_bundle(bundle := tmp_path / "bundle", network=trained)
    load_state_dict(model, bundle)
    assert torch.equal(model(IMAGE), trained(IMAGE))

    engine = Engine(lambda *_: shaken(trained))
    parts = {"model": trained, "optimizer": torch.optim.Adam(trained.parameters()), "run": engine}
    monai.handlers.CheckpointSaver(str(bundle / "models"), parts, save_final=True).attach(engine)
    engine.run([0])
    with refused(model, "several checkpoints") as caught:
        load_state_dict(model, bundle)
    load_state_dict(model, choices(caught.value)[0])
    assert torch.equal(model(IMAGE), trained(IMAGE))


def test_a_checkpoint_of_nnunet():
    options = write_nnunet.ARCHITECTURE
    classes = {
        name: options[name] and pydoc.locate(options[name]) for name in write_nnunet.IMPORTED
    }
    model = PlainConvUNet(input_channels=1, num_classes=2, **options | classes)
    assert load_state_dict(model, STORED / "nnunet.pth") == LoadReport()
    expected = torch.load(STORED / "nnunet-outputs.pt")
    torch.testing.assert_close(model(expected["image"]), expected["logits"])
