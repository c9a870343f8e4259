"""A load reproduces the saved network, or refuses and changes nothing."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from generative.networks import nets as generative
from monai.networks import nets
from monai.networks.blocks import CrossAttentionBlock, SABlock
from torch import nn

import modelkit
from modelkit import CheckpointError, LoadReport
from modelkit.adapters.monai import load_state_dict
from tests.checkpoint.models import advised, shaken
from tests.precision import distance, outputs_of, wake
from tests.workloads import noised

SHAPE = {"attention_levels": (False, True), "norm_num_groups": 4, "num_res_blocks": 1}
CONTEXT = {"with_conditioning": True, "cross_attention_dim": 6}
EMBEDDING = {"conditioning_embedding_num_channels": (4, 4)}
X, STEPS = noised(2, 1, 8, 8)
WORDS, HINT = torch.randn(2, 3, 6), torch.randn(2, 1, 16, 16)
# The class, its options in both libraries, and its inputs.
CASES = {
    "UNet": ("DiffusionModelUNet", (2, 1, 1), {}, (X, STEPS)),
    "UNet 3D": ("DiffusionModelUNet", (3, 1, 1), {"resblock_updown": True}, noised(1, 1, 4, 4, 4)),
    "conditioned UNet": ("DiffusionModelUNet", (2, 1, 1), CONTEXT, (X, STEPS, WORDS)),
    "autoencoder": ("AutoencoderKL", (2,), {}, (X,)),
    "ControlNet": ("ControlNet", (2, 1), EMBEDDING, (X, STEPS, HINT)),
    "conditioned ControlNet": (
        "ControlNet",
        (2, 1),
        EMBEDDING | CONTEXT,
        (X, STEPS, HINT, 1.0, WORDS),
    ),
}


def build(name, old_options=None, **new_options):
    cls, positional, options, args = CASES[name]
    old = getattr(generative, cls)(
        *positional, num_channels=(8, 16), **SHAPE, **options, **old_options or {}
    )
    new = getattr(nets, cls)(*positional, channels=(8, 16), **SHAPE, **options, **new_options)
    return wake(old), wake(new), args


def answer(model, args):
    torch.manual_seed(0)
    return torch.cat([output.flatten() for output in outputs_of(model(*args))])


def refused(model, source, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=message) as caught:
        load_state_dict(model, source, **options)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    return caught.value.report


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("options", [{}, {"use_combined_linear": True}], ids=["split", "combined"])
def test_generative(name, options):
    old, new, args = build(name, **options)
    source = old.state_dict()
    before = copy.deepcopy(source)
    assert load_state_dict(new, source) == LoadReport()
    torch.testing.assert_close(answer(new, args), answer(old, args), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(source, before, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["UNet", "autoencoder"])
def test_monais_own_loader_is_silently_wrong(name):
    old, new, args = build(name)
    new.load_old_state_dict(old.state_dict())
    assert distance(answer(new, args), answer(old, args)) > 0.05


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strict", [True, False])
def test_generative_into_a_model_without_projections(name, strict):
    old, new, args = build(name, include_fc=False)
    if "conditioned" in name:
        refused(new, old.state_dict(), "include_fc=True", strict=strict)
    else:
        assert load_state_dict(new, old.state_dict(), strict=strict) == LoadReport()
        torch.testing.assert_close(answer(new, args), answer(old, args), atol=1e-4, rtol=1e-4)


def test_a_wrapped_and_renamed_training_checkpoint_in_a_file(tmp_path):
    old, new, args = build("conditioned UNet")
    saved = nn.DataParallel(nn.ModuleDict({"unet": torch.compile(old, backend="eager")}))
    torch.save({"epoch": 3, "model": saved.state_dict()}, tmp_path / "last.pt")
    target = nn.ModuleDict({"net": nn.DataParallel(new)})
    refused(target, tmp_path / "last.pt", r"rename=\{'unet': 'net'\}")
    load_state_dict(target, tmp_path / "last.pt", rename={"unet": "net"})
    assert distance(answer(new.cpu(), args), answer(old.cpu(), args)) < 1e-5


def test_what_does_not_fit_is_still_refused():
    old, new, _ = build("UNet")
    source = old.state_dict()
    del source["middle_block.attention.to_k.bias"]
    assert refused(new, source, "Missing").missing_keys == ["middle_block.attention.attn.to_k.bias"]
    source = old.state_dict() | {"middle_block.attention.to_v.weight": torch.ones(3)}
    refused(new, source, "has shape")
    refused(build("UNet", use_combined_linear=True)[1], source, "Missing")
    with pytest.raises(CheckpointError):
        modelkit.load_state_dict(new, old.state_dict())


@pytest.mark.parametrize("name", ["UNet", "autoencoder"])
def test_the_core_names_the_adapter_if_that_would_load_the_file(name, tmp_path):
    old, new, args = build(name)
    torch.save({"model": nn.ModuleDict({"net": old}).state_dict()}, path := tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"modelkit\.adapters\.monai\.load_state") as caught:
        modelkit.load_state_dict(new, path, select="net")
    assert "strict=False" not in str(caught.value)
    modelkit.adapters.monai.load_state_dict(new, path, select="net")
    torch.testing.assert_close(answer(new, args), answer(old, args), atol=1e-4, rtol=1e-4)

    with pytest.raises(CheckpointError) as caught:
        modelkit.load_state_dict(new, old.state_dict() | {"surplus": torch.ones(1)})
    assert "adapters" not in str(caught.value)


def test_generatives_transposed_convolution_has_no_counterpart():
    old, new, _ = build("autoencoder", {"use_convtranspose": True}, use_convtranspose=True)
    refused(new, old.state_dict(), "use_convtranspose", strict=False)


class Fork(nets.DiffusionModelUNet):
    def __init__(self, keeps_old=False):
        super().__init__(2, 1, 1, channels=(8, 16), **SHAPE)
        self.out_norm, self.out_act, self.out_conv = self.out
        if not keeps_old:
            del self.out
            self.out = self.head

    def head(self, x):
        return self.out_conv(self.out_act(self.out_norm(x)))


HEADS = {"stock": lambda: build("UNet")[1], "fork": Fork, "both": lambda: Fork(keeps_old=True)}


@pytest.mark.parametrize("saved", [*HEADS, "generative"])
@pytest.mark.parametrize("loaded", HEADS)
def test_either_head_into_either(saved, loaded):
    old = build("UNet")[0] if saved == "generative" else wake(HEADS[saved]())
    new = HEADS[loaded]()
    source = nn.ModuleDict({"net": old}).state_dict()
    assert load_state_dict(nn.ModuleDict({"net": new}), source) == LoadReport()
    assert distance(answer(new, (X, STEPS)), answer(old, (X, STEPS))) < 1e-5


def test_two_different_heads_collide():
    source = wake(Fork()).state_dict() | build("UNet")[1].state_dict()
    assert "out.2.conv.weight" in refused(build("UNet")[1], source, "Colliding").colliding_keys


def as_monai_1_4_saved(block):
    """That version built `out_proj` whatever `include_fc` said."""
    block = copy.deepcopy(block)
    block.out_proj = nn.Linear(8, 8)
    return block.state_dict()


def test_projections_that_may_or_may_not_have_been_used():
    old, new = SABlock(8, 2, include_fc=False), SABlock(8, 2, include_fc=False)
    source = as_monai_1_4_saved(old)
    assert list(source) == list(SABlock(8, 2).state_dict())
    refused(new, source, "(?s)include_fc=True.*MONAI 1.4.*strict=False")
    report = load_state_dict(new, source, strict=False)
    assert report == LoadReport(unexpected_keys=["out_proj.weight", "out_proj.bias"])
    assert torch.equal(new(X[0]), old(X[0]))
    refused(SABlock(8, 2), old.state_dict(), "include_fc=False")


def test_an_identity_projection_is_known_to_do_nothing():
    old, converted, args = build("UNet")
    load_state_dict(converted, old.state_dict())
    new = build("UNet", include_fc=False)[1]
    assert load_state_dict(new, converted.state_dict()) == LoadReport()
    assert distance(answer(new, args), answer(old, args)) < 1e-5
    converted.middle_block.attention.attn.out_proj.weight.data[0, 1] = 1
    refused(new, converted.state_dict(), "include_fc")


def test_the_cores_options(tmp_path):
    old, new, args = build("UNet")
    saved = nn.ModuleDict({"ema": nn.ModuleDict({"unet": old}), "net": nn.Linear(1, 1)})
    torch.save({"state_dict": saved.state_dict()}, tmp_path / "last.ckpt")
    target = nn.ModuleDict({"denoiser": new, "head": nn.Linear(1, 1)})
    options = {"select": "state_dict.ema", "rename": {"*.unet": "*.denoiser"}, "ignore": "head"}
    assert load_state_dict(target, tmp_path, **options).ignored_keys == ["head.weight", "head.bias"]
    assert distance(answer(new, args), answer(old, args)) < 1e-5


def decoder(library, **options):
    return shaken(library.DecoderOnlyTransformer(5, 4, 8, 2, 2, **options))


TOKENS, CONTEXT_TOKENS = torch.tensor([[1, 2, 3]]), torch.randn(1, 2, 8)


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_generatives_transformer(cross, combined):
    old = decoder(generative, with_cross_attention=cross)
    new = decoder(nets, with_cross_attention=cross, use_combined_linear=combined)
    args = (TOKENS, CONTEXT_TOKENS) if cross else (TOKENS,)
    with pytest.raises(CheckpointError) as caught:
        modelkit.load_state_dict(new, old.state_dict())
    assert not advised(caught.value, "rename")
    assert load_state_dict(new, old.state_dict()) == LoadReport()
    torch.testing.assert_close(new(*args), old(*args))


def test_monais_own_loader_is_wrong_for_the_transformer_too():
    old, new = (decoder(library, with_cross_attention=True) for library in (generative, nets))
    new.load_old_state_dict(old.state_dict())
    assert distance(new(TOKENS, CONTEXT_TOKENS), old(TOKENS, CONTEXT_TOKENS)) > 1e-3


def test_a_transformer_without_a_place_for_trained_weights():
    source = decoder(generative, with_cross_attention=True).state_dict()
    refused(decoder(nets), source, "with_cross_attention=True", strict=False)
    model = decoder(nets, with_cross_attention=True, include_fc=False)
    refused(model, source, "include_fc=True", strict=False)


@pytest.mark.parametrize("name", ["SPADEDiffusionModelUNet", "SPADEAutoencoderKL"])
def test_generatives_spade_networks(name):
    sizes = {"spatial_dims": 2, "in_channels": 1, "out_channels": 1, "label_nc": 3, **SHAPE}
    old = wake(getattr(generative, name)(num_channels=(8, 16), **sizes))
    new = wake(getattr(nets, name)(channels=(8, 16), **sizes))
    labels = torch.rand(2, 3, 8, 8)
    args = (X, STEPS, labels) if "UNet" in name else (X, labels)
    assert load_state_dict(new, old.state_dict()) == LoadReport()
    torch.testing.assert_close(answer(new, args), answer(old, args), atol=1e-4, rtol=1e-4)


OLDER = {
    "ViT": "ViT(1, 8, 4, 8, 8, 2, 2, spatial_dims=2, classification=True)",
    "ViTAutoEnc": "ViTAutoEnc(1, 8, 4, hidden_size=8, mlp_dim=8, num_heads=2, spatial_dims=2)",
    "UNETR": "UNETR(1, 2, 32, 2, hidden_size=8, mlp_dim=8, num_heads=2, spatial_dims=2)",
    "block": "TransformerBlock(8, 8, 2)",
}
IMPORTS = """
import sys, torch
from monai.networks.blocks import TransformerBlock
from monai.networks.nets import UNETR, ViT, ViTAutoEnc
"""
SAVE = f"""{IMPORTS}
for name, call in {OLDER}.items():
    model = eval(call).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    x = torch.randn({{"UNETR": (1, 1, 32, 32), "block": (1, 3, 8)}}.get(name, (1, 1, 8, 8)))
    saved = {{"model": model.state_dict(), "x": x, "y": model(x)[0]}}
    torch.save(saved, f"{{sys.argv[1]}}/{{name}}.pt")
