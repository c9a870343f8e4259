"""Gradients are right whatever follows a norm, and what is safe to rebuild is not kept."""

import contextlib
import copy
import gc
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from tests.amp.models import Net, batch, gradients, kept, run
from tests.marks import mostly_slow
from tests.precision import Meter, wake, without_onednn

SHAPE = (4, 8, 16, 16)
SIZE = 2 * torch.Size(SHAPE).numel()


class PreNorm(nn.Module):
    """Calls a norm that lies in a pre-norm block, and so gives half precision."""

    def __init__(self, norm):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(2, 1, 2, norm_first=True).requires_grad_(False)
        self.block.norm1 = norm

    def forward(self, x):
        return self.block.norm1(x)


NORMS = {
    "group": lambda: nn.GroupNorm(2, 8),
    "bare group": lambda: nn.GroupNorm(4, 8, affine=False),
    "layer": lambda: nn.LayerNorm(16),
    "rms": lambda: nn.RMSNorm(16),
    "layer, pre-norm": lambda: PreNorm(nn.LayerNorm(16)),
    "rms, pre-norm": lambda: PreNorm(nn.RMSNorm(16)),
    "batch": lambda: nn.BatchNorm2d(8),
    "instance": lambda: nn.InstanceNorm2d(8),
}


class Probe(nn.Module):
    """A norm, whatever `after` does with its output, and a consumer that has to keep the result."""

    def __init__(self, after, norm="group"):
        super().__init__()
        self.stem = nn.Conv2d(8, 8, 1)
        self.norm = wake(NORMS[norm]())
        self.after = after
        self.gain = nn.Parameter(torch.randn(SHAPE).flatten())

    def forward(self, x):
        y = self.after(self.norm(self.stem(x)))
        return (y * self.gain[: y.numel()].view(y.shape).to(y.dtype)).float().sum(-1)


