"""Whatever a kernel cannot do is done as it is without `fused`."""

import contextlib
import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from modelkit import amp
from modelkit.amp._fused import plan
from modelkit.amp._fused.node import NormCall
from modelkit.amp._fused.pairs import PendingNorm
from tests.fused.models import (
    Net,
    Written,
    batch,
    gradients,
    loss_of,
    ordinary_and_fused,
    reference_and_fused,
    run,
    step,
)
from tests.precision import distance, wake


def assert_same(model, use):
    found, expected = (use(candidate) for candidate in ordinary_and_fused(model, recompute=True))
    assert torch.equal(found, expected)


def test_on_the_cpu(as_on_cuda):
    assert_same(Net(), lambda model: step(model, batch("cpu")))


def test_with_autocast_off(device, launches):
    model, x = Net().to(device), batch(device)
    assert torch.equal(amp.optimize(copy.deepcopy(model), fused=True)(x), model(x))
    assert_same(nn.InstanceNorm2d(2), lambda model: model(x.half()))
    assert not launches


class Logged(torch.Tensor):
    pass


class Doubled(nn.InstanceNorm2d):
    def _apply_instance_norm(self, input):
        return 2 * super()._apply_instance_norm(input)


UNSUITED = {
    "float32": (lambda: nn.GroupNorm(1, 2), lambda x: x.float() * 1e6),
    "the other half dtype": (lambda: nn.GroupNorm(1, 2), lambda x: x.bfloat16()),
    "no positions": (lambda: nn.GroupNorm(1, 2), lambda x: x[:, :, 0, 0]),
    "one position": (lambda: nn.GroupNorm(1, 2), lambda x: x[:, :, :1, :1]),
    "four dimensions": (lambda: nn.GroupNorm(1, 2), lambda x: x.view(2, 2, 2, 4, 2, 4)),
    "no samples": (lambda: nn.GroupNorm(1, 2), lambda x: x[:0]),
    "too many samples": (lambda: nn.GroupNorm(1, 2), lambda x: x[0, :, 0].expand(2**16, 2, 8)),
    "too wide a group": (lambda: nn.GroupNorm(1, 1025), lambda x: x[:, :1].expand(2, 1025, 8, 8)),
    "no batch": (lambda: nn.InstanceNorm3d(2), lambda x: x),
    "a subclass of Tensor": (lambda: nn.GroupNorm(1, 2), lambda x: x.as_subclass(Logged)),
    "a negated view": (lambda: nn.GroupNorm(1, 2), torch._neg_view),
    "a layer with its own maths": (lambda: Doubled(2), lambda x: x),
}


@pytest.mark.parametrize("name", UNSUITED)
def test_unsuited_inputs(name, device, launches):
    norm, change = UNSUITED[name]
    model, x = nn.Sequential(wake(norm()), nn.SiLU()).to(device), change(batch(device).half())
    assert_same(model, lambda model: run(model, x))
    assert not launches


def test_the_limit_on_positions():
    assert plan.fits(torch.Size([1, 4, 2**15, 2**15]), 2)
    assert not plan.fits(torch.Size([1, 4, 2**15, 2**15 + 1]), 2)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.GroupNorm(1, 3)],
        lambda: [nn.GroupNorm(3, 3, affine=False)],
        lambda: [nn.InstanceNorm2d(3, affine=True)],
        lambda: [nn.InstanceNorm1d(2)],
        lambda: [nn.GroupNorm(1, 2), nn.PReLU(3)],
    ],
)
def test_a_wrong_size_gets_torchs_error(layers, device):
    messages = []
    for model in ordinary_and_fused(nn.Sequential(*layers()).to(device)):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            run(model, batch(device).half())
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics(training, device, launches):
    def use(model):
        output = run(model.train(training), batch(device).half() + 1)
        return torch.cat([output.flatten(), model[0].running_mean, model[0].running_var])

    model = nn.Sequential(nn.InstanceNorm2d(2, track_running_stats=True), nn.ReLU())
    assert_same(model.to(device), use)
    assert not launches


