"""Code whose results are finite neither raises nor warns, and gives what it gives unwatched."""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.attention_processor import AttnProcessor
from monai import losses
from monai.metrics import DiceMetric, MeanIoU
from monai.networks.blocks import SABlock
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.checkpoint import checkpoint

import modelkit
from modelkit import amp
from tests.amp.architectures import ARCHITECTURES, TEXT
from tests.amp.models import Net, batch, gradients, kept, run
from tests.audit.models import slow
from tests.nonfinite.helpers import BAD, F16, UPPER, Apply, dirty, failure, watch
from tests.precision import Meter, autocast, outputs_of, results, wake

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MEANT = {
    "masked_fill": lambda x: x.masked_fill(UPPER, -math.inf).softmax(-1),
    "in place": lambda x: x.clone().masked_fill_(UPPER, -math.inf).log_softmax(-1).exp(),
    "assignment": lambda x: (y := x.clone(), y.__setitem__(UPPER, -math.inf), y.softmax(-1))[2],
    "where": lambda x: torch.where(UPPER, -math.inf, x).softmax(-1),
    "added": lambda x: (x + torch.full((4, 4), -math.inf).triu(1)).half().softmax(-1),
    "constant": lambda x: (x + torch.tensor([0, 0, 0, -math.inf])).softmax(-1),
    "lowest, cast": lambda x: torch.baddbmm(
        (UPPER * torch.finfo().min)[None], x[None], x[None]
    ).softmax(-1),
    "lowest, added": lambda x: ((x - 100).half() + UPPER.half() * torch.finfo(F16).min).softmax(-1),
    "log of a mask": lambda x: (x + (~UPPER).float().log()).softmax(-1),
    "-1e9": lambda x: (x + UPPER * -1e9).half().softmax(-1),
    "for a minimum": lambda x: x.masked_fill(UPPER, math.inf).neg().amax(-1),
    "NaN for a mean": lambda x: (x.masked_fill(UPPER, math.nan) * 2).nanmean(-1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, ~UPPER),
    "empty": lambda x: torch.baddbmm(dirty(1, 4, 4), x[None], x[None], beta=0),
    "partly filled": lambda x: dirty(8, 4).index_copy_(0, torch.arange(4), x)[:4],
    "others": lambda x: (
        (x.to_sparse() * 2).to_dense() + x[:0].sum() + x.to(torch.float8_e5m2).float()
    ),
}


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant_does_not_trip_it(name, mode):
    assert dirty(1).isnan()
    x = torch.randn(4, 4)
    with mode():
        assert torch.equal(watch(MEANT[name], x), run(MEANT[name], x, dtype=F16))


IGNORING = {
    "addmm": lambda c, x: torch.addmm(c, x, x, beta=0),
    "addmm_": lambda c, x: c.half().addmm_(x.half(), x.half(), beta=0),
    "baddbmm": lambda c, x: torch.baddbmm(c[None], x[None], x[None], beta=0),
    "addbmm": lambda c, x: torch.addbmm(c, x[None], x[None], beta=0),
    "addmv": lambda c, x: torch.addmv(c[0].half(), x.half(), x[0].half(), beta=0),
    "addr": lambda c, x: torch.addr(c.half(), x[0].half(), x[0].half(), beta=0),
    "after a copy": lambda c, x: torch.addmm(c.half().clone(), x, x, beta=0),
    "zeros_like": lambda c, x: torch.zeros_like(c.half()) + x,
    "new_ones": lambda c, x: c.half().new_ones(4) + x,
    "copy_": lambda c, x: c.half().copy_(x),
    "fill_": lambda c, x: c.half().fill_(1),
    "out": lambda c, x: torch.neg(x.half(), out=c.half()),
    "where": lambda c, x: torch.where(UPPER | True, x.half(), c.half()),
}


