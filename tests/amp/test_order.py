"""A model runs its own weights with its last options, whatever else has replaced its `forward`."""

import copy
import functools
import inspect
import pickle
import random
from types import MethodType

import pytest
import torch
from accelerate import Accelerator, cpu_offload_with_hook
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from diffusers.hooks import HookRegistry, ModelHook
from monai.networks.nets import ViT
from torch import nn

from modelkit import amp
from tests.amp.models import Block, Net, batch, gradients, kept, run
from tests.marks import mostly_slow, on_old_torch
from tests.precision import Meter, distance, wake

OPTIONS = [{}, {"recompute": True}, {"float32": ""}, {"float32": "conv", "recompute": True}]
X = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def accelerator():
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


def in_place(change):
    return lambda model: (change(model), model)[1]


def offload_each(model):
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))


def add_diffusers_hooks(model):
    for module in model.modules():
        registry = HookRegistry.check_if_exists_or_initialize(module)
        if registry.get_hook("plain") is None:
            registry.register_hook(ModelHook(), "plain")


def their_moves(accelerator):
    return {
        "prepare": accelerator.prepare_model,
        "unwrap": functools.partial(accelerator.unwrap_model, keep_fp32_wrapper=False),
        "offload": lambda model: cpu_offload_with_hook(model, "cpu")[0],
        "offload each": in_place(offload_each),
        "remove": functools.partial(remove_hook_from_module, recurse=True),
        "hook": in_place(add_diffusers_hooks),
        "unhook": in_place(
            lambda model: HookRegistry.check_if_exists_or_initialize(model).remove_hook("plain")
        ),
        "deepcopy": copy.deepcopy,
        "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    }


def observe(model):
    """The output, the bytes kept, and whether the gradient reaches the model's own weights."""
    with Meter() as meter:
        output = run(model, X)
    size = meter.held() - output.nbytes
    found = torch.autograd.grad(output.float().sum(), model.conv.weight, allow_unused=True)
    return output.float().tolist(), size, found[0] is not None


def is_prepared(model):
    """Whether it brings its own autocast."""
    seen = []
    with model.conv.register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu"))):
        model(X.float())
    return seen[0]


@pytest.mark.parametrize("seed", mostly_slow(range(4), 0))
def test_any_sequence(accelerator, seed):
    generator, theirs, checked = random.Random(seed), their_moves(accelerator), 0
    for _ in range(30):
        model = wake(Block())
        stock, options, history, originals = copy.deepcopy(model), None, [], []
        for move in generator.choices([*theirs, *["optimize"] * 3, "restore"], k=9):
            history.append(move)
            if move == "optimize":
                options = generator.choice(OPTIONS)
                amp.optimize(model, **options)
            elif move == "restore":
                options, model = None, amp.restore(model)
            else:
                try:
                    stock = theirs[move](stock)
                    if not observe(stock)[2]:
                        break
                except (AttributeError, TypeError, RecursionError, pickle.PicklingError):
                    break  # accelerate or diffusers cannot do this sequence by themselves.
                before, model = model, theirs[move](model)
                if model is not before:
                    originals.append((before, options))
            for candidate, given in [*originals[-2:], (model, options)]:
                reference = Block()
                reference.load_state_dict(candidate.state_dict())
                if given is not None:
                    amp.optimize(reference, **given)
                output, size, is_trained = observe(reference)
                # The options differ by 192 bytes or more. On torch 2.7, equal runs differ by 32.
                expected = output, pytest.approx(size, abs=32), is_trained
                assert observe(candidate) == expected, history
            if is_prepared(stock):
                assert model(X).float().tolist() == observe(model)[0], history
            checked += 1
    assert checked > 150


def test_optimize_after_prepare_reaches_the_root(accelerator):
    model = Net()
    expected, lean = model(batch()), amp.optimize(copy.deepcopy(model), recompute=True)
    model = accelerator.prepare(model)
    assert torch.equal(amp.optimize(model, float32=Net)(batch()), expected)
    assert list(inspect.signature(model.forward).parameters) == ["x", "gain"]
    lean = accelerator.prepare(lean)
    amp.optimize(model, recompute=True)
    assert kept(model, dtype=torch.float32) == kept(lean, dtype=torch.float32)


def test_a_copy_after_a_removed_hook_and_prepare_trains_its_own_weights(accelerator):
    model = Net()
    cpu_offload_with_hook(model, "cpu")[1].remove()
    twin = copy.deepcopy(accelerator.prepare(amp.optimize(model, recompute=True)))
    twin(batch()).sum().backward()
    assert all(weight.grad is None for weight in model.parameters())
    assert all(weight.grad is not None for weight in twin.parameters())


def doubled(self, x):
    return 2 * Block.forward(self, x)


@pytest.mark.parametrize("has_own_forward", [False, True])
def test_a_shallow_copy_runs_its_own_children_and_weights(has_own_forward):
    model, other = wake(Block()), wake(Block())
    if has_own_forward:
        model.forward, other.forward = MethodType(doubled, model), MethodType(doubled, other)
    before, expected = (observe(amp.optimize(m, recompute=True)) for m in (model, other))
    twin, norm = copy.copy(model), copy.copy(model.norm)
    norm._parameters = dict(other.norm._parameters)
    twin._modules = {**other._modules, "norm": norm}
    assert observe(twin) == expected
    assert observe(copy.deepcopy(twin)) == expected
    assert observe(amp.restore(twin)) != expected
    assert observe(model) == before


@on_old_torch(AssertionError)  # It makes five graphs, and not three.
@pytest.mark.slow
def test_compile_regions():
    def graphs(model):
        torch._dynamo.reset()
        found = []
        regions = compile_regions(model, backend=lambda graph, _: found.append(graph) or graph)
        output = run(regions, x)[0]
        return len(found), output

    x = torch.randn(2, 1, 16, 16)
    model = ViT(1, 16, 4, 24, 48, num_layers=3, num_heads=2, spatial_dims=2)
    stock, _ = graphs(model)
    ours, output = graphs(amp.optimize(model, recompute=True))
    assert ours == stock == 3
    assert distance(gradients(model, output), gradients(model, run(model, x)[0])) < 0.02


@pytest.mark.slow
def test_blocks_of_many_classes_do_not_share_a_recompilation_limit():
    def block_class(index):
        scope = {}
        exec(f"def forward{index}(self, x): return self.conv(self.norm(x)) + {index}", scope)
        return type(f"Block{index}", (Block,), {"forward": scope[f"forward{index}"]})

    model = amp.optimize(nn.Sequential(*(block_class(i)() for i in range(12))), recompute=True)
    expected = run(model, X)
    for block in model:
        block.compile(backend="eager", fullgraph=True)
    assert distance(run(model, X), expected) < 0.02


def test_steps_run_once_under_and_over_a_users_wrapper():
    model, calls = wake(Block()), []
    expected = model(X.float())
    inner = amp.optimize(model, float32="").forward
    model.forward = lambda x: (calls.append(x.dtype), inner(x))[1]
    assert torch.equal(run(model, X), expected)
    assert torch.equal(run(amp.optimize(model, float32=""), X), expected)
    assert run(amp.optimize(model, recompute=True), X).dtype == torch.bfloat16
    assert run(amp.restore(model), X).dtype == torch.bfloat16
    assert calls == [torch.bfloat16, torch.float32, torch.bfloat16, torch.bfloat16]