def plain_and_lean(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nothing to optimise without recompute")
        return [amp.optimize(copy.deepcopy(model), recompute=on) for on in (False, True)]


def compare(model, x=None, dtype=torch.float16):
    """Check the gradients, and return how many tensors of the input's size were not kept."""
    x = torch.randn(SHAPE) if x is None else x
    plain, lean = plain_and_lean(model)
    outputs = []
    for candidate in plain, lean:
        torch.manual_seed(0)
        outputs.append(run(candidate, x, dtype=dtype))
    assert torch.equal(*outputs)
    assert torch.equal(gradients(lean, outputs[1]), gradients(plain, outputs[0]))
    return round((kept(plain, x, dtype=dtype) - kept(lean, x, dtype=dtype)) / SIZE)


# With the number of tensors that need not be kept.
ACTIVATIONS = {
    "none": (nn.Identity(), 1),
    "silu": (nn.SiLU(), 2),
    "silu_": (nn.SiLU(inplace=True), 2),
    "gelu": (nn.GELU(), 2),
    "gelu tanh": (nn.GELU("tanh"), 2),
    "relu": (nn.ReLU(), 1),
    "relu_": (nn.ReLU(inplace=True), 1),
    "relu6_": (nn.ReLU6(inplace=True), 2),
    "leaky": (nn.LeakyReLU(0.3), 2),
    "leaky_": (nn.LeakyReLU(0.3, inplace=True), 1),
    "mish_": (nn.Mish(inplace=True), 2),
    "hardswish_": (nn.Hardswish(inplace=True), 2),
    "elu_": (nn.ELU(0.5, inplace=True), 1),
    "prelu": (nn.PReLU(), 2),
    "prelu for each channel": (wake(nn.PReLU(8)), 2),
    "dropout": (nn.Dropout(0.3), 1),
    "dropout, prelu": (nn.Sequential(nn.Dropout(0.3), nn.PReLU()), 2),
    "dropout_, prelu": (nn.Sequential(nn.Dropout(0.3, inplace=True), nn.PReLU()), 2),
    "channel dropout, leaky_": (nn.Sequential(nn.Dropout2d(0.3), nn.LeakyReLU(0.1, True)), 1),
    "silu, dropout": (nn.Sequential(nn.SiLU(), nn.Dropout(0.3)), 2),
    "function": (F.silu, 2),
    "method": (lambda y: y.relu_(), 1),
    "chain": (nn.Sequential(nn.SiLU(inplace=True), nn.Dropout(0), nn.GELU(), nn.ReLU(True)), 3),
}


@pytest.mark.parametrize("norm", mostly_slow(NORMS, "group", "batch"))
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(norm, name, half, device):
    after, dropped = ACTIVATIONS[name]
    x = torch.randn(SHAPE, device=device)
    model = Probe(after, norm).to(device)
    found = compare(model, x, half)
    if run(model.norm, x.to(half), dtype=half).dtype == half or norm not in ("layer", "rms"):
        assert found == dropped
    elif "prelu" not in name:
        # These are float32. Autocast gives PReLU a half copy, which has no recipe.
        assert found == 2 * dropped


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.mark_dirty(y.mul_(2))
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def quietly(change):
    """Run `change` for its effect on the tensor, with gradients off."""
    return lambda y: (torch.no_grad()(change)(y), y)[1]


def then(change):
    return lambda y: (change(y), y)[1]


def replaces_data(y):
    y.data = y.flip(0).detach()


def shares_data(y):
    other = torch.empty(0, dtype=y.dtype)
    other.data = y
    other.mul_(2)


CHANGES = {
    "mul_": lambda y: y.mul_(2),
    "add_ then silu": lambda y: F.silu(y.add_(1)),
    "silu then add_": lambda y: F.silu(y).add_(1),
    "assignment": then(lambda y: y.__setitem__(0, 3.0)),
    "relu_ on a part": then(lambda y: y[:, :4].relu_()),
    "silu_ on a part": then(lambda y: F.silu(y[1:], inplace=True)),
    "relu_ on a permuted view": then(lambda y: y.permute(0, 2, 3, 1).relu_()),
    "silu_ on a flat view": then(lambda y: F.silu(y.view(-1), inplace=True)),
    "dropout_": nn.Dropout(0.5, inplace=True),
    "detached": then(lambda y: y.detach().mul_(2)),
    "without grad": quietly(lambda y: y.mul_(2)),
    "relu_ without grad": quietly(lambda y: y.relu_()),
    "out=": quietly(lambda y: torch.neg(y, out=y)),
    "foreach": quietly(lambda y: torch._foreach_mul_([y], 2)),
    "function": Doubles.apply,
    ".data": then(lambda y: y.data.mul_(2)),
    ".data of a view": then(lambda y: y[0].data.zero_()),
    ".data =": then(replaces_data),
    "other.data =": then(shares_data),
    "numpy": quietly(lambda y: y.numpy().fill(1)),
    "storage": then(lambda y: y.untyped_storage().fill_(48)),
    "dlpack": then(lambda y: torch.from_dlpack(y.detach()).mul_(2)),
    "set_": then(lambda y: torch.empty(0, dtype=y.dtype).set_(y.detach()).mul_(2)),
    "unsafe_chunk": quietly(lambda y: y.unsafe_chunk(2)[0].mul_(2)),
    "aten unsafe_split": quietly(lambda y: torch.ops.aten.unsafe_split.Tensor(y, 2)[0].neg_()),
    "unsafe_split": then(lambda y: y.unsafe_split(2)[0].detach().neg_()),
    "other dtype": then(lambda y: y.view(torch.int16).bitwise_and_(0x7FFF)),
    "transpose_": lambda y: y.transpose_(2, 3),
    "copy.copy": quietly(lambda y: copy.copy(y).mul_(2)),
    "as_subclass": quietly(lambda y: y.as_subclass(nn.Parameter).data.mul_(2)),
    "apply_": then(lambda y: y.detach()[0, 0].apply_(abs)),
}


@pytest.mark.parametrize("norm", ["group", "layer", "instance"])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_in_place(norm, name):
    compare(Probe(CHANGES[name], norm))


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "collective",
    [
        lambda y: dist.all_gather([y], torch.ones_like(y)),
        lambda y: dist.all_gather_into_tensor(y, torch.ones_like(y)),
        lambda y: dist.scatter(y, [torch.ones_like(y)]),
    ],
    ids=["all_gather", "all_gather_into_tensor", "scatter"],
)
def test_collectives_write_without_a_new_version(collective):
    compare(Probe(quietly(collective)))


VIEWS = {
    "transposed": lambda y: y.transpose(1, 3),
    "sliced": lambda y: y[1:, ::2, 3:],
    "flat": lambda y: y.flatten(2),
    "chunks": lambda y: torch.mul(*y.chunk(2, 1)),
    "expanded": lambda y: y[:1].expand(SHAPE),
    "activated view": lambda y: F.silu(y.permute(0, 2, 3, 1)[1:]).transpose(0, 1),
    "two consumers": lambda y: F.silu(y) * F.gelu(y) + y.square(),
    "by keyword": lambda y: torch.mul(input=y, other=y),
}