@pytest.mark.parametrize("name", IGNORING)
def test_an_overflow_in_an_operand_that_is_ignored(name, mode):
    function, x = functools.partial(IGNORING[name], torch.full((4, 4), 1e9)), torch.randn(4, 4)
    with mode():
        assert torch.equal(watch(function, x), run(function, x, dtype=F16))


def test_an_overflow_that_one_op_ignores_and_another_uses():
    def forward(x):
        large = (x * 1e9).half()
        return torch.addmm(large, x, x, beta=0) / large

    with pytest.warns(RuntimeWarning, match="the cast to float16 made inf"):
        watch(forward, torch.ones(4, 4))


def test_a_mask_and_an_unfilled_cache_from_outside():
    mask, cache = torch.zeros(4, 4).masked_fill(UPPER, -math.inf), dirty(8, 4)

    def attend(x, mask):
        cache.index_copy_(0, torch.arange(2), x[:2])
        cache[2:4] = x[2:]
        return (cache[:4] + mask).softmax(-1)

    assert watch(attend, torch.randn(4, 4), mask=mask).isfinite().all()


@pytest.mark.parametrize("name", [slow(n) if i % 6 else n for i, n in enumerate(ARCHITECTURES)])
def test_healthy_models_run_as_they_do_unwatched(name):
    model, args = ARCHITECTURES[name]()
    expected = results(wake(model), args, F16)
    with amp.find_nonfinite(model):
        torch.testing.assert_close(results(model, args, F16), expected, atol=0, rtol=0)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["Bert", "Llama", "GPT2", "T5"])
def test_padded_batches_of_transformers(kind, attention):
    options = {"d_ff": 8, "d_kv": 8} if kind == "T5" else {"intermediate_size": 8}
    config = getattr(transformers, f"{kind}Config")(**TEXT, **options)
    config._attn_implementation = attention
    model = getattr(transformers, "T5EncoderModel" if kind == "T5" else f"{kind}Model")(config)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    with amp.find_nonfinite(model), torch.autocast("cpu", F16):
        assert model(mask + 5, attention_mask=mask)[0].isfinite().all()


def test_diffusers_unfused_attention_on_an_optimised_model():
    model, args = ARCHITECTURES["diffusers UNet2DConditionModel"]()
    amp.optimize(model, recompute=True).set_attn_processor(AttnProcessor())
    with amp.find_nonfinite(model), torch.autocast("cpu", F16):
        output = model(*args, encoder_attention_mask=torch.tensor([[1, 1, 0]] * 2))
    assert gradients(model, outputs_of(output)[0]).isfinite().all()


def test_a_scaled_step_that_overflows_in_backward_is_not_a_fault():
    model = Net()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    with amp.find_nonfinite(model):
        with torch.autocast("cpu", F16):
            loss = checkpoint(model, batch(), use_reentrant=False).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() == 2.0**39


def policy(logits):
    return Categorical(logits=logits.masked_fill(UPPER, -math.inf))


def ctc(logits):
    """The second target is longer than its input, so its loss is infinite."""
    scores = logits[:, None].expand(4, 2, 4).log_softmax(-1)
    return F.ctc_loss(scores, torch.ones(2, 3).long(), (4, 2), (1, 3), zero_infinity=True)


def absent_class(loss):
    labels = torch.tensor([[[0, 1, 1, 0]]])
    return lambda logits: loss(to_onehot_y=True, softmax=True)(logits[None], labels)


def healed(logits):
    """Keeps each non-finite step alive."""
    ratio = logits.sum(0) / UPPER.sum(0)
    empty = logits[:0].mean()
    healed.kept = ratio, empty
    total = torch.where(ratio.isfinite(), ratio, 0).sum()
    return total + torch.where(empty.isfinite(), empty, 0)


