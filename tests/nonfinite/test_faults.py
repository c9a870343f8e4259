"""Each fault raises, and the error names where the value came from."""

import copy
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai import losses
from monai.data import MetaTensor
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from tests.amp.models import Net, run
from tests.nonfinite.helpers import BAD, F16, UPPER, Apply, dirty, failure, message, watch
from tests.samples import Out


@pytest.mark.parametrize(
    ("function", "expected", "is_overflow"),
    [
        (lambda x: x.half() * 1e3, "mul in float16 made inf", True),
        (lambda x: x.half().mul_(-1e3), "mul_ in float16 made -inf", True),
        (lambda x: (x * 1e3).half(), "the cast to float16 made inf", True),
        (lambda x: x.half() / 1e-3, "div in float16 made inf", True),
        (lambda x: x.half() / 0, "div in float16 made inf", False),
        (lambda x: x.half().div_(0), "div_ in float16 made inf", False),
        (lambda x: x.half().div_(1e-3), "div_ in float16 made inf", True),
        (lambda x: (-x).half().sqrt(), "sqrt in float16 made NaN", False),
        (lambda x: (x - x).log() * 0, "log in float32 made -inf", False),
        (lambda x: x.bfloat16().exp(), "exp in bfloat16 made inf", False),
        (lambda x: torch.exp(x, out=torch.empty(2)), "exp in float32 made inf", False),
        (lambda x: torch._foreach_exp_([x * 0, x]), "foreach_exp_ in float32 made inf", False),
        (lambda x: x.cfloat().exp(), "exp in complex64 made", False),
    ],
)
def test_the_op_is_named_and_a_fix_only_for_an_overflow_of_float16(function, expected, is_overflow):
    text = message(lambda x: (function(x), x / 0), torch.tensor([1.0, 300.0]))
    assert text.startswith(f"part (Apply): {expected}")
    assert "from finite inputs. The largest input magnitude is" in text
    assert ("float32=('part',)" in text) == ("torch.bfloat16" in text) == is_overflow


def test_an_overflow_of_float32_on_a_device_without_float64(monkeypatch):
    def to(tensor, *args, **kwargs):
        if torch.float64 in args and not hasattr(tensor, "is_on_host"):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return original(tensor, *args, **kwargs)

    def cpu(tensor):
        (moved := tensor.clone()).is_on_host = True
        return moved

    # The CPU stands in for MPS: only a tensor from .cpu() may become float64.
    original = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    assert "This is an overflow: float32 ends at" in message(torch.exp, torch.tensor([100.0]))
    assert "in the op's domain" in message(torch.sqrt, -torch.ones(1))


def test_overwriting_part_of_a_bad_input_does_not_excuse_the_rest():
    text = message(lambda x: x.index_put_((torch.tensor(0),), torch.tensor(0.0)) * 2, BAD.clone())
    assert "the input x already held NaN" in text


def test_a_mask_hides_no_fault():
    mask = torch.full((1, 4, 4), -math.inf).triu()
    text = message(lambda x, mask: (x + mask).softmax(-1), torch.ones(4, 4), mask=mask)
    assert (
        "softmax in float32 made NaN from inputs that held -inf. That came from the input m" in text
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


# What reaches a loss


def masked_model():
    return nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.masked_fill(UPPER, -math.inf)))


USES = {
    "dropped": lambda loss: None,
    "kept": lambda loss: loss,
    "item": lambda loss: loss.item(),
    "formatted": lambda loss: f"{loss:.3f}",
    "list": lambda loss: loss.tolist(),
    "printed": repr,
    "summed in place": lambda loss: torch.zeros(()).add_(loss.detach()),
    "stored": lambda loss: torch.zeros(3).index_put_((torch.tensor(1),), loss.detach()),
    "used for its shape": torch.ones_like,
    "tested and kept": lambda loss: (loss.isfinite(), loss),
}


@pytest.mark.parametrize("use", USES)
def test_a_mask_that_reaches_the_loss(use, mode):
    def step():
        kept.append(USES[use](-model(torch.ones(4, 4)).log_softmax(-1).mean()))

    model, kept = masked_model(), []
    with mode():
        text = failure(model, step)
    assert "mean in float32 made -inf from inputs that held -inf." in text
    assert "That came from masked_fill in 1 (Apply)." in text


def test_a_loss_for_each_sample(mode):
    model, labels = masked_model(), torch.tensor([3, 0, 0, 0])
    with mode():
        text = failure(
            model, lambda: F.cross_entropy(model(torch.ones(4, 4)), labels, reduction="none")
        )
    assert "That came from masked_fill in 1 (Apply)." in text


