"""A norm on the residual path stays float32, and one that the path goes around is narrowed."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from modelkit import amp
from modelkit.amp import _optimize
from tests.amp.architectures import Called, image, tokens
from tests.amp.models import gradients, kept, run
from tests.precision import distance, errors, wake

lean = functools.partial(amp.optimize, recompute=True)

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
PAIR = {"vocab_size": 50, "d_model": 32, "pad_token_id": 1, "decoder_start_token_id": 2}
for side in "encoder", "decoder":
    PAIR |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
OPT = TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}
VISION = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
VISION |= {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
SWIN |= {"window_size": 4}


def family(kind, options):
    def build():
        config = transformers.AutoConfig.for_model(kind, **options)
        model = transformers.AutoModel.from_config(config).eval()
        if config.is_encoder_decoder:
            return Called(model, "decoder_input_ids", pick=0), tokens() + tokens()
        return Called(model, pick=0), image(3, 32, 32) if "image_size" in options else tokens()

    return build


def torch_encoder(*first, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 64, **options)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return nn.Sequential(*first, encoder), image(24, 32)


POST_NORM = {
    **{
        kind: family(kind, TEXT)
        for kind in ("bert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "openai-gpt")
    },
    "distilbert": family("distilbert", {"vocab_size": 50, "dim": 32, "n_heads": 2, "n_layers": 4}),
    "xlm": family("xlm", {"vocab_size": 50, "emb_dim": 32, "n_layers": 4, "n_heads": 2}),
    "bart": family("bart", PAIR),
    "opt, by its setting": family("opt", OPT | {"do_layer_norm_before": False}),
    "swinv2": family("swinv2", SWIN),
    "torch's encoder": torch_encoder,
    "torch's encoder, on a half input": lambda: torch_encoder(nn.Linear(32, 32)),
    "torch's decoder": lambda: (
        nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 2, 64), 4),
        image(24, 32) + image(24, 32),
    ),
    "torch's transformer": lambda: (
        nn.Transformer(32, 2, 2, 2, 64, batch_first=True),
        image(24, 32) + image(24, 32),
    ),
}
# Their blocks are pre-norm, but the path begins with a norm of the embedding.
NORMED_EMBEDDING = {
    "modernbert": family("modernbert", TEXT | {"cls_token_id": 0, "sep_token_id": 2}),
    "bloom": family("bloom", TEXT),
    "mbart": family("mbart", PAIR),
    "clip": family("clip_vision_model", VISION),
}
PRE_NORM = {
    "gpt2": family("gpt2", TEXT),
    "opt": family("opt", OPT),
    "vit": family("vit", VISION),
    "swin": family("swin", SWIN),
    "torch's encoder": lambda: torch_encoder(norm_first=True),
}


def narrowing_every_norm(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_optimize, "residual_places", lambda model, norms: {})
        return amp.optimize(model, **options)


@pytest.mark.parametrize("name", POST_NORM | NORMED_EMBEDDING)
def test_error_is_close_to_stock_autocasts(name, half):
    model, args = (POST_NORM | NORMED_EMBEDDING)[name]()
    stock = errors(wake(model), args, half)
    for prepare in amp.optimize, lean:
        ours = errors(model, args, half, prepare)
        assert ours[0] < 1.5 * stock[0]
        assert ours[1] < 1.5 * stock[1]
    assert ours[0] < 0.8 * errors(model, args, half, narrowing_every_norm)[0]


@pytest.mark.parametrize("name", PRE_NORM)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_pre_norm_model_keeps_its_saving(name, recompute):
    model, args = PRE_NORM[name]()
    model = nn.Sequential(model, nn.Linear(32, 2))
    least = kept(narrowing_every_norm(model, recompute=recompute), *args)
    assert kept(amp.optimize(model, recompute=recompute), *args) == least


def test_recompute_still_saves_in_a_post_norm_model():
    model, args = POST_NORM["bert"]()
    assert kept(lean(model), *args) < 0.9 * kept(amp.restore(model), *args)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.layer, self.drop = norm(8), nn.Linear(8, 8), nn.Dropout(0.0)
        self.norms, self.style, self.activation = nn.ModuleList([self.norm]), "pre", F.relu

    def add_and_norm(self, x, branch):
        return self.norm(x + branch)

    def branch(self, x):
        return self.layer(self.norm(x))


def post(self, x):
    return self.norm(x + self.layer(x))


def post_in_steps(self, x):
    y = self.layer(x)
    y += x
    return self.norm(F.dropout(self.drop(y), 0.0).flatten(1))


def post_by_function(self, x):
    return self.norms[0](torch.add(x, self.layer(x)))


def post_in_a_method(self, x):
    return self.add_and_norm(x, self.layer(x))


def post_at_the_start(self, x):
    x = self.norm(x)
    return x + self.layer(x)


def either_way(self, x):
    if x.shape[0] > 100:
        return x + self.layer(self.norm(x))
    return self.norm(x + self.layer(x))


def pre(self, x):
    x = x + self.activation(x)
    residual = x
    for norm in self.norms:
        x = self.layer(norm(x))
    return residual + x


def pre_in_a_method(self, x):
    x = x + self.layer(x)
    return x + self.branch(x)


def pre_by_its_setting(self, x):
    if self.style == "pre" and not self.drop.inplace:
        return x + self.layer(self.norm(x))
    return self.norm(x + self.layer(x))


def sublayer(self, x):
    return self.layer(self.norm(x))


def only_the_norm(self, x):
    return self.norm(x)


def last(self, x):
    return self.layer(self.norm(self.activation(x)))


# Whether the norm gives float32 for a half input, and for a float32 one.
FORWARDS = {
    **dict.fromkeys((post, post_in_steps, post_by_function, post_in_a_method), (True, True)),
    **dict.fromkeys((post_at_the_start, either_way), (True, True)),
    **dict.fromkeys((pre, pre_in_a_method, pre_by_its_setting, sublayer), (False, False)),
    **dict.fromkeys((only_the_norm, last), (False, True)),
}


def gives_float32(norm):
    x = torch.randn(2, 8)
    return tuple(run(norm, input).dtype == torch.float32 for input in (x.bfloat16(), x))


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_the_rule_goes_by_the_code(forward, norm):
    block = wake(type("Own", (Block,), {"forward": forward})(norm))
    x = torch.randn(2, 8)
    expected = block(x)
    assert gives_float32(amp.optimize(block).norm) == FORWARDS[forward]
    assert torch.equal(block(x), expected)
    assert distance(run(block, x), expected) < 0.02


def test_a_norm_on_its_own_is_narrowed():
    for holder in nn.ModuleList, lambda norms: nn.Sequential(*norms, nn.GELU()):
        assert gives_float32(amp.optimize(holder([nn.LayerNorm(8)]))[0]) == (False, False)


def test_a_norm_ahead_of_post_norm_blocks_does_not_round_their_input():
    model = nn.Sequential(nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 8))
    assert gives_float32(amp.optimize(model)[0]) == (False, True)


def test_without_source_float32_is_not_narrowed():
    made = {}
    exec("def forward(self, x): return x + self.layer(self.norm(x))", made)
    block = type("Own", (Block,), {"forward": made["forward"]})(nn.LayerNorm)
    assert gives_float32(amp.optimize(block).norm) == (False, True)


def test_float32_mends_a_norm_that_the_reading_gets_wrong():
    def forward(self, x):
        return torch.stack([normed := self.norm(x), self.layer(normed)]).sum(0)

    block, x = type("Own", (Block,), {"forward": forward})(nn.LayerNorm), torch.randn(2, 8)
    expected = run(block, x)
    assert run(amp.optimize(block), x).dtype == torch.bfloat16
    assert torch.equal(run(amp.optimize(block, float32="norm"), x), expected)


def test_a_second_call_reads_a_changed_setting():
    layer = amp.optimize(nn.TransformerEncoderLayer(8, 2, 8, norm_first=True))
    layer.norm_first = False
    assert gives_float32(layer.norm1) == (False, False)
    assert gives_float32(amp.optimize(layer).norm1) == (True, True)


def test_wrappers_hide_nothing():
    block = type("Own", (Block,), {"forward": post})(nn.LayerNorm)
    block.norm, block.norms = checkpoint_wrapper(block.norm), None
    amp.optimize(torch.compile(block, backend="eager"))
    assert gives_float32(block.norm) == (True, True)


def test_compiled_and_without_gradients_it_is_the_same():
    model, (x,) = torch_encoder(dropout=0.0)
    expected = run(model, x)
    optimised = lean(copy.deepcopy(model))
    output = run(torch.compile(optimised, fullgraph=True, backend="eager"), x)
    assert torch.equal(output, expected)
    assert torch.equal(gradients(optimised, output), gradients(model, expected))
    with torch.no_grad():
        assert torch.equal(run(optimised, x), expected)
