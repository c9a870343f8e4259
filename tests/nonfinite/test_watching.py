import math
import re
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.attention_processor import AttnProcessor
from monai.data import MetaTensor
from monai.networks.blocks import SABlock
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules import module as module_globals
from torch.utils.checkpoint import checkpoint

import modelkit
from modelkit import amp
from modelkit.adapters import monai
from tests.amp.architectures import ARCHITECTURES, POST_NORM, TEXT
from tests.amp.models import Net, batch, gradients, run
from tests.marks import needs_newer_compile
from tests.precision import outputs_of, results, wake
from tests.replicas import run_replicated
from tests.samples import Out
from tests.wrapping import fsdp2

F16 = torch.float16
UPPER = torch.ones(4, 4, dtype=torch.bool).triu(1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, **extras):
        return self.function(x, **extras)


def watch(function, x, **extras):
    model = nn.ModuleDict({"part": Apply(function)})
    with amp.find_nonfinite(model), torch.autocast("cpu", F16):
        return model.part(x, **extras)


def message(function, x, **extras):
    with pytest.raises(FloatingPointError) as caught:
        watch(function, x, **extras)
    return str(caught.value)


def test_the_monai_attention_overflow_and_its_fixes():
    model = nn.Sequential(SABlock(64, 1, attention_dtype=torch.float32))
    x = torch.randn(1, 16, 64) * 300
    with pytest.raises(FloatingPointError) as caught, amp.find_nonfinite(model):
        run(model, x, dtype=F16)
    largest = model[0].qkv(x)[..., :128].abs().max().item()
    assert str(caught.value) == (
        "0 (SABlock): bmm in float16 made -inf and inf from finite inputs. The largest input "
        f"magnitude is {largest:.3g}. This is an overflow: float16 ends at 65504. Call "
        "modelkit.adapters.monai.optimize(model, float32=('0',)), or autocast to torch.bfloat16."
    )
    with amp.find_nonfinite(model):
        run(model, x, dtype=torch.bfloat16)
        run(amp.optimize(model, float32=("0",)), x, dtype=F16)
        run(monai.optimize(model), x, dtype=F16)


@pytest.mark.parametrize(
    ("function", "expected", "is_overflow"),
    [
        (lambda x: x.half() * 1e3, "mul in float16 made inf", True),
        (lambda x: x.half().mul_(-1e3), "mul_ in float16 made -inf", True),
        (lambda x: (x * 1e3).half(), "the cast to float16 made inf", True),
        (lambda x: x.half() / 1e-3, "div in float16 made inf", True),
        (lambda x: x.half() / 0, "div in float16 made inf", False),
        (lambda x: x.half().div_(0), "div_ in float16 made inf", False),
        (lambda x: (-x).half().sqrt(), "sqrt in float16 made NaN", False),
        (lambda x: (x - x).log() * 0, "log in float32 made -inf", False),
        (lambda x: x.bfloat16().exp(), "exp in bfloat16 made inf", False),
        (lambda x: torch.exp(x, out=torch.empty(2)), "exp in float32 made inf", False),
        (lambda x: torch._foreach_exp_([x * 0, x]), "_foreach_exp_ in float32 made inf", False),
        (lambda x: x.cfloat().exp(), "exp in complex64 made", False),
    ],
)
def test_the_first_op_is_named_and_the_fix_only_for_an_overflow(function, expected, is_overflow):
    text = message(lambda x: (function(x), x / 0), torch.tensor([1.0, 300.0]))
    assert text.startswith(f"part (Apply): {expected}")
    assert "from finite inputs. The largest input magnitude is" in text
    assert ("float32=('part',)" in text) == ("torch.bfloat16" in text) == is_overflow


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