def test_a_norm_or_an_activation_in_float32(device, launches):
    x = batch(device, 1)
    reference, fused = reference_and_fused(Net().to(device), float32=("known.1", "written"))
    assert distance(step(fused, x), step(reference, x)) < 3e-3
    assert launches == {"forward_whole": 2, "backward_whole": 2}


def by_grad(model, x):
    def loss(weights):
        return loss_of(run(lambda x: torch.func.functional_call(model, weights, x), x))

    found = torch.func.grad(loss)(dict(model.named_parameters()))
    return torch.cat([gradient.flatten() for gradient in found.values()])


def by_vmap(model, x):
    return run(torch.vmap(model.written), x.half().view(2, 1, 4, 4, 8))


def by_forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            run(model.written, forward_ad.make_dual(*[x.view(2, 4, 32).half()] * 2))
        )[1]


@pytest.mark.parametrize("use", [by_grad, by_vmap, by_forward_mode])
def test_transforms(use, device, launches):
    assert_same(Net().to(device), lambda model: use(model, batch(device)))
    assert not launches


@pytest.mark.parametrize("kind", [nn.Sequential, Written])
@pytest.mark.parametrize("after", [nn.Identity, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.PReLU])
def test_double_backward(kind, after, recompute, device):
    def penalty(model, x):
        x = x.requires_grad_()
        output = run(model, x) if x.dtype == torch.float16 else model(x)
        first = torch.autograd.grad(
            loss_of(output.square()), [x, *model.parameters()], create_graph=True
        )
        total = sum(gradient.float().square().mean() for gradient in first)
        return *first, *torch.autograd.grad(total, [x, *model.parameters()])

    model, x = kind(wake(nn.GroupNorm(1, 2)), after()).to(device), batch(device, 1).half()
    expected = penalty(copy.deepcopy(model).double(), x.double())
    found = penalty(amp.optimize(model, fused=True, recompute=recompute), x)
    assert max(map(distance, found, expected)) < 5e-3


@pytest.mark.parametrize("vectorise", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(vectorise, device):
    model = nn.Sequential(wake(nn.GroupNorm(1, 2)), nn.SiLU()).to(device)
    x = batch(device, 1).half().requires_grad_()
    y, dy = run(amp.optimize(model, fused=True), x), torch.randn(2, *x.shape).to(x)

    def backward(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    found = torch.vmap(backward)(dy) if vectorise == "vmap" else backward(dy, is_grads_batched=True)
    assert distance(found, torch.stack([backward(each) for each in dy])) < 5e-4


def test_compile_with_a_full_graph(recompute, device, launches):
    reference, fused = reference_and_fused(Net().to(device), recompute=recompute)
    compiled, x = torch.compile(fused, backend="aot_eager", fullgraph=True), batch(device)
    assert distance(step(compiled, x), step(reference, x)) < 5e-3
    assert not launches


@pytest.mark.parametrize("name", ["known.0", "known.1", "written.after", "head"])
@pytest.mark.slow
def test_one_compiled_layer_in_an_eager_model(name, recompute, device):
    reference, fused = reference_and_fused(Net().to(device), recompute=recompute)
    layer, x = fused.get_submodule(name), batch(device, 1)
    layer.forward = torch.compile(layer.forward, backend="aot_eager")
    found = step(fused, x)
    assert distance(found, step(reference, x)) < 5e-3
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(step(fused, x), found)


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), lambda y: y.transpose(2, 3).neg_()])
def test_compiled_code_changes_the_output_before_the_activation(change, recompute, device):
    def after(y):
        compiled(y)
        return torch.relu(y)

    compiled, x = torch.compile(change, backend="aot_eager"), batch(device, 1).half()
    reference, fused = reference_and_fused(
        Written(nn.GroupNorm(1, 2), after).to(device), recompute=recompute
    )
    # The first run of a graph takes the subclass off, and the second does not.
    for _ in range(2):
        assert distance(step(fused, x), step(reference, x)) < 3e-3