@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_views(norm, name, memory_format):
    x = torch.randn(SHAPE).contiguous(memory_format=memory_format)
    assert compare(Probe(VIEWS[name], norm).to(memory_format=torch.contiguous_format), x) >= 1


PIECES = {
    **{name: after for name, (after, _) in ACTIVATIONS.items()},
    **CHANGES,
    "transposed": lambda y: y.transpose(2, 3),
    "branch": lambda y: y + F.silu(y),
    "copy": torch.clone,
}
UNVERSIONED = {name for name in CHANGES if "data" in name or "unsafe" in name}
UNVERSIONED |= {"numpy", "storage", "dlpack", "set_", "apply_", "copy.copy", "as_subclass"}


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(PIECES)),
    # Later on, a write that autograd cannot see would corrupt the reference's saved tensors.
    st.lists(st.sampled_from(sorted(PIECES.keys() - UNVERSIONED)), min_size=1, max_size=3),
)
def test_any_sequence(first, rest):
    def after(y):
        for name in first, *rest:
            y = PIECES[name](y)
        return y

    model = Probe(after, "layer")
    try:
        gradients(model, run(amp.optimize(model), torch.randn(SHAPE), dtype=torch.float16))
    except RuntimeError:
        reject()  # Autograd refuses this sequence, with or without recomputation.
    compare(model)


def test_a_float32_input_and_a_norm_after_a_norm(device):
    model = Probe(nn.Sequential(nn.SiLU(), nn.GroupNorm(2, 8), nn.ReLU(True), nn.LayerNorm(16)))
    model.stem = nn.Identity()
    assert compare(model.to(device), torch.randn(SHAPE, device=device)) >= 2


def test_a_frozen_norm_whose_input_is_not_kept_anyway():
    model = Probe(nn.SiLU())
    model.stem.requires_grad_(False), model.norm.requires_grad_(False)
    assert compare(model) == 0


def test_other_saved_tensors_are_still_checked_for_changes():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            other = torch.ones_like(x)
            output = self.norm(x) * other
            other.add_(1)
            return output

    output = run(amp.optimize(Careless(), recompute=True), batch().bfloat16())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("norm", NORMS)
def test_changing_a_norms_input_is_an_error_and_its_weights_are_copied(norm):
    model = amp.optimize(Probe(nn.SiLU(), norm), recompute=True)
    inputs = []
    model.norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    loss = run(model, torch.randn(SHAPE)).sum()
    (expected,) = torch.autograd.grad(loss, model.gain, retain_graph=True)
    for weight in model.norm.parameters():
        weight.data.add_(1)
    assert torch.equal(torch.autograd.grad(loss, model.gain, retain_graph=True)[0], expected)
    inputs[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model.gain)


@pytest.fixture
def pair():
    plain = amp.optimize(Net())
    return plain, amp.optimize(copy.deepcopy(plain), recompute=True)


def two_passes(model):
    return gradients(model, run(model, batch(2)).sum(0) * run(model, batch(3) + 1).sum(0))


def retained(model):
    loss = run(model).float().square().mean()
    loss.backward(retain_graph=True)
    with torch.autocast("cpu", torch.float16):
        loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def gradient_penalty(model):
    x = batch().requires_grad_()
    (slope,) = torch.autograd.grad(run(model, x).float().square().sum(), x, create_graph=True)
    return gradients(model, slope)


def on_the_cpu(model):
    with torch.autograd.graph.save_on_cpu():
        return gradients(model, run(model))


def with_hooks_disabled(model):
    with torch.autograd.graph.disable_saved_tensors_hooks("no hooks"):
        return gradients(model, run(model))


def functional(model):
    def loss(weights):
        return run(lambda x: torch.func.functional_call(model, weights, x)).float().square().mean()

    found = torch.func.grad(loss)(dict(model.named_parameters()))
    return torch.cat([gradient.flatten() for gradient in found.values()])


def batched(model):
    return gradients(model, run(torch.vmap(model.head), batch().view(2, 8, 16).bfloat16()))


def checkpointed_consumer(model):
    conv = model.blocks[0].conv
    conv.forward = lambda x: checkpoint(nn.Conv2d.forward, conv, x, use_reentrant=False)
    return gradients(model, run(model))


