"""A norm's output may be the residual path, so it is narrowed only where a row says it is not."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from modelkit import amp
from modelkit.amp import _optimize
from tests.amp.architectures import image
from tests.amp.families import TRANSFORMERS, VISION_FAMILIES
from tests.amp.models import (
    assert_close_to_stock,
    assert_recompute_changes_no_bit,
    gradients,
    kept,
    run,
)
from tests.marks import mostly_slow
from tests.precision import errors, wake

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to optimise without recompute")
lean = functools.partial(amp.optimize, recompute=True)


class Gated(nn.Module):
    """A post-norm block whose sum has no `+`."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.layer = norm(32), nn.Linear(32, 32)
        self.register_buffer("gain", torch.tensor([0.05]))

    def forward(self, x):
        x = self.norm(x)
        return torch.addcmul(x, self.gain, self.layer(x))


def torch_encoder(*first, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 64, **options)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return nn.Sequential(*first, encoder), image(24, 32)


def torch_decoder(**options):
    layer = nn.TransformerDecoderLayer(32, 2, 64, **options)
    return nn.TransformerDecoder(layer, 4), image(24, 32) + image(24, 32)


def gated(norm):
    return nn.Sequential(*(Gated(norm) for _ in range(8))), image(24, 32)


POST_NORM = {
    "addcmul": lambda: gated(nn.LayerNorm),
    "addcmul, RMSNorm": lambda: gated(nn.RMSNorm),
    "torch's encoder": torch_encoder,
    "torch's encoder, on a half input": lambda: torch_encoder(nn.Linear(32, 32)),
    "torch's decoder": torch_decoder,
    **{kind: TRANSFORMERS[kind] for kind in ("albert", "electra", "swinv2")},
}
HALF_OUTPUT = {
    "torch's encoder": lambda: torch_encoder(norm_first=True),
    "torch's decoder": lambda: torch_decoder(norm_first=True),
}
FAMILIES = TRANSFORMERS | VISION_FAMILIES


def narrowing_every_norm(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_optimize, "half_outputs", lambda model, rules: set(rules))
        return amp.optimize(model)


@pytest.mark.parametrize("name", POST_NORM)
def test_the_residual_path_is_not_rounded(name, half):
    model, args = POST_NORM[name]()
    ours = assert_close_to_stock(wake(model), args, half, amp.optimize)
    assert ours[0] < 0.8 * errors(model, args, half, narrowing_every_norm)[0]


@pytest.mark.parametrize("name", HALF_OUTPUT)
def test_torchs_pre_norm_layers(name, half, device):
    model, args = HALF_OUTPUT[name]()
    model, args = wake(model).to(device), [arg.to(device) for arg in args]
    assert_close_to_stock(model, args, half, amp.optimize)
    norms = [m for m in amp.optimize(model).modules() if isinstance(m, nn.LayerNorm)]
    assert {run(norm, args[0], dtype=half).dtype for norm in norms} == {half}


@pytest.mark.parametrize(
    "name", mostly_slow(FAMILIES, "bert", "wav2vec2", "test_convnext", "test_efficientnet")
)
def test_error_is_close_to_stock_autocasts_and_recompute_changes_no_bit(name, half):
    model, args = FAMILIES[name]()
    assert_close_to_stock(wake(model), args, half, amp.optimize)
    assert_recompute_changes_no_bit(model, args, half)


def test_recompute_still_saves_in_a_post_norm_model():
    model, args = TRANSFORMERS["bert"]()
    assert kept(lean(model), *args) < 0.9 * kept(amp.restore(model), *args)


def is_narrowed(norm):
    return run(norm, torch.randn(2, 8)).dtype == torch.bfloat16


def test_a_row_does_not_speak_for_other_code_or_other_places():
    class Own(nn.TransformerEncoderLayer):
        def forward(self, x):
            return self.norm1(x + self.linear1(x))

    patched, shared = (nn.TransformerEncoderLayer(8, 2, 8, norm_first=True) for _ in range(2))
    patched.forward = lambda x: patched.norm1(x)
    model = nn.Sequential(Own(8, 2, 8, norm_first=True), patched, shared, shared.norm1)
    assert [is_narrowed(layer.norm1) for layer in amp.optimize(model)[:3]] == [False] * 3
    assert is_narrowed(shared.norm2)


def test_wrappers_hide_nothing():
    layer = nn.TransformerEncoderLayer(8, 2, 8, norm_first=True)
    layer.norm1 = checkpoint_wrapper(layer.norm1)
    amp.optimize(torch.compile(checkpoint_wrapper(layer), backend="eager"))
    assert is_narrowed(layer.norm1)


def test_compiled_and_without_gradients_it_is_the_same():
    model, (x,) = torch_encoder(dropout=0.0)
    expected = run(model, x)
    optimised = lean(copy.deepcopy(model))
    output = run(torch.compile(optimised, fullgraph=True, backend="eager"), x)
    assert torch.equal(output, expected)
    assert torch.equal(gradients(optimised, output), gradients(model, expected))
    with torch.no_grad():
        assert torch.equal(run(optimised, x), expected)