@pytest.mark.slow
def test_compile_with_a_break_between_the_norm_and_its_activation(recompute, device):
    reference, fused = reference_and_fused(Net().to(device), recompute=recompute)
    for layer in fused.known[0], fused.written.norm:
        layer.forward = torch.compiler.disable(layer.forward)
    compiled, x = torch.compile(fused, backend="aot_eager"), batch(device, 1)
    assert distance(step(compiled, x), step(reference, x)) < 5e-3


@pytest.mark.parametrize("tracer", ["jit", "fx", "export"])
def test_tracers_record_torchs_own_ops(tracer, device, launches):
    model, x = Net().to(device).requires_grad_(False), batch(device)
    reference, fused = reference_and_fused(model)
    with torch.autocast(device.type, torch.float16), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if tracer == "export":
            traced = torch.export.export(fused, (x,)).module()
        elif tracer == "jit":
            traced = torch.jit.trace(fused, x, check_trace=False)
        else:
            traced = torch.fx.symbolic_trace(fused)
        assert not launches
        assert distance(traced(x.flip(0)), reference(x.flip(0))) < 3e-3


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_dispatch_tracer_does_not_miss_a_kernel(mode, device):
    model = amp.optimize(nn.Sequential(nn.InstanceNorm2d(2), nn.SiLU()), fused=True)
    x = batch(device).half()
    traced = make_fx(lambda x: run(model, x), tracing_mode=mode)(x)
    assert ("modelkit.fused_norm" in traced.code) == (mode == "real")
    assert distance(traced(x.square()), run(model, x.square())) < 1e-3


@pytest.mark.slow
def test_triton_is_not_imported_until_a_kernel_is_needed():
    code = """
import sys, torch, modelkit
model = modelkit.amp.optimize(torch.nn.GroupNorm(1, 2), fused=True)
with torch.autocast("cpu"):
    model(torch.ones(1, 2, 3).bfloat16()).sum().backward()
assert "triton" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return torch.sigmoid(y)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.sum(),
        lambda y: torch.add(torch.ones(1), y),
        lambda y: (torch.relu(y), torch.relu(y)),
        Custom.apply,
    ],
)
def test_code_that_was_mistaken_for_a_known_block_fails_aloud(use, device):
    deferred = PendingNorm(NormCall(batch(device).half(), None, None, 1, 1e-5))
    with pytest.raises((RuntimeError, AttributeError), match="with fused=False"):
        use(deferred)


def test_a_patched_class_is_not_taken_for_known(device, monkeypatch):
    def forward(self, x):
        y = self[0](x)
        return self[1](y) + y

    model = nn.Sequential(wake(nn.GroupNorm(1, 2)), nn.SiLU()).to(device)
    x = batch(device).half()
    early = amp.optimize(copy.deepcopy(model), fused=True)
    monkeypatch.setattr(nn.Sequential, "forward", forward)
    reference, fused = reference_and_fused(model)
    assert distance(step(fused, x), step(reference, x)) < 2e-3
    assert distance(step(early, x), step(reference, x)) < 2e-3


def test_a_patched_activation_gets_a_tensor(device, monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x * x.sigmoid())
    model = nn.Sequential(wake(nn.GroupNorm(1, 2)), nn.SiLU()).to(device)
    (reference, fused), x = reference_and_fused(model), batch(device).half()
    assert distance(step(fused, x), step(reference, x)) < 2e-3


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="fused must be True or False"):
        amp.optimize(Net(), fused="yes")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_outputs_are_the_same_in_every_mode(mode, device, launches):
    model, x = amp.optimize(Net().to(device), fused=True, recompute=True), batch(device, 1)
    expected = run(model, x)
    with mode():
        assert torch.equal(run(model, x), expected)
    assert launches == {"forward_whole": 6}
    assert gradients(model, loss_of(expected)).isfinite().all()
