"""Each fix that a message suggests is followed to the letter, and gives the right values."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from monai import losses
from monai.networks.blocks import SABlock
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import modelkit
from modelkit import amp
from modelkit.adapters import monai
from modelkit.amp._debug.calls import repeated_call
from tests.amp.architectures import ARCHITECTURES
from tests.amp.models import run
from tests.nonfinite.helpers import BAD, F16, UPPER, Apply, failure, message, watch
from tests.precision import distance, wake
from tests.releases.test_promises import stored

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BF16 = torch.bfloat16


def advised_call(text):
    return re.search(r"Call (modelkit\..*\))( before|, or|\.\n)", text)[1]


def follow(text, model):
    eval(advised_call(text), {"modelkit": modelkit, "model": model, "torch": torch})


def assert_right(model, x, expected, dtype=torch.float32, tolerance=0.02):
    """Watched, and under autocast to `dtype`, the model gives about what is expected."""
    with amp.find_nonfinite(model):
        assert distance(run(model, x, dtype=dtype), expected) < tolerance


def test_the_monai_attention_overflow():
    model = nn.Sequential(SABlock(64, 1, attention_dtype=torch.float32))
    x = torch.randn(1, 16, 64) * 300
    expected = model(x)
    text = failure(model, lambda: run(model, x, dtype=F16))
    largest = model[0].qkv(x)[..., :128].abs().max().item()
    assert text.splitlines()[0] == (
        "0 (SABlock): bmm in float16 made -inf and inf from finite inputs. The largest input "
        f"magnitude is {largest:.3g}. This is an overflow: float16 ends at 65504. Call "
        "modelkit.adapters.monai.optimize(model, float32=('0',)), or autocast to torch.bfloat16."
    )
    assert_right(model, x, expected, BF16, tolerance=0.4)
    follow(text, model)
    assert_right(model, x, expected, F16, tolerance=1e-6)


def large():
    return nn.Sequential(nn.Linear(8, 8), Apply(lambda y: y * 1e6), nn.LayerNorm(8))


def then(function):
    return lambda: nn.Sequential(nn.Linear(8, 8), Apply(function))


def two_modules():
    """The zero is made in one module, and divides in the next."""
    pair = nn.Sequential(Apply(lambda y: y.relu() + 1e-8), Apply(lambda y: y / y))
    return nn.Sequential(nn.Linear(8, 8), pair)


# The model, what its error says, and whether bfloat16 is a cure.
FAULTS = {
    "overflow": (large, "This is an overflow", True),
    "epsilon": (then(lambda y: y.relu() / (y.relu() + 1e-8)), "add lost a value", True),
    "in place": (then(lambda y: y.relu().div_(y.relu() + 1e-8)), "add lost a value", True),
    "clamp": (then(lambda y: y.relu().clamp_(min=1e-9).log()), "clamp_ lost a value", True),
    "normalize": (then(lambda y: F.normalize(y * UPPER[:, :1] * 0, dim=1) + y), "lost a", True),
    "underflow": (then(lambda y: (y * 20).sigmoid().log()), "sigmoid lost a value", True),
    "digits": (then(lambda y: (1 - (y.tanh() + 10).sigmoid()).log()), "sigmoid lost", False),
    "two modules": (two_modules, "add lost a value", True),
}


@pytest.mark.parametrize("name", FAULTS)
def test_under_autocast(name, mode):
    build, diagnosis, bfloat16_helps = FAULTS[name]
    model, x = build(), torch.randn(4, 8)
    with mode():
        expected = model(x)
        text = failure(model, lambda: run(model, x, dtype=F16))
        assert diagnosis in text
        assert advised_call(text) == "modelkit.amp.optimize(model, float32=('1',))"
        assert ("or autocast to torch.bfloat16." in text) == bfloat16_helps
        if bfloat16_helps:
            assert_right(model, x, expected, BF16)
        else:
            assert "in bfloat16 that float32 keeps" in failure(model, lambda: run(model, x))
        follow(text, model)
        assert_right(model, x, expected, F16)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("make_half", [nn.Module.half, lambda model: amp.cast(model, F16)])
def test_with_half_weights(name, make_half, mode):
    build, _, bfloat16_helps = FAULTS[name]
    original, x = build(), torch.randn(4, 8)
    model = make_half(copy.deepcopy(original))
    with mode():
        text = failure(model, lambda: model(x.half()))
    assert advised_call(text) == "modelkit.amp.cast(model, torch.float16, float32=('1',))"
    assert ("or use torch.bfloat16 in place of torch.float16." in text) == bfloat16_helps
    follow(text, model)
    with mode():
        assert_right(model, x.half(), original(x))
        if bfloat16_helps:
            assert_right(copy.deepcopy(original).to(BF16), x.to(BF16), original(x))


def test_running_statistics():
    original, x = nn.Sequential(nn.BatchNorm1d(2)), torch.randn(16, 2) * 3e3
    model = copy.deepcopy(original).half()
    text = failure(model, lambda: model(x.half()))
    assert "This is an overflow" in text
    follow(text, model)
    assert_right(model, x.half(), original(x))
    assert distance(model[0].running_var, original[0].running_var) < 1e-3
    assert_right(model.eval(), x.half(), original.eval()(x))


def test_the_cast_call_repeats_what_was_kept_and_leaves_optimize_in_force():
    original = nn.Sequential(*large(), *large(), nn.PReLU())
    x = torch.randn(4, 8)
    model = amp.cast(copy.deepcopy(original), F16, float32=("1", "6.weight"))
    amp.optimize(model, recompute=True)
    text = failure(model, lambda: model(x.half()))
    assert advised_call(text).endswith("('1', '6.weight', type(model.get_submodule('4'))))")
    follow(text, model)
    assert "recompute=True" in str(repeated_call(model))
    assert_right(model, x.half(), original(x))
    # In a script, the call takes the place of the earlier one.
    follow(text, fresh := copy.deepcopy(original))
    assert_right(fresh, x.half(), original(x))


def test_a_half_part_of_a_float32_model():
    class Pipeline(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = large(), nn.Linear(8, 8)

        def forward(self, x):
            return self.head(self.frozen(x.to(modelkit.module_dtype(self.frozen))).float())

    model, x = Pipeline(), torch.randn(4, 8)
    expected = model(x)
    model.frozen.half()
    follow(failure(model, lambda: model(x)), model)
    assert model.head.weight.dtype == torch.float32
    assert_right(model, x, expected)


@pytest.mark.usefixtures("process_group")
def test_a_half_model_that_is_distributed():
    original, x = large(), torch.randn(4, 8)
    model = copy.deepcopy(original).half()
    wrapped = DistributedDataParallel(copy.deepcopy(model))
    text = failure(wrapped, lambda: wrapped(x.half()))
    assert "float32=('1',)) before the model is distributed or offloaded" in text
    follow(text, model)
    assert_right(DistributedDataParallel(model), x.half(), original(x))


@pytest.mark.usefixtures("process_group")
def test_a_mixed_precision_policy():
    def sharded(dtype):
        return fully_shard(copy.deepcopy(original), mp_policy=MixedPrecisionPolicy(dtype))

    original, x = large(), torch.randn(4, 8)
    model = sharded(F16)
    assert "65504. Use torch.bfloat16 in the mixed-precision policy.\n" in failure(
        model, lambda: model(x)
    )
    assert_right(sharded(BF16), x, original(x))


@pytest.mark.parametrize("bias", [3, -9], ids=["both sums overflow", "only the target's does"])
def test_a_loss(bias, mode):
    model, dice = nn.Conv3d(1, 1, 1), losses.DiceLoss(sigmoid=True)
    image = torch.ones(1, 1, 48, 48, 48)
    nn.init.constant_(model.bias, bias)
    with mode():
        expected, output = dice(model(image), image), run(model, image, dtype=F16)
        # With the target's sum alone infinite, the loss is a finite 1, and wrong.
        problem = FloatingPointError if dice(output, image.half()).isnan() else RuntimeWarning
        assert (problem is RuntimeWarning) == (bias < 0)
        with pytest.raises(problem) as caught, amp.find_nonfinite(model):
            dice(run(model, image, dtype=F16), image.half())
        assert "sum in float16 made inf" in str(caught.value)
        assert "call .float() on the output and the target, and turn autocast off" in str(
            caught.value
        )
        with amp.find_nonfinite(model):
            loss = dice(run(model, image, dtype=F16).float(), image.half().float())
    assert distance(1 - loss, 1 - expected) < 0.01


def test_rounding_in_the_model_that_spoils_the_loss():
    model, x = then(lambda y: (y * 20).sigmoid())(), torch.randn(4, 8)
    expected = model(x).log().mean()
    follow(failure(model, lambda: run(model, x, dtype=F16).log().mean()), model)
    with amp.find_nonfinite(model):
        assert distance(run(model, x, dtype=F16).log().mean(), expected) < 0.01


def test_an_op_of_the_model_itself():
    class Scores(nn.Linear):
        is_fixed = False

        def forward(self, x):
            y = super().forward(x)
            if not self.is_fixed:
                return y @ y.T
            with torch.autocast("cpu", enabled=False):
                return y.float() @ y.T.float()

    model, x = Scores(8, 8), torch.randn(4, 8) * 1e3
    expected = model(x)
    text = failure(model, lambda: run(model, x, dtype=F16))
    assert "Give that op .float() inputs with autocast off, or autocast to torch.bfloat16." in text
    assert_right(model, x, expected, BF16)
    model.is_fixed = True
    assert_right(model, x, expected, F16)


def test_half_inputs_without_autocast():
    def share(y):
        return y / (y + 1e-8)

    x = torch.tensor([0.0, 3])
    weightless, root = nn.Sequential(Apply(share)), Apply(share)
    follow(failure(weightless, lambda: weightless(x.half())), weightless)
    assert_right(weightless, x.half(), share(x))
    text = failure(root, lambda: root(x.half()))
    assert "add lost a value" in text
    assert "Give that op .float() inputs with autocast off, or use torch.bfloat16 in place" in text
    assert_right(root, x.to(BF16), share(x))
    assert_right(Apply(lambda y: y / (y.float() + 1e-8)), x.half(), share(x))


def test_a_module_that_casts_to_half_itself():
    model, x = then(lambda y: y.half() * 1e6)(), torch.randn(4, 8)
    expected = model[0](x) * 1e6
    follow(failure(model, lambda: run(model, x, dtype=F16)), model)
    text = failure(model, lambda: run(model, x, dtype=F16))
    assert "The module runs in float32 already, so remove its own cast to torch.float16." in text
    model[1].function = lambda y: y * 1e6
    assert_right(model, x, expected, F16)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_covered_by_its_caller():
    inner = nn.Linear(8, 8)
    model, x = nn.Sequential(nn.Sequential(torch.jit.script(inner))), torch.randn(4, 8) * 1e6
    text = failure(model, lambda: run(model, x, dtype=F16))
    assert text.startswith("0.0 (RecursiveScriptModule)")
    follow(text, model)
    assert_right(model, x, inner(x), F16)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_stored_model_gets_no_call_that_would_lose_its_options(version):
    model, (x,), *_ = stored(version)["models"]["core"]
    expected = model.extend([nn.Conv2d(4, 4, 1), Apply(lambda y: y * 1e6)])(x)
    text = failure(model, lambda: run(model, x, dtype=F16))
    assert "Give that op .float() inputs with autocast off, or autocast" in text
    model[-1].function = lambda y: y.float() * 1e6
    assert_right(model, x, expected, F16)


def test_the_warning_has_a_fix_too():
    model = then(lambda y: y * (y * y).mean(-1, keepdim=True).rsqrt())()
    x = torch.randn(4, 8) * 1e3
    with pytest.warns(RuntimeWarning) as caught, amp.find_nonfinite(model):
        assert not run(model, x, dtype=F16).any()
    follow(str(caught[0].message), model)
    assert_right(model, x, model(x), F16)


def test_a_mask_that_reaches_the_loss_or_hides_a_row():
    x = torch.randn(4, 4)

    def scores(x, mask=UPPER):
        return x.masked_fill(mask, -torch.inf).log_softmax(-1)

    assert "leave the masked entries out" in message(lambda x: -scores(x).mean(), x)
    rows = [x[row, : row + 1].log_softmax(-1) for row in range(4)]
    assert distance(watch(lambda x: -scores(x)[~UPPER].mean(), x), -torch.cat(rows).mean()) < 1e-6
    text = message(lambda x: scores(x, ~UPPER), x)
    assert (
        "log_softmax in float32 made NaN from inputs that held -inf. That came from maske" in text
    )
    assert "a row that it hides entirely" in text


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().sqrt(),
        lambda x: (x * 0).half() / (x * 0).half(),
        lambda x: x.half().relu().log(),
        lambda x: (x * -1e3).exp(),
        lambda x: x * BAD,
    ],
)
def test_no_fix_is_suggested_where_float32_fails_too(function):
    text = message(function, torch.tensor([-1.0, 2]))
    assert not re.search(r"Call |bfloat16|\.float\(\)", text)


def test_bfloat16_is_not_suggested_for_the_lowest_float32():
    text = message(lambda x: x.half().softmax(-1), torch.full((2,), torch.finfo().min))
    assert "float32=('part',)" in text
    assert "bfloat16" not in text


def test_the_advice_keeps_the_earlier_call_and_comes_to_an_end():
    model, args = ARCHITECTURES["MONAI DiffusionModelUNet 2D"]()
    monai.optimize(
        wake(model),
        float32="*.nonlinearity",
        recompute=True,
        upcast_attention=True,
        upcast_embeddings=True,
    )
    for block in model.down_blocks[0].resnets:
        block.conv1.conv.weight.data *= 1e6
    calls = []
    for _ in range(2):
        text = failure(model, lambda: run(model, *args, dtype=F16))
        calls.append(advised_call(text))
        follow(text, model)
    assert calls[0].startswith(
        "modelkit.adapters.monai.optimize(model, float32=('down_blocks.*.resnets.*.nonlinearity', "
    )
    assert calls[0].endswith(
        "'down_blocks.0.resnets.0.conv1.conv'), recompute=True, "
        "upcast_attention=True, upcast_embeddings=True)"
    )
    with amp.find_nonfinite(model):
        assert distance(run(model, *args, dtype=F16), model(*args)) < 0.02