def dirty(*shape):
    """Uninitialised memory, which in this mode is full of NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        return torch.empty(shape)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant_does_not_trip_it(name):
    assert dirty(1).isnan()
    x = torch.randn(4, 4)
    assert torch.equal(watch(MEANT[name], x), run(MEANT[name], x, dtype=F16))


def test_a_mask_and_an_unfilled_cache_from_outside():
    mask, cache = torch.zeros(4, 4).masked_fill(UPPER, -math.inf), dirty(8, 4)

    def attend(x, mask):
        cache.index_copy_(0, torch.arange(2), x[:2])
        cache[2:4] = x[2:]
        return (cache[:4] + mask).softmax(-1)

    assert watch(attend, torch.randn(4, 4), mask=mask).isfinite().all()


def test_overwriting_part_of_a_bad_input_does_not_excuse_the_rest():
    text = message(lambda x: x.index_put_((torch.tensor(0),), torch.tensor(0.0)) * 2, BAD.clone())
    assert "the input x already held NaN" in text


def test_a_mask_hides_no_fault():
    mask = torch.full((1, 4, 4), -math.inf).triu()
    text = message(lambda x, mask: (x + mask).softmax(-1), torch.ones(4, 4), mask=mask)
    assert (
        "softmax in float32 made NaN from inputs that held infinities from the input mask" in text
    )
    assert "a row that it hides entirely" in text
    text = message(
        lambda x, mask: torch.baddbmm(mask, x, x), torch.full((1, 4, 4), 300.0), mask=mask.triu(1)
    )
    assert "This is an overflow" in text
    assert "made -inf" in message(lambda x: x.half(), torch.tensor([-7e4]))


def test_a_log_of_zero_that_reaches_the_output():
    text = message(lambda x: Out(sample=-x.log().mean()), torch.tensor([0.0, 2.0]))
    assert text.startswith("part (Apply): log in float32 made -inf from finite inputs")
    assert torch._C._len_torch_dispatch_stack() == 0


def test_what_only_looked_like_a_mask():
    assert "This is an overflow" in message(lambda x: x.half() * -9999.0, torch.tensor([300.0]))


def test_a_loss_and_a_method_other_than_call():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x - 9))
    with amp.find_nonfinite(model):
        with pytest.raises(
            FloatingPointError, match="Outside any call of Sequential's modules: log"
        ):
            model.forward(torch.ones(2)).log()
        with pytest.raises(
            FloatingPointError, match="a tensor from outside the model already held"
        ):
            F.mse_loss(model(torch.ones(2)), BAD)


def test_the_advice_keeps_the_earlier_call_and_comes_to_an_end():
    model, args = ARCHITECTURES["MONAI DiffusionModelUNet 2D"]()
    monai.optimize(
        model, float32=nn.SiLU, recompute=True, upcast_attention=True, upcast_embeddings=True
    )
    for block in model.down_blocks[0].resnets:
        block.conv1.conv.weight.data *= 1e6
    calls = []
    for _ in range(12):
        try:
            with amp.find_nonfinite(model):
                run(model, *args, dtype=F16)
            break
        except FloatingPointError as error:
            calls.append(re.search(r"Call (.*), or autocast", str(error))[1])
            eval(calls[-1], {"modelkit": modelkit, "model": model, "nn": nn})
    assert calls[0] == (
        "modelkit.adapters.monai.optimize(model, float32=(nn.SiLU, "
        "'down_blocks.0.resnets.0.conv1.conv'), recompute=True, "
        "upcast_attention=True, upcast_embeddings=True)"
    )
    assert len(calls) == 2


BAD = torch.tensor([1, math.nan])


@pytest.mark.parametrize(
    ("x", "extras", "pick", "name"),
    [
        (BAD, {}, lambda x: x, "x"),
        ({"a": [1, BAD]}, {}, lambda x: x["a"][1][1:], "x['a'][1]"),
        (Out(sample=BAD), {}, lambda x: x.sample, "x['sample']"),
        (None, {"context": {"text": BAD}}, lambda x, context: context["text"], "context['text']"),
        (MetaTensor(BAD), {}, lambda x: x, "x"),
    ],
    ids=["tensor", "nested", "output", "keyword", "subclass"],
)
def test_an_input_that_was_already_bad(x, extras, pick, name):
    text = message(lambda x, **extras: pick(x, **extras) * 2, x, **extras)
    assert text.startswith(f"part (Apply): the input {name} already held NaN when mul read it")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_was_already_bad(value):
    model = Net()
    model.blocks[1].conv.weight.data[0, 0] = value
    with (
        pytest.raises(FloatingPointError, match=r"the weight blocks\.1\.conv\.weight already held"),
        amp.find_nonfinite(model),
    ):
        run(model)


def test_a_buffer_and_a_closure_that_were_already_bad():
    model = nn.BatchNorm1d(2).eval()
    model.running_mean[0] = math.nan
    with pytest.raises(FloatingPointError, match="buffer running_mean"), amp.find_nonfinite(model):
        model(torch.ones(2, 2))
    assert "a tensor from outside the model" in message(lambda x: x.add_(BAD), torch.ones(2))


HEALTHY = {**ARCHITECTURES, **POST_NORM}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_run_as_they_do_unwatched(name):
    model, args = HEALTHY[name]()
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


@needs_newer_compile
def test_a_higher_order_op_is_taken_as_a_whole():
    def choose(x):
        return torch.cond(x.sum() > 0, torch.exp, torch.cos, (x,))

    assert watch(choose, torch.ones(2)).isfinite().all()
    assert "cond in float32 made inf" in message(choose, torch.full((2,), 1e3))
    assert amp.audit(Apply(choose), torch.ones(2)).upcasts == []


def test_a_compiled_model_still_compiles_afterwards():
    graphs = []
    model = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph)
    amp.audit(nn.Sequential(model), batch())
    with amp.find_nonfinite(model):
        model(batch())
    assert not graphs
    model(batch())
    assert len(graphs) == 1


@pytest.mark.usefixtures("process_group")
def test_the_tensors_inside_a_subclass_are_watched():
    x = distribute_tensor(torch.tensor([1e3]), init_device_mesh("cpu", (1,)))
    assert "exp in float32 made inf" in message(torch.exp, x)


def overflows(model, call):
    with pytest.raises(FloatingPointError, match=r"stem \(Conv2d\)"), amp.find_nonfinite(model):
        run(call, batch() * 1e6, dtype=F16)


def test_wrappers(wrap):
    model = wrap(Net())
    with amp.find_nonfinite(model):
        run(model, dtype=F16).float().mean().backward()
    overflows(model, model)


@pytest.mark.usefixtures("process_group")
def test_fsdp2():
    model = Net()
    for unit in *model.blocks, model:
        fsdp2(unit)
    with amp.find_nonfinite(model):
        run(model, dtype=F16).float().mean().backward()
    overflows(model, model)


def test_replicas(replica_device):
    def replicated(x):
        with torch.autocast(replica_device.type, F16):
            run_replicated(model, x.to(replica_device), device=replica_device)

    model = Net().to(replica_device)
    overflows(model, replicated)


def test_other_threads_are_watched_and_what_has_no_gradient_is_not():
    def work():
        with pytest.raises(FloatingPointError, match="turn autocast off around this op") as caught:
            run(model, torch.full((2,), 1e6), dtype=F16)
        errors.append(caught.value)

    model, errors = nn.Linear(2, 2), []
    with amp.find_nonfinite(model):
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        assert nn.ReLU()(BAD).isnan().any()
    assert len(errors) == 1


@pytest.mark.parametrize("error", [FloatingPointError, KeyError, KeyboardInterrupt])
def test_it_always_comes_off(error):
    def fail(x):
        x / (error is not FloatingPointError)
        raise error

    with pytest.raises(error):
        watch(fail, torch.ones(1))
    assert not module_globals._global_forward_hooks
    assert not module_globals._global_forward_pre_hooks
    assert torch._C._len_torch_dispatch_stack() == 0
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        amp.find_nonfinite(fail)


def test_an_op_without_tensor_inputs_has_no_magnitude():
    text = message(lambda x: x + torch.logspace(0, 6, 2, dtype=F16), torch.ones(2))
    assert "logspace in float16 made inf" in text
    assert "magnitude" not in text


def test_the_culprit_is_named_past_a_missing_bias_and_a_healthy_list():
    model = nn.ModuleDict({"first": nn.Linear(2, 2, bias=False)})
    model.part = Apply(lambda x, healthy, broken: x + broken)
    x, broken = torch.ones(2), torch.full((2,), math.nan)
    expected = pytest.raises(FloatingPointError, match="the input broken already held NaN")
    with expected, amp.find_nonfinite(model):
        model.part(x, healthy=[x.clone()], broken=broken)