def in_threads(model):
    found = {}

    def work(index):
        found[index] = gradients(model, run(model, batch() + index))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return torch.cat([found[index] for index in range(4)])


@pytest.mark.parametrize(
    "use",
    [
        two_passes,
        retained,
        gradient_penalty,
        on_the_cpu,
        with_hooks_disabled,
        functional,
        batched,
        checkpointed_consumer,
        in_threads,
    ],
)
def test_ways_to_run_backward(pair, use):
    plain, lean = pair
    assert torch.equal(use(lean), use(plain))


@pytest.mark.parametrize("as_on_torch_2_7", [False, True])
def test_a_users_hooks_see_every_tensor(pair, as_on_torch_2_7, monkeypatch):
    if as_on_torch_2_7:
        monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks", raising=False)

    def packed(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (shapes.append(tensor.shape), tensor.detach())[1], lambda tensor: tensor
        ):
            run(model).sum().backward()
        return shapes

    plain, lean = pair
    assert packed(lean) == packed(plain)
    assert kept(lean) < kept(plain)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_the_forward_pass_leaves_nothing_on(pair, error):
    def fail(*_):
        raise error

    plain, lean = pair
    size = kept(lean)
    with lean.blocks[1].conv.register_forward_hook(fail), pytest.raises(error):
        run(lean)
    lean.blocks[0].conv, conv = nn.Conv2d(3, 3, 1), lean.blocks[0].conv
    with pytest.raises(RuntimeError, match="channels"):
        run(lean)
    lean.blocks[0].conv = conv
    assert not torch.overrides.has_torch_function((batch(),))
    # This raises if any hooks are still set. torch 2.7 has no way to ask.
    with torch.autograd.graph.disable_saved_tensors_hooks("Saved-tensor hooks were left on."):
        pass
    assert kept(lean) == size < kept(plain)


@pytest.mark.parametrize("backward", [False, True])
def test_everything_is_freed_without_the_garbage_collector(pair, backward):
    _, lean = pair
    x = batch()
    gc.disable()
    try:
        with Meter() as meter:
            # A view of a weight would make the meter count the weight.
            weights = sum(weight.detach().nbytes for weight in lean.parameters())
            loss = run(lean, x).sum()
            if backward:
                loss.backward()
                lean.zero_grad()
            else:
                del loss
        assert meter.live == weights + (loss.nbytes if backward else 0)
    finally:
        gc.enable()


def test_a_part_of_the_model_can_be_called_by_itself(pair):
    plain, lean = pair
    x = torch.randn(16, 4, 8, 8).bfloat16()
    assert kept(lean.blocks[0], x) < kept(plain.blocks[0], x) / 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_outputs_are_the_same_in_every_mode(pair, mode):
    plain, lean = pair
    with mode():
        assert torch.equal(run(lean), run(plain))
    assert torch.equal(gradients(lean, lean(batch())), gradients(plain, plain(batch())))


def test_an_op_that_overwrites_what_it_saved_is_still_an_error():
    model = amp.optimize(Probe(lambda y: y.addcmul_(y, y)), recompute=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(model, torch.randn(SHAPE)).sum().backward()


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_a_backend_with_another_kernel_has_no_recipe(norm, monkeypatch):
    monkeypatch.setattr(torch, f"{norm}_norm", lambda x, *args: x - x.mean())
    with pytest.warns(UserWarning, match="does not know the kernel"):
        assert compare(Probe(nn.SiLU(), norm)) == 0


def batch_of(shape):
    return torch.randn(shape, requires_grad=True)


def input_gradient(model, x, dtype):
    output = run(model, x, dtype=dtype)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    with without_onednn():
        return torch.autograd.grad(output, x, direction.to(output))[0]


@pytest.mark.parametrize("norm", NORMS)
def test_a_large_mean_does_not_flip_relus_mask(norm, half, device):
    """CUDA's GroupNorm saves its mean in half precision, and no output can be rebuilt from that."""
    model = nn.Sequential(nn.Conv2d(4, 8, 1), wake(NORMS[norm]()), nn.ReLU(), nn.Conv2d(8, 4, 1))
    nn.init.constant_(model[0].bias, 3)
    x = batch_of((4, 4, 16, 16)).to(device)
    plain, lean = plain_and_lean(model.to(device))
    assert kept(lean, x, dtype=half) < kept(plain, x, dtype=half)
    assert torch.equal(input_gradient(lean, x, half), input_gradient(plain, x, half))