@pytest.mark.parametrize("start", ["backward", "grad", "scaled"])
def test_it_raises_before_backward_spoils_the_weights(start):
    model = masked_model()
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())

    def step():
        loss = model(torch.ones(4, 4)).square().mean()
        # A finite value made from the loss does not excuse it.
        loss.clamp(max=1).item()
        if start == "grad":
            torch.autograd.grad(loss, model[0].weight)
        else:
            (torch.amp.GradScaler("cpu").scale(loss) if start == "scaled" else loss).backward()
        optimiser.step()

    assert "It reached the loss." in failure(model, step)
    assert model[0].weight.grad is None
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_dice_loss_that_overflows_in_validation(mode):
    model = nn.Conv3d(1, 1, 1).half()
    image = torch.ones(1, 1, 48, 48, 48, dtype=F16)
    with mode():
        text = failure(model, lambda: losses.DiceLoss(sigmoid=True)(model(image) + 9, image))
    assert text.startswith("Outside any call of Conv3d's modules: sum in float16 made inf")
    assert re.search(r"The op ran at .*monai.losses", text)


def test_a_method_other_than_call_a_bad_target_and_a_penalty(mode):
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x - 9))
    with mode():
        text = failure(model, lambda: model.forward(torch.ones(2)).log())
        assert text.startswith("Outside any call of Sequential's modules: log in float32 made NaN")
        text = failure(model, lambda: F.mse_loss(model(torch.ones(2)), BAD))
        assert "a tensor from outside the model already held NaN when mse_loss read it" in text
        assert "exp in float32" in failure(model, lambda: (model[0].weight.abs() * 1e9).exp().sum())


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.exp().sum()

    @staticmethod
    def backward(context, gradient):
        pytest.fail("The error comes before backward.")


@pytest.mark.parametrize(
    "loss",
    [Exponential.apply, lambda y: checkpoint(lambda y: y.exp().sum(), y, use_reentrant=True)],
    ids=["function", "checkpoint"],
)
def test_a_loss_that_runs_with_gradients_off(loss):
    model = nn.Linear(2, 2)
    text = failure(model, lambda: loss(model(torch.ones(2)) + 200).backward())
    assert text.startswith("Outside any call of Linear's modules: exp in float32 made inf")


def test_a_loss_that_the_model_keeps_to_itself():
    def forward(x):
        model.part.penalty = x.exp().sum()
        return x

    model = nn.ModuleDict({"part": Apply(forward)})
    text = failure(model, lambda: model.part(torch.tensor([1e3])))
    assert text.startswith("part (Apply): exp in float32 made inf")


def test_each_fault_raises_once():
    model = nn.Linear(2, 2)
    with amp.find_nonfinite(model):
        loss = (model(torch.ones(2)) / 0).abs().sum()
        with pytest.raises(FloatingPointError, match="div in float32"):
            loss.item()
        assert model(torch.ones(2)).isfinite().all()


# What reaches an output


@pytest.mark.parametrize(("value", "kind"), [(-2e5, "-inf"), (2e5, "inf"), (-1e9, "-inf")])
def test_a_cast(value, kind, mode):
    with mode():
        text = message(lambda x: x.half(), torch.tensor([value, 1]))
    assert text.startswith(f"part (Apply): the cast to float16 made {kind} from finite inputs.")


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.tensor, torch.from_numpy])
def test_data_that_the_model_converts(convert, mode):
    with mode():
        text = message(lambda x: convert(x).float() * 2, np.array([1, np.nan]))
    assert text.startswith("part (Apply): a list or an array already held NaN when as_tensor read")


def test_a_number_that_is_no_mask():
    for function in lambda x: x * math.nan, lambda x: x + torch.as_tensor(math.inf).to(x):
        assert re.search("held (NaN|inf). That came from", message(function, torch.ones(2)))


def test_an_ops_second_output(mode):
    model, singular = nn.Identity(), torch.zeros(3, 2, 2)
    with mode():
        text = message(lambda x: torch.slogdet(x)[1], singular)
        assert text.startswith("part (Apply): linalg_slogdet in float32 made -inf")
        assert "linalg_slogdet" in failure(model, lambda: torch.slogdet(model(singular))[1])


def test_a_log_of_zero_in_an_array():
    assert "log in float32 made -inf" in message(torch.log, torch.tensor([0.0, 0.5]))


def test_an_overflow_among_a_masks_infinities():
    text = message(lambda x: x.masked_fill(UPPER, -math.inf).half(), torch.full((4, 4), -2e5))
    assert "the cast to float16 made -inf" in text


def test_the_fault_that_was_discarded_is_not_blamed():
    for function in (
        lambda x: torch.where(x == 0, (x + 1e3).exp(), x / x),
        lambda x: torch.where(x != 0, x / x, (x + 1e3).exp()),
    ):
        assert message(function, torch.tensor([0.0, 1])).startswith("part (Apply): exp in float32")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_nested_tensors():
    x = torch.tensor([[0, 1e30]])
    assert "mul in float32" in message(lambda x: (x.to_sparse() * 1e30).to_dense(), x)
    assert "mul in float32" in message(lambda x: x.to_sparse_csr() * 1e30, x)
    nested = torch.nested.nested_tensor([x[0], x[0, :1]], layout=torch.jagged)
    assert "mul in float32" in message(lambda x: x * 1e30, nested)


def test_memory_that_was_never_filled():
    assert "a tensor from torch.empty already held NaN" in message(lambda x: x + dirty(2), BAD[:1])


