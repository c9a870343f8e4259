"""Gradients are right whatever is done with a norm's output, and whoever looks at it.

The changes, views and random networks are those of recompute's own tests.
"""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

from modelkit import amp
from tests.amp.models import kept
from tests.amp.test_recompute import (
    ACTIVATIONS,
    CHANGES,
    PIECES,
    SHAPE,
    SIZE,
    UNVERSIONED,
    VIEWS,
    Probe,
)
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
from tests.marks import mostly_slow
from tests.precision import Meter, distance, wake

TOLERANCE = 3 * torch.finfo(torch.float16).eps
ONLY_ON_A_CPU = {"numpy", "apply_"}


def probe(after, device, is_sequence=False):
    """With one group, for which the interpreter has the fewest programs to run."""
    model = Probe(after)
    model.norm = wake(nn.GroupNorm(1, 8))
    if is_sequence:
        model.norm, model.after = nn.Sequential(model.norm, nn.SiLU(inplace=True)), after
    return model.to(device)


def compare(model, x, **options):
    found = []
    for candidate in reference_and_fused(model, **options):
        torch.manual_seed(0)
        output = run(candidate, x)
        found.append((output, gradients(candidate, loss_of(output))))
    assert max(map(distance, *found)) < TOLERANCE


def inputs(device):
    return torch.randn(SHAPE).to(device)


def on(device, name):
    """A change that needs a CPU gives way to one that also bypasses the version."""
    return PIECES[".data" if device.type == "cuda" and name in ONLY_ON_A_CPU else name]


@pytest.mark.parametrize("name", mostly_slow(CHANGES, *list(CHANGES)[::5]))
def test_a_change_between_the_norm_and_its_activation(name, recompute, device):
    compare(
        probe(lambda y: F.silu(on(device, name)(y)), device), inputs(device), recompute=recompute
    )


