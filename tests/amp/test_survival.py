"""An optimised model is still the same model, to every tool that copies, wraps or traces it."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState
from diffusers.hooks import apply_layerwise_casting
from monai.data import MetaTensor
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import modelkit
from modelkit import amp
from tests.amp.models import Net, batch, gradients, kept, run
from tests.marks import mostly_slow, needs_newer_compile
from tests.precision import distance
from tests.replicas import run_replicated
from tests.wrapping import NESTINGS, fsdp2


@pytest.fixture(params=[False, True], ids=["kept", "recomputed"])
def optimize(request):
    return lambda model: amp.optimize(model, float32="head.2", recompute=request.param)


def test_weights_names_types_and_hooks_are_unchanged(optimize):
    model, calls = Net(), []
    stock = copy.deepcopy(model)
    weights, types = list(model.parameters()), [type(module) for module in model.modules()]
    optimiser = torch.optim.SGD(weights, lr=0.1)
    norm = model.blocks[0].norm
    norm.register_forward_pre_hook(lambda _, args: calls.append(args[0].dtype))
    assert optimize(model) is model
    norm.register_forward_hook(lambda _, __, output: calls.append(output.dtype))
    norm.register_full_backward_hook(lambda _, __, grads: calls.append(grads[0].dtype))

    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert [type(module) for module in model.modules()] == types
    assert (repr(model), list(model.state_dict())) == (repr(stock), list(stock.state_dict()))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert inspect.signature(norm.forward) == inspect.signature(stock.blocks[0].norm.forward)
    run(model).sum().backward()
    optimiser.step()
    assert calls == [torch.bfloat16] * 3
    assert not torch.equal(norm.weight, stock.blocks[0].norm.weight)
    stock.load_state_dict(model.state_dict())
    assert torch.equal(model(batch()), stock(batch()))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_optimised_and_independent(optimize, clone):
    model = Net()
    stock_size = kept(model)
    expected, size = run(optimize(model)), kept(model)
    twin = clone(model)
    assert torch.equal(run(twin), expected)
    assert kept(twin) == size < stock_size
    for weight in twin.parameters():
        weight.data.mul_(2)
    assert torch.equal(run(twin), run(optimize(amp.restore(clone(twin)))))
    assert kept(amp.restore(twin)) == stock_size
    assert torch.equal(run(model), expected)
    assert kept(model) == size


def test_restore_leaves_nothing_and_a_second_call_replaces_the_first():
    model = Net()
    names, expected = [list(vars(module)) for module in model.modules()], run(model)
    size = kept(amp.optimize(copy.deepcopy(model)))
    amp.optimize(amp.optimize(model, float32="blocks", recompute=True))
    with pytest.raises(AttributeError, match=r"torch\.jit\.script, call modelkit\.amp\.restore"):
        torch.jit.script(copy.deepcopy(model.blocks[0]))
    assert kept(model) == size
    assert amp.restore(amp.restore(model)) is model
    assert [list(vars(module)) for module in model.modules()] == names
    assert torch.equal(run(model), expected)
    assert b"modelkit" not in pickle.dumps(model)
    x = torch.randn(1, 4, 2, 2)
    assert torch.equal(torch.jit.script(model.blocks[0])(x), model.blocks[0](x))


def test_bad_arguments_and_nothing_to_do():
    for function in amp.optimize, amp.restore:
        with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
            function(Net)
    with pytest.raises(TypeError, match="recompute must be True or False"):
        amp.optimize(Net(), recompute="no")
    with pytest.warns(UserWarning, match="Linear has nothing to optimise") as caught:
        amp.optimize(nn.Linear(1, 1), recompute=True)
    assert caught[0].filename == __file__


def test_a_replica_uses_its_own_weights(optimize, replica_device):
    model = optimize(Net().to(replica_device))
    x = batch(4).to(replica_device)
    with torch.autocast(replica_device.type, torch.float16):
        output, expected = run_replicated(model, x, device=replica_device), model(x)
        replica = nn.parallel.replicate(model, [0, 0], detach=True)[1]
        replica.head[3].weight = torch.zeros_like(replica.head[3].weight)
        assert torch.equal(replica(x)[0, 0, 0], model.head[4].bias.half())
    assert distance(output, expected) < 2e-3
    assert distance(gradients(model, output), gradients(model, expected)) < 5e-3


def test_a_replica_is_freed_without_the_garbage_collector(optimize, replica_device):
    model = optimize(Net().to(replica_device))
    gc.disable()
    try:
        norm = nn.parallel.replicate(model, [0, 0])[1].blocks[0].norm
        reference, forward = weakref.ref(norm), norm.forward
        del norm
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="outlived its DataParallel replica"):
        forward(batch())


@pytest.mark.parametrize(
    "wrap", mostly_slow(NESTINGS, *(n for n in NESTINGS if "compile" not in n)), indirect=True
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_wrappers(optimize, wrap, order):
    model = Net()
    reference = optimize(copy.deepcopy(model))
    wrapped = wrap(optimize(model)) if order == "before" else optimize(wrap(model))
    output, expected = run(wrapped), run(reference)
    output.float().square().mean().backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert distance(output, expected) < 0.01
    assert distance(found, gradients(reference, expected)) < 0.02
    assert list(modelkit.state_dict(wrapped)) == list(reference.state_dict())
    assert run(model.blocks[0].norm, torch.randn(2, 4).bfloat16()).dtype == torch.bfloat16
    amp.restore(wrapped)
    assert run(model.blocks[0].norm, torch.randn(2, 4).bfloat16()).dtype == torch.float32


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("recompute", [False, True])
def test_fsdp2(order, param_dtype, recompute):
    model = Net()
    reference = amp.optimize(copy.deepcopy(model)).to(param_dtype)
    if order == "before":
        amp.optimize(model, recompute=recompute)
    # With the norms on their own, their weights are gone before the convolution's backward runs.
    for unit in *(block.norm for block in model.blocks), model.head[0], *model.blocks, model:
        fsdp2(unit, mp_policy=MixedPrecisionPolicy(param_dtype), reshard_after_forward=True)
    if order == "after":
        amp.optimize(model, recompute=recompute)
    output, expected = run(model), run(reference)
    output.float().square().mean().backward()
    found = torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()])
    assert torch.equal(output, expected)
    assert distance(found, gradients(reference, expected)) < 1e-3


def test_grad_scaler_and_channels_last(optimize, device):
    model = Net().to(device, memory_format=torch.channels_last)
    x = batch().to(device, memory_format=torch.channels_last)
    expected = gradients(model, model(x))
    optimiser = torch.optim.SGD(optimize(model).parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(run(model, x, dtype=torch.float16).float().square().mean()).backward()
    scaler.step(optimiser)
    scaler.update()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert scaler.get_scale() == 1024
    assert distance(found, expected) < 0.01


def test_meta_tensors(optimize):
    model = optimize(Net())
    x = MetaTensor(batch(16), meta={"patient": 7})
    output, expected = run(model, x), run(model, batch(16))
    assert (type(output), output.meta["patient"]) == (MetaTensor, 7)
    assert torch.equal(output.as_tensor(), expected)
    assert torch.equal(gradients(model, output), gradients(model, expected))
    assert kept(model, x) < kept(model) * 1.02


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(optimize, use_reentrant):
    model = optimize(Net())
    expected = gradients(model, run(model))
    with torch.autocast("cpu"):
        output = checkpoint(model, batch().requires_grad_(), use_reentrant=use_reentrant)
    output.float().square().mean().backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert distance(found, expected) < 1e-3


@pytest.mark.parametrize("backend", mostly_slow(["aot_eager", "inductor"], "aot_eager"))
def test_compile_with_a_full_graph(backend):
    model = amp.optimize(Net(), float32="head.2", recompute=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    output, expected = run(compiled, dtype=torch.float16), run(model, dtype=torch.float16)
    assert distance(output, expected) < 5e-3
    assert distance(gradients(model, output), gradients(model, expected)) < 5e-3


@pytest.mark.slow
def test_a_compiled_model_follows_optimize_and_restore(optimize):
    model = nn.Sequential(Net(), nn.GroupNorm(2, 4))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert run(compiled).dtype == torch.float32
    amp.optimize(compiled)
    assert run(compiled).dtype == torch.bfloat16
    amp.optimize(compiled, float32="1")
    assert run(compiled).dtype == torch.float32
    amp.optimize(compiled)
    assert run(compiled).dtype == torch.bfloat16
    amp.restore(compiled)
    assert run(compiled).dtype == torch.float32


def test_compiled_blocks_inside_an_eager_model(optimize):
    model = optimize(Net())
    expected = gradients(model, run(model))
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert distance(gradients(model, run(model)), expected) < 0.02


@pytest.mark.parametrize("strict", [False, True])
def test_export(optimize, strict, request):
    if strict and request.node.callspec.params["optimize"]:  # With recompute.
        request.applymarker(needs_newer_compile)
    model = optimize(Net())
    program = torch.export.export(model, (batch(), 2.0), strict=strict)
    assert torch.equal(program.module()(batch(), 2.0), model(batch(), 2.0))


def test_tracing(optimize):
    model = optimize(Net())
    assert torch.equal(torch.jit.trace(model, batch())(batch()), model(batch()))
    traced = torch.fx.symbolic_trace(model)
    assert torch.equal(run(traced), run(model))


def test_parametrisation_before_and_after(optimize):
    model = Net()
    parametrize.register_parametrization(model.blocks[0].norm, "weight", nn.Tanh())
    optimize(model)
    parametrize.register_parametrization(model.blocks[1].norm, "weight", nn.Tanh())
    x = torch.randn(2, 4, 8, 8).bfloat16()
    for block in model.blocks:
        assert run(block.norm, x).dtype == torch.bfloat16
        assert distance(run(block.norm, x), block.norm(x.float())) < 0.01


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_prepare_and_unwrap(optimize, order):
    model = Net()
    reference = optimize(copy.deepcopy(model))
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    try:
        if order == "before":
            prepared = accelerator.prepare(optimize(model))
            assert list(inspect.signature(prepared.forward).parameters) == ["x", "gain"]
        else:
            prepared = optimize(accelerator.prepare(model))
        assert torch.equal(prepared(batch()), run(reference).float())
        assert kept(prepared, dtype=torch.float32) < kept(reference) * 1.2
        bare = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(bare(batch()), reference(batch()))
    assert torch.equal(run(amp.restore(bare)), run(amp.restore(reference)))


@pytest.mark.parametrize("order", ["before", "after"])
def test_offloading_hooks(optimize, order):
    model = Net()
    stock, reference = copy.deepcopy(model), optimize(copy.deepcopy(model))
    if order == "before":
        optimize(model)
    cpu_offload(model, torch.device("cpu"))
    if order == "after":
        optimize(model)
    assert model.blocks[0].norm.weight.is_meta
    assert torch.equal(run(model), run(reference))
    assert torch.equal(model(batch()), stock(batch()))
    assert torch.equal(run(amp.restore(model)), run(stock))
    assert torch.equal(run(optimize(model)), run(reference))
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(run(optimize(model)), run(reference))
    assert torch.equal(run(amp.restore(model)), run(stock))


def test_layerwise_casting():
    model = Net()
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.bfloat16)
    with pytest.raises(ValueError, match="stem is to run in float32"):
        amp.optimize(model, float32="stem")
    expected = run(model)
    assert distance(run(amp.optimize(model, recompute=True)), expected) < 0.02


def test_a_replica_keeps_a_forward_that_was_wrapped_later(replica_device):
    norm = amp.optimize(nn.LayerNorm(2).to(replica_device))
    optimised = norm.forward
    norm.forward = lambda x: optimised(x) + 1
    x = torch.randn(4, 2, device=replica_device)
    torch.testing.assert_close(run_replicated(norm, x, device=replica_device), optimised(x) + 1)


def test_a_parametrised_module_is_freed():
    norm = nn.GroupNorm(1, 2)
    parametrize.register_parametrization(norm, "weight", nn.Identity())
    reference = weakref.ref(amp.optimize(norm))
    del norm
    gc.collect()
    assert reference() is None