def test_an_operand_that_is_never_read_is_not_blamed():
    x = torch.full((1, 2, 2), 300.0)
    text = message(lambda x: torch.baddbmm(dirty(1, 2, 2), x, x, beta=0), x)
    assert "baddbmm in float16 made inf" in text
    assert "This is an overflow" in text


def test_an_input_is_named_though_the_model_replaces_it():
    def forward(batch):
        batch["image"] = batch["image"] * 2
        return batch["image"]

    assert "the input x['image'] already held NaN" in message(forward, {"image": BAD.clone()})


def test_the_line_of_the_op_is_given():
    def function(x):
        y = x.exp()
        return y + 1

    line = f"{__file__}:{function.__code__.co_firstlineno + 1}"
    text = message(function, torch.tensor([1e3]))
    assert text.endswith(f"\nIt reached the model's output. The op ran at {line}.")


def test_an_error_that_the_value_causes_on_its_way():
    with pytest.raises(FloatingPointError, match=r"^part \(Apply\): sqrt") as caught:
        watch(lambda x: Categorical(logits=x.sqrt(), validate_args=True), -torch.ones(2))
    assert isinstance(caught.value.__context__, ValueError)
    with pytest.raises(RuntimeError, match="size"):
        watch(lambda x: x.sqrt().nan_to_num() @ torch.ones(3), -torch.ones(2))


def test_a_finite_result_that_is_in_doubt_warns():
    def norm(x):
        return x * x.square().mean().rsqrt()

    with pytest.warns(RuntimeWarning, match="pow in float16 made inf.*an overflow") as caught:
        assert not watch(norm, torch.full((2,), 300.0, dtype=F16)).any()
    assert caught[0].filename.endswith("helpers.py")
    with pytest.warns(RuntimeWarning, match="the input x already held NaN"):
        watch(lambda x: (x * 2).argmax(), BAD)


# What reaches a buffer


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_that_overflow(kind, mode):
    model = nn.Sequential(kind(2, track_running_stats=True)).half()
    x = (torch.randn(4, 2, 8) * 3e3).half()
    unwatched = copy.deepcopy(model)
    assert unwatched(x).isfinite().all()
    assert unwatched[0].running_var.isinf().all()
    with mode():
        text = failure(model, lambda: model(x))
    assert text.startswith(f"0 ({kind.__name__}): native_batch_norm in float16 made inf")
    assert "It reached the buffer 0.running_var, which has its earlier values back." in text
    assert model[0].running_var.tolist() == [1, 1]
    model(x / 3e3).sum()
    assert model[0].running_var.tolist() != [1, 1]


def test_a_fault_elsewhere_leaves_running_statistics_as_they_were():
    model = nn.Sequential(Apply(torch.sqrt), nn.BatchNorm1d(2))
    assert failure(model, lambda: model(-torch.ones(4, 2))).startswith("0 (Apply): sqrt")
    assert model[1].running_mean.tolist() == [0, 0]
    assert model[1].running_var.tolist() == [1, 1]
    assert model[1].num_batches_tracked == 0


UPDATES = {
    "in place": lambda module, new: module.total.add_(new),
    "a view": lambda module, new: module.total[:1].copy_(new[:1]),
    "out": lambda module, new: torch.add(new, 1, out=module.total),
    "assigned": lambda module, new: setattr(module, "total", module.total + new),
    "data": lambda module, new: setattr(module.total, "data", new),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("make", [torch.exp, lambda x: x.masked_fill(x > 0, -math.inf)])
def test_each_way_to_update_a_buffer(update, make):
    model = Apply(lambda x: (UPDATES[update](model, make(x)), x)[1])
    model.register_buffer("total", torch.zeros(2))
    text = failure(model, lambda: model(torch.full((2,), 1e3)))
    assert re.match("Apply: (exp in float32 made inf|masked_fill wrote the constant -inf)", text)
    assert "has its earlier values back" in text
    assert model.total.tolist() == [0, 0]


def test_a_buffer_that_no_watched_op_wrote():
    model = nn.BatchNorm1d(2)
    text = failure(model, lambda: model.running_var.numpy().fill(np.inf))
    assert "the buffer running_var already held inf" in text


# What is made in the block, before the model


def test_data_is_named_as_an_input_but_an_op_on_it_is_blamed():
    model = nn.Linear(2, 2)
    for step in (
        lambda: model(torch.tensor([1, math.nan])),
        lambda: model(torch.full((2,), math.nan)),
    ):
        assert "the input input already held NaN" in failure(model, step)
    text = failure(model, lambda: model(torch.zeros(2) / torch.zeros(2).std()))
    assert text.startswith("Outside any call of Linear's modules: div in float32 made NaN")


def test_a_gradient_that_becomes_part_of_the_loss():
    def step():
        x = torch.ones(2, requires_grad=True)
        (gradient,) = torch.autograd.grad((model(x) * 0).sqrt().sum(), x, create_graph=True)
        gradient.square().sum().backward()

    model = nn.Linear(2, 2)
    assert "div in float32 made" in failure(model, step)