LOSSES = {
    "CTC": ctc,
    "KL": lambda logits: kl_divergence(policy(logits), policy(logits * 2)).mean(),
    "entropy": lambda logits: policy(logits).entropy().mean(),
    "log_prob": lambda logits: -policy(logits).log_prob(torch.zeros(4).long()).mean(),
    "cross entropy": lambda logits: F.cross_entropy(policy(logits).logits, torch.zeros(4).long()),
    "generalised Dice": absent_class(losses.GeneralizedDiceLoss),
    "generalised Dice and focal": absent_class(losses.GeneralizedDiceFocalLoss),
    "Dice and cross entropy": absent_class(losses.DiceCELoss),
    "Tversky": absent_class(losses.TverskyLoss),
    "KL to zeros": lambda logits: F.kl_div(logits.log_softmax(-1), torch.eye(4), reduction="sum"),
    "saturated BCE": lambda logits: F.binary_cross_entropy((logits * 1e4).sigmoid(), torch.eye(4)),
    "nanmean": lambda logits: (logits - torch.eye(4) / torch.eye(4)).abs().nanmean(),
    "sliced": lambda logits: (logits.sum(0) / UPPER.sum(0))[1:].mean(),
    "where": healed,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_losses_that_pass_through_infinity(name, is_inside, mode):
    def step():
        with mode():
            loss = model(x) if is_inside else LOSSES[name](model(x))
            if loss.requires_grad:
                torch.autograd.grad(loss, model[0].weight, retain_graph=True)
            return loss.item(), loss

    model = nn.Sequential(nn.Linear(4, 4), *[Apply(LOSSES[name])] * is_inside)
    x = torch.randn(4, 4)
    expected, _ = step()
    with amp.find_nonfinite(model):
        value, _kept = step()
    assert value == expected
    assert math.isfinite(value)


OUTPUTS = {
    "logits": lambda x: x.masked_fill(UPPER, -math.inf).log_softmax(-1),
    "a distribution": policy,
    "the log of a mask": lambda x: x + (~UPPER).float().log(),
    "distances": lambda x: torch.where(UPPER, math.inf, x).clone(),
    "padding": lambda x: F.pad(x, (0, 1), value=math.nan),
    "the caller's own": lambda x: {"x": x * 2, "labels": BAD},
    "an empty cache": lambda x: dirty(8, 4).index_copy_(0, torch.arange(4), x),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_may_hold_a_mask(name, mode):
    with mode():
        output = watch(OUTPUTS[name], torch.randn(4, 4))
    assert not all(tensor.isfinite().all() for _, tensor in modelkit.named_tensors(output))


@pytest.mark.parametrize("metric", [DiceMetric, MeanIoU])
def test_a_metric_that_marks_absent_classes_with_nan(metric):
    model, metric = nn.Conv2d(1, 3, 1), metric()
    labels = F.one_hot(torch.randint(2, (2, 4, 4)), 3).movedim(-1, 1)
    with amp.find_nonfinite(model), torch.no_grad():
        scores = metric(model(torch.randn(2, 1, 4, 4)) > 0, labels)
        assert math.isfinite(metric.aggregate().item())
    assert scores[:, 2].isnan().all()


def test_buffers_that_are_meant_to_be_infinite():
    def forward(x):
        model.part.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
        model.part.register_buffer("cache", dirty(4))
        model.part.scale.copy_(1 / UPPER.sum(0)).nan_to_num_(posinf=0)
        return (model.observer(x) + model.part.mask).softmax(-1)

    model = nn.ModuleDict({"part": Apply(forward), "lazy": nn.LazyBatchNorm1d()})
    model.part.register_buffer("scale", torch.ones(4))
    model.observer, model.unused = (torch.ao.quantization.MinMaxObserver() for _ in range(2))
    with amp.find_nonfinite(model):
        model.lazy(model.part(torch.randn(4, 4)))
    assert model.part.scale[:3].tolist() == [0, 1, 0.5]
    assert model.unused.min_val == math.inf


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_gradients_that_overflow_are_clipped_logged_and_skipped(options):
    model = nn.Linear(2, 2)
    optimiser = torch.optim.Adam(model.parameters(), weight_decay=0.1, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    with amp.find_nonfinite(model):
        scaler.scale(run(model, torch.ones(2), dtype=F16).float().sum()).backward()
        scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        scaler.step(optimiser)
    assert not math.isfinite(norm)
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [*ARCHITECTURES][::5])
@pytest.mark.usefixtures("cpu_rules")
def test_validation_gives_the_same_results(name, mode):
    model, args = ARCHITECTURES[name]()
    wake(model).eval()
    with mode(), autocast(torch.bfloat16):
        expected = model(*args)
        with amp.find_nonfinite(model):
            torch.testing.assert_close(model(*args), expected, atol=0, rtol=0)


@pytest.mark.usefixtures("cpu_rules")
def test_monais_float32_attention(mode):
    model, x = SABlock(8, 2, attention_dtype=torch.float32), torch.randn(1, 4, 8)
    with mode():
        expected = run(model, x, dtype=F16)
        with amp.find_nonfinite(model):
            assert torch.equal(run(model, x, dtype=F16), expected)


@torch.library.custom_op("modelkit_tests::square_matrix", mutates_args=())
def square_matrix(x: torch.Tensor) -> torch.Tensor:
    return x @ x


CALLERS = {
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "bilinear": lambda x: F.bilinear(x, x, x.expand(4, 4, 4)),
    "a float32 op": lambda x: torch.cdist(x.repeat(8, 1), x.repeat(8, 1) + 1),
    "a custom op": square_matrix,
    "conjugation": lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
    "views": lambda x: [part.add_(1) for part in x.clone().chunk(2)],
}


@pytest.mark.parametrize("name", CALLERS)
def test_ops_that_call_other_ops(name, mode):
    x = torch.randn(4, 4)
    with mode():
        expected = run(CALLERS[name], x, dtype=F16)
        torch.testing.assert_close(watch(CALLERS[name], x), expected, atol=0, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_fast_path_of_torchs_encoder(dtype, mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(4, 4, 8)
    padding = UPPER if dtype == torch.float32 else None
    with mode(), autocast(dtype):
        expected = model(x, src_key_padding_mask=padding)
        with amp.find_nonfinite(model):
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)


PREPARED = {
    "cast": (lambda model: amp.cast(model, F16, float32="blocks.0"), F16, torch.float32),
    "recompute": (lambda model: amp.optimize(model, recompute=True), torch.float32, F16),
    "float32": (lambda model: amp.optimize(model, float32="blocks.0"), torch.float32, F16),
}


@pytest.mark.parametrize("name", PREPARED)
def test_a_model_from_cast_or_optimize(name, mode):
    def step():
        with mode():
            output = run(model, batch().to(input_dtype), dtype=autocast_dtype)
            return output, gradients(model, output) if output.requires_grad else None

    prepare, input_dtype, autocast_dtype = PREPARED[name]
    model = prepare(Net())
    expected = step()
    with amp.find_nonfinite(model):
        torch.testing.assert_close(step(), expected, atol=0, rtol=0)
    model.blocks[1].conv.weight.data.fill_(3e4)
    assert re.match(r"blocks.1.conv \(Conv2d\): .* float16 made", failure(model, step))


def test_watching_leaves_recompute_its_saving():
    model = amp.optimize(Net(), recompute=True)
    x = batch(16)
    with Meter() as meter, amp.find_nonfinite(model):
        output = run(model, x)
    assert output.requires_grad
    assert meter.held() == kept(model) < 0.8 * kept(amp.optimize(model))


def test_generation():
    config = transformers.LlamaConfig(intermediate_size=8, **TEXT)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    options = {"do_sample": True, "top_k": 5, "top_p": 0.9, "min_new_tokens": 3, "max_length": 6}
    torch.manual_seed(0)
    expected = model.generate(ids, **options)
    torch.manual_seed(0)
    with amp.find_nonfinite(model):
        assert torch.equal(model.generate(ids, **options), expected)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacfwd, torch.func.jacrev])
def test_function_transforms(transform):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    expected = transform(model)(x)
    with amp.find_nonfinite(model):
        assert torch.equal(transform(model)(x), expected)