@pytest.mark.parametrize("name", mostly_slow(CHANGES, *list(CHANGES)[::5]))
def test_a_change_to_the_result_of_a_pair(name, device):
    compare(probe(on(device, name), device, is_sequence=True), inputs(device), recompute=True)


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_second_consumers(name, device):
    x = inputs(device).contiguous(memory_format=torch.channels_last)
    compare(probe(VIEWS[name], device), x, recompute=True)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(PIECES)),
    # Later on, a write that autograd cannot see would corrupt the reference's saved tensors.
    st.lists(st.sampled_from(sorted(PIECES.keys() - UNVERSIONED)), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
@pytest.mark.slow
def test_any_sequence(device, first, rest, recompute, is_sequence):
    def after(y):
        for name in first, *rest:
            y = on(device, name)(y)
        return y

    torch.manual_seed(0)
    model, x = probe(after, device, is_sequence), inputs(device)
    try:
        step(amp.optimize(model), x)
    except RuntimeError:
        reject()  # Autograd refuses this sequence on the ordinary path too.
    compare(model, x, recompute=recompute)


@pytest.mark.parametrize("name", ["none", "silu", "relu_", "leaky", "gelu", "chain"])
def test_recompute_keeps_as_little_as_on_the_ordinary_path(name, device):
    ordinary, fused = ordinary_and_fused(probe(ACTIVATIONS[name][0], device), recompute=True)
    x = inputs(device)
    assert abs(kept(fused, x) - kept(ordinary, x)) < SIZE / 8


@pytest.mark.parametrize("is_sequence", [False, True])
def test_silus_input_is_not_kept_even_without_recompute(is_sequence, device):
    model, x = probe(nn.Identity() if is_sequence else F.silu, device, is_sequence), inputs(device)
    sizes = [kept(amp.optimize(model, fused=fused), x) for fused in (False, True)]
    assert round((sizes[0] - sizes[1]) / SIZE) == 1


def test_other_holders_see_an_activation_in_place(recompute, device):
    def after(y):
        holders = [y]
        F.leaky_relu(y, 0.5, inplace=True)
        return holders[0]

    compare(probe(after, device), inputs(device), recompute=recompute)


def unseen(change):
    """A change as an extension would make it, which no `__torch_function__` is told of."""

    def after(y):
        with torch._C.DisableTorchFunction():
            change(y)
        return F.silu(y)

    return after


@pytest.mark.parametrize("change", [lambda y: y.data.mul_(2), lambda y: y.transpose_(2, 3)])
def test_a_change_that_no_subclass_sees(change, device):
    compare(probe(unseen(change), device), inputs(device))


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_changing_what_the_norm_read_before_the_activation_is_an_error(changed, device):
    class Careless(Written):
        def forward(self, x):
            x = x * 2
            y = self.norm(x)
            (x if changed == "input" else self.norm.weight).detach().add_(1)
            return self.after(y)

    model = amp.optimize(Careless(nn.GroupNorm(1, 2), nn.SiLU()).to(device), fused=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(model, batch(device).half())


def test_a_recipe_checks_the_norms_input_and_has_its_own_weights(device):
    model = probe(nn.Identity(), device)
    model.norm = nn.Sequential(model.norm, nn.PReLU().to(device))
    amp.optimize(model, fused=True, recompute=True)
    seen = []
    model.stem.register_forward_hook(lambda _, args, output: seen.append(output))
    loss = run(model, inputs(device)).sum()
    (expected,) = torch.autograd.grad(loss, model.gain, retain_graph=True)
    for weight in model.norm.parameters():
        weight.data.add_(1)
    assert torch.equal(torch.autograd.grad(loss, model.gain, retain_graph=True)[0], expected)
    seen[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model.gain)


def by_autograd(model, norm, x):
    held = []
    norm.register_forward_hook(lambda _, args, output: held.append(output))
    return torch.autograd.grad(loss_of(run(model, x)), held)[0]


def by_a_tensor_hook(model, norm, x):
    found = []
    norm.register_forward_hook(lambda _, args, y: (y.register_hook(found.append), None)[1])
    step(model, x)
    return found[0]


def by_a_backward_hook(model, norm, x):
    found = []
    norm.register_full_backward_hook(lambda _, dx, dy: found.append(dy[0]))
    step(model, x)
    return found[0]


def by_a_global_hook(model, norm, x):
    held = {}
    with register_module_forward_hook(lambda module, args, y: held.update({module: y})):
        loss = loss_of(run(model, x))
    held[norm].retain_grad()
    loss.backward()
    return held[norm].grad


def by_a_wrapper(model, norm, x):
    held, forward = [], norm.forward
    norm.forward = lambda x: (held.append(forward(x)), held[0])[1]
    return torch.autograd.grad(loss_of(run(model, x)), held)[0]


@pytest.mark.parametrize(
    "look", [by_autograd, by_a_tensor_hook, by_a_backward_hook, by_a_global_hook, by_a_wrapper]
)
@pytest.mark.parametrize("name", ["known.0", "written.norm"])
def test_the_gradient_of_the_norms_output_is_there_for_whoever_asks(look, name, recompute, device):
    models = reference_and_fused(Net().to(device), recompute=recompute)
    found = [look(model, model.get_submodule(name), batch(device, 1)) for model in models]
    assert distance(*found) < TOLERANCE


def test_a_hook_that_is_set_after_the_activation_can_change_the_gradient(recompute, device):
    def after(y):
        result = F.silu(y)
        y.register_hook(lambda gradient: gradient * 3)
        return result

    compare(probe(after, device), inputs(device), recompute=recompute)


def test_a_hook_on_the_activation_can_change_its_input(device):
    model = Net().to(device)
    model.known[1].register_forward_pre_hook(lambda _, args: args[0] - 1)
    compare(model, batch(device, 1))


def test_a_slope_that_is_also_used_on_the_ordinary_path(device):
    class Twice(Written):
        def forward(self, x):
            return self.after(self.after(self.norm(x)) - 1)

    compare(Twice(wake(nn.GroupNorm(1, 2)), nn.PReLU()).to(device), batch(device).half())


def test_a_norm_with_two_places_and_a_norm_after_a_norm(recompute, device):
    norm = wake(nn.GroupNorm(1, 2))
    layers = (
        norm,
        nn.SiLU(),
        norm,
        nn.Conv2d(2, 2, 1),
        wake(nn.GroupNorm(1, 2)),
        nn.InstanceNorm2d(2),
    )
    compare(nn.Sequential(*layers, nn.SiLU()).to(device), batch(device).half(), recompute=recompute)


def test_a_sequence_that_changes_after_optimize(device):
    models = reference_and_fused(Net().to(device))
    for model in models:
        model.known.insert(1, nn.Tanh())
    assert distance(*(step(model, batch(device, 1)) for model in models)) < TOLERANCE


@pytest.mark.parametrize("training", [False, True])
def test_a_dropout_between_the_two(training, recompute, device):
    model = Net().to(device).train(training)
    model.known.insert(1, nn.Dropout2d(0.25).train(training))
    compare(model, batch(device), recompute=recompute)


def test_frozen_norms(recompute, device):
    model = Net().to(device)
    for part in model.stem, model.known[0], model.written.norm.bias:
        part.requires_grad_(False)
    compare(model, batch(device, 1), recompute=recompute)


@pytest.mark.parametrize("part", ["both", "norm", "activation"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_block_that_checkpoints_a_part_of_itself(part, use_reentrant, device):
    class Partly(Written):
        def forward(self, x):
            if part == "both":
                return checkpoint(super().forward, x, use_reentrant=use_reentrant)
            if part == "norm":
                return self.after(checkpoint(self.norm, x, use_reentrant=use_reentrant))
            return checkpoint(self.after, self.norm(x), use_reentrant=use_reentrant)

    found = []
    for model in reference_and_fused(
        Partly(wake(nn.GroupNorm(1, 2)), nn.SiLU()).to(device), recompute=True
    ):
        x = batch(device).half().requires_grad_()
        loss_of(run(model, x)).backward()
        found.append(torch.cat([x.grad.flatten(), model.norm.weight.grad]))
    assert distance(*found) < TOLERANCE


def test_checkpointing_with_a_hook_that_is_gone_by_backward(device):
    reference, fused = reference_and_fused(Net().to(device))
    x = batch(device, 1)
    with fused.known[0].register_forward_hook(lambda *_: None):
        output = run(lambda x: checkpoint(fused, x, use_reentrant=False), x)
    assert distance(gradients(fused, loss_of(output)), step(reference, x)) < TOLERANCE


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_an_output_that_leaves_its_block_is_an_ordinary_tensor(error, recompute, device):
    held = []

    def after(y):
        held.append(y)
        if error:
            raise error
        return y

    model = amp.optimize(Written(nn.InstanceNorm2d(2), after), fused=True, recompute=recompute)
    try:
        run(model, batch(device).half().requires_grad_())
    except KeyboardInterrupt:
        assert error
    assert type(held[0]) is torch.Tensor
    assert not torch._C._is_cow_tensor(held[0])


@pytest.mark.parametrize("backward", [False, True])
def test_activations_are_freed_without_the_garbage_collector(backward, recompute, device):
    model, x = amp.optimize(Net().to(device), fused=True, recompute=recompute), batch(device, 1)
    gc.disable()
    try:
        with Meter() as meter:
            loss = run(model, x).float().sum()
            assert meter.held(torch.float16)
            if backward:
                loss.backward()
            else:
                del loss
        assert meter.held(torch.float16) == 0
    finally:
        gc.enable()


def test_an_output_that_is_thrown_away_is_freed_at_once(device):
    def after(y):
        references.append(weakref.ref(y))
        return F.silu(y)

    references = []
    model = amp.optimize(Written(nn.InstanceNorm2d(2), after), fused=True)
    output = run(model, batch(device).half().requires_grad_())
    assert output.grad_fn.name() == "FusedNormBackward"
    assert references[0]() is None