"""


@pytest.fixture(scope="module", params=["1.3.2", "1.4.0"])
def older_files(request, tmp_path_factory):
    """Files that an older MONAI wrote, which make has installed beside the current one."""
    folder, package = tmp_path_factory.mktemp("monai"), Path(sys.prefix, "old-monai", request.param)
    assert package.is_dir()
    environment = {**os.environ, "PYTHONPATH": str(package)}
    subprocess.run([sys.executable, "-c", SAVE, folder], env=environment, check=True)
    return request.param, folder


@pytest.mark.parametrize("version", ["1.3", "1.4"])
def test_unused_cross_attention_of_an_older_monai(version):
    """The next test shows that those versions saved these keys."""
    old, new = (shaken(nets.ViT(1, 8, 4, 8, 8, 1, 2, spatial_dims=2)) for _ in range(2))
    source = {k: v for k, v in old.state_dict().items() if version == "1.4" or "cross" not in k}
    if version == "1.4":
        source |= CrossAttentionBlock(8, 2).state_dict(prefix="blocks.0.cross_attn.")
        block = {k.removeprefix("blocks.0."): v for k, v in source.items() if "blocks.0." in k}
        refused(new.blocks[0], block, "pass ignore='cross_attn'")
    assert load_state_dict(new, source) == LoadReport()
    assert torch.equal(new(X)[0], old(X)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", OLDER)
def test_transformers_of_an_older_monai(name, older_files):
    (version, folder), names = older_files, {}
    exec(IMPORTS, names)
    model, path, options = eval(OLDER[name], names).eval(), folder / f"{name}.pt", {}
    with pytest.raises(CheckpointError, match="cross_attn"):
        modelkit.load_state_dict(model, path)
    if name == "block" and version == "1.4.0":
        with pytest.raises(CheckpointError, match="does not say which") as caught:
            load_state_dict(model, path)
        options = {"ignore": advised(caught.value, "ignore")[0]}
    load_state_dict(model, path, **options)
    saved = torch.load(path)
    torch.testing.assert_close(model(saved["x"])[0], saved["y"])
