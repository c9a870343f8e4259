import copy
import dataclasses
import gc
import pickle
import random
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from monai.networks.blocks import SABlock
from torch import nn
from torch.nn.modules import module as module_globals
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import modelkit.adapters.diffusers
import modelkit.adapters.monai
from modelkit import amp
from tests import workloads
from tests.amp.architectures import ARCHITECTURES
from tests.amp.models import Net, batch, gradients, run
from tests.audit.models import records, slow
from tests.marks import needs_simulation
from tests.precision import Meter, outputs_of
from tests.wrapping import fsdp2

F16, F32 = torch.float16, torch.float32
PREPARE = {
    "stock": lambda model: model,
    "optimised": amp.optimize,
    "recomputed": lambda model: amp.optimize(model, recompute=True),
}
LAST_IS_FAST = [slow("stock"), slow("optimised"), "recomputed"]


def total(report):
    return sum(report.saved_bytes.values()) + sum(report.weight_bytes.values())


def metered(model, args):
    """By the meter: what is freed when the graph is. That leaves out the model's own weights."""
    with Meter() as meter:
        result = run(model, *(arg.clone() for arg in args), dtype=F16)
        nodes = [output.grad_fn for output in outputs_of(result)]
        del result
    held = {dtype: meter.held(dtype) for dtype in (F16, F32)}
    del nodes
    return {dtype: size - meter.held(dtype) for dtype, size in held.items()}


def assert_agrees(model, args, reference=None):
    report, expected = amp.audit(model, args), metered(reference or model, args)
    # The meter sees a recipe's copies of norm weights, but not the weights themselves.
    assert 0 <= expected[F32] - report.saved_bytes[F32] <= report.weight_bytes.get(F32, 0)
    assert report.saved_bytes[F16] + report.weight_bytes[F16] == expected[F16]
    return report


def test_each_figure_of_a_small_model():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.SiLU(), nn.Linear(16, 4))
    report = amp.audit(model, (torch.ones(10, 8),))
    statistics = 2 * 10 * 4
    assert report.saved_bytes_by_module == {
        "0": {F16: 10 * 8 * 2},
        "1": {F32: 2 * 10 * 16 * 4 + statistics},
        "3": {F16: 10 * 16 * 2},
    }
    assert report.weight_bytes_by_module == {"1": {F32: 2 * 16 * 4}, "3": {F16: 16 * 4 * 2}}
    assert report.saved_bytes == {F32: 1360, F16: 480}
    assert report.weight_bytes[F16] == 128
    assert report.upcasts == [amp.Upcast("layer_norm", "LayerNorm", {"1": 1360})]
    assert report.advice == "modelkit.amp.optimize(model, recompute=True)"
    assert report.advised_bytes == 10 * 8 * 2 + 10 * 16 * 2
    assert pickle.loads(pickle.dumps(report)) == report
    assert dataclasses.asdict(report)["upcasts"][0]["op"] == "layer_norm"
    assert repr(report).endswith(f"keeps 480 B, not 1,840.\nTo keep less: {report.advice}")
    assert "CPU autocast has other rules" in str(report)
    assert 'simulate="cuda"' in str(report)


@pytest.mark.parametrize("prepare", LAST_IS_FAST)
@pytest.mark.parametrize(
    "name",
    [
        slow("MONAI DiffusionModelUNet 3D"),
        "MONAI SegResNet",
        slow("diffusers UNet2DConditionModel"),
        "other GPT-2",
    ],
)
def test_it_agrees_with_the_meter(name, prepare):
    model, args = ARCHITECTURES[name]()
    report = assert_agrees(PREPARE[prepare](model), args)
    by_module = report.saved_bytes_by_module.values()
    assert sum(sizes.get(F16, 0) for sizes in by_module) == report.saved_bytes[F16]


@pytest.mark.slow
@pytest.mark.parametrize("prepare", ["stock", "recomputed"])
def test_wrapped_models_agree_and_still_train(wrap, prepare):
    model = PREPARE[prepare](Net())
    reference = copy.deepcopy(model)
    wrapped = wrap(model)
    report, bare = amp.audit(wrapped, batch(16)), amp.audit(reference, batch(16))
    layers = {type(layer).__name__ for layer in wrapped.modules()}
    if any("CheckpointWrapper" in name for name in layers):
        assert report.saved_bytes == {F32: batch(16).nbytes}
    elif "OffloadWrapper" not in layers:
        assert (report.saved_bytes_by_module, report.model) == (bare.saved_bytes_by_module, "Net")
    run(wrapped).float().square().mean().backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    torch.testing.assert_close(found, gradients(reference, run(reference)), atol=0.01, rtol=0.05)


@pytest.mark.usefixtures("process_group")
def test_fsdp2():
    model = Net()
    reference = copy.deepcopy(model)
    for unit in *model.blocks, model:
        fsdp2(unit)
    weights = list(model.parameters())
    assert amp.audit(model, batch()).saved_bytes == amp.audit(reference, batch()).saved_bytes
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    run(model).float().square().mean().backward()
    found = torch.cat([weight.grad.full_tensor().flatten() for weight in weights])
    assert torch.equal(found, gradients(reference, run(reference)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_blocks(use_reentrant):
    model = Net()
    whole = total(amp.audit(model, batch()))
    for block in model.blocks:
        block.forward = lambda x, forward=block.forward: checkpoint(
            forward, x, use_reentrant=use_reentrant
        )
    report = assert_agrees(model, (batch(),))
    assert total(report) < whole
    assert not any("norm" in name for name in report.saved_bytes_by_module)


def test_a_storage_counts_once_and_caches_do_not_count():
    class Twice(nn.Module):
        def forward(self, x, *, other):
            self.cache = x.detach() + 1
            return {"result": torch.distributions.Normal(x[:2] * other[2:], 1)}

    x = torch.ones(4, 8, requires_grad=True)
    assert amp.audit(Twice(), x, {"other": x}).saved_bytes == {F32: x.nbytes}


def test_upcasts_are_ranked_by_what_they_cause_downstream():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
            self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(2))
            self.table = torch.ones(8)

        def forward(self, x):
            for layer, norm in zip(self.layers, self.norms, strict=False):
                x = norm(layer(x))
            x = self.layers[2](x)
            total = x.softmax(-1).detach().sum()
            x = x + self.table
            for _ in range(5):
                x = x.sin()
            return x + total

    report = amp.audit(Leaky(), torch.ones(100, 8))
    assert report.upcasts == [
        amp.Upcast("add", "Leaky", {"": 5 * 3200}),
        amp.Upcast("layer_norm", "LayerNorm", {"norms.0": 4000, "norms.1": 4000}),
        amp.Upcast("softmax", "Leaky", {"": 0}),
    ]
    assert "(the model itself)" in str(report)


def test_a_report_fits_a_screen():
    model, args = ARCHITECTURES["diffusers AutoencoderKL"]()
    for _ in "with advice", "and without":
        lines = str(amp.audit(model, args)).splitlines()
        assert len(lines) < 35
        # Code is never wrapped, so that it can be copied.
        assert max(len(line) for line in lines if not line.startswith("To keep less")) <= 100
        modelkit.adapters.diffusers.optimize(model, recompute=True)


def test_no_advice_where_none_would_help():
    block = SABlock(8, 1, save_attn=True)
    assert amp.audit(block, torch.ones(1, 64, 8)).upcasts[0].bytes > 0
    assert amp.audit(block, torch.ones(1, 64, 8)).advice is None
    assert "To keep less" not in str(amp.audit(nn.Linear(2, 2), torch.ones(2)))


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 4, max_norm=0.1)
        self.norm = nn.BatchNorm1d(4)
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.frozen = nn.Dropout().eval()
        self.log, self.calls = [], 0
        self.caches = {"nested": {}, "space": SimpleNamespace()}
        self.generator = torch.Generator()

    def forward(self, tokens, scale, error=None):
        self.calls += 1
        self.caches["nested"][1] = self.caches["space"].last = tokens + 1
        torch.rand(1, generator=self.generator)
        self.log.append(random.random() + numpy.random.rand())
        self.register_buffer("late", torch.ones(1))
        self.frozen.train()
        self.norm.bias.data = self.norm.bias.data + 1
        x = self.frozen(self.linear(self.norm(self.embed(tokens)))) * scale.mul_(2)
        if error:
            raise error
        return x


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("simulate", [None, pytest.param("cuda", marks=needs_simulation)])
def test_it_leaves_no_trace(error, simulate):
    def state():
        tensors = [*model.state_dict(keep_vars=True).values(), *args]
        return (
            [(id(tensor), tensor.tolist(), tensor.grad is None) for tensor in tensors],
            [(module.training, list(vars(module))) for module in model.modules()],
            (model.calls, list(model.log), random.getstate(), str(numpy.random.get_state())),
            (torch.get_rng_state().tolist(), model.generator.get_state().tolist()),
            repr(model.caches),
            (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
            (
                len(module_globals._global_forward_hooks),
                len(module_globals._global_forward_pre_hooks),
            ),
            (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        )

    model, args = Restless(), (torch.arange(4), torch.ones(1))
    before = state()
    if error:
        with pytest.raises(error):
            amp.audit(model, args, {"error": error}, dtype=torch.bfloat16, simulate=simulate)
    else:
        assert amp.audit(model, args, dtype=torch.bfloat16, simulate=simulate).saved_bytes
    assert state() == before
    model(*args)
    assert state() != before


def test_a_cache_among_the_inputs_is_put_back():
    model, args = ARCHITECTURES["other GPT-2"]()
    cache = transformers.DynamicCache()
    model.model(*args, past_key_values=cache)
    amp.audit(model.model, args, {"past_key_values": cache})
    assert cache.get_seq_length() == 24


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(mode):
    model = Net()
    expected = amp.audit(model, batch())
    with mode():
        model(batch())
        assert amp.audit(model, batch()) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": len}, TypeError, "torch.nn.Module"),
        ({"args": {"x": 1}}, TypeError, "kwargs=batch"),
        ({"kwargs": [1]}, TypeError, "kwargs a mapping"),
        ({"dtype": torch.float64}, ValueError, "dtype must be"),
        ({"simulate": True}, ValueError, "simulate must be"),
        ({"model": nn.LazyLinear(2)}, ValueError, "weight is lazy"),
        ({"model": nn.Linear(2, 2, device="meta")}, ValueError, "meta device.*simulate"),
    ],
    ids=str,
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        amp.audit(**{"model": nn.Linear(2, 2), "args": torch.ones(2), **arguments})


def test_tied_buffers_a_tensor_subclass_and_a_frozen_heap():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[1].running_mean = model[0].running_mean
    model.register_forward_hook(
        lambda *_: seen().append(model[0].running_mean is model[1].running_mean)
    )
    seen, x = records(), torch.randn(4, 2, requires_grad=True)
    gc.freeze()
    try:
        amp.audit(model, x)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert set(seen()) == {True}
    pair = TwoTensor(x.detach(), x.detach().clone()).requires_grad_()
    assert amp.audit(nn.SiLU(), pair).saved_bytes == {F32: 2 * x.nbytes}


class TestSimulation:
    @needs_simulation
    def test_a_boolean_mask_and_unbatched_attention(self):
        class Attend(nn.Module):
            def forward(self, x, mask=None):
                return nn.functional.scaled_dot_product_attention(x, x, x, mask)

        x, matrix = torch.ones(1, 8, 256, 16, requires_grad=True), 8 * 256 * 256 * 2
        masked = x, torch.ones(256, 256, dtype=torch.bool)
        assert total(amp.audit(Attend(), masked, simulate="cuda")) < matrix
        assert total(amp.audit(Attend(), x[0], simulate="cuda")) > matrix

    @needs_simulation
    def test_the_figures_of_a_real_gpu(self):
        with torch.device("meta"):
            model, args = workloads.monai_3d()
        report = amp.audit(model, args, simulate="cuda")
        found = [(report.saved_bytes[d] + report.weight_bytes[d]) / 2**20 for d in (F32, F16)]
        assert list(map(round, found)) == [8048, 3840]
        assert [upcast.op for upcast in report.upcasts[:2]] == ["group_norm", "softmax"]
        assert "CPU autocast" not in str(report)

    @needs_simulation
    @pytest.mark.parametrize("prepare", LAST_IS_FAST)
    @pytest.mark.parametrize("name", ["MONAI SegResNet", slow("diffusers UNet2DModel")])
    def test_it_agrees_with_cudas_rules_on_real_tensors(self, name, prepare):
        model, args = ARCHITECTURES[name]()
        PREPARE[prepare](model)
        real, fake = amp.audit(model, args), amp.audit(model, args, simulate="cuda")
        assert total(fake) == pytest.approx(total(real), rel=0.02)

    @needs_simulation
    @pytest.mark.parametrize(
        ("width", "padded", "is_fused"), [(16, False, True), (16, True, True), (6, True, False)]
    )
    def test_attention_is_fused_where_a_gpu_fuses_it(self, width, padded, is_fused):
        layer = nn.TransformerEncoderLayer(width, 1, 8, dropout=0, batch_first=True)
        mask = torch.zeros(1, 512, dtype=torch.bool) if padded else None
        args = torch.ones(1, 512, width), None, mask
        assert (total(amp.audit(layer, args, simulate="cuda")) < 512 * 512 * 2) == is_fused

    @pytest.mark.cuda
    @pytest.mark.parametrize("prepare", PREPARE)
    def test_it_agrees_with_a_gpu(self, prepare):
        model = PREPARE[prepare](Net())
        fake = amp.audit(model, batch(), simulate="cuda")
        assert amp.audit(model.cuda(), batch().cuda()).saved_bytes == fake.saved_bytes

    @needs_simulation
    @pytest.mark.parametrize(
        "read", [lambda x: bool(x.sum() > 0), torch.nonzero, lambda x: x.detach().cpu().numpy()]
    )
    def test_a_model_that_reads_values(self, read):
        class Branch(nn.Module):
            def forward(self, x):
                return read(x)

        model = nn.Sequential(nn.Linear(2, 2), Branch())
        amp.audit(model[0], torch.ones(2), simulate="cuda")
        with pytest.raises(RuntimeError, match=r"^1 \(Branch\) reads or branches on the values"):
            amp.audit(model, torch.ones(2), simulate="cuda")

    @needs_simulation
    @pytest.mark.filterwarnings("ignore:Accessing the data pointer")
    def test_what_cannot_be_simulated(self):
        with pytest.raises(ValueError, match="0 is sharded, offloaded or scripted"):
            amp.audit(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), simulate="cuda")
        if not torch.cuda.is_available():
            with pytest.raises(RuntimeError, match="LSTM calls into the GPU's driver"):
                amp.audit(nn.LSTM(2, 2), torch.ones(1, 2), simulate="cuda")

    def test_builds_that_would_abort_are_refused(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.delattr(torch._C, "_ensureCUDADeviceGuardSet", raising=False)
        with pytest.raises(RuntimeError, match=r"needs torch 2\.10"):
            amp.audit(nn.Linear(2, 2), torch.ones(2), simulate="cuda")
        monkeypatch.setattr(torch.version, "cuda", None)
        with pytest.raises(RuntimeError, match="needs a CUDA build"):
            amp.audit(nn.Linear(2, 2), torch.ones(2), simulate="cuda")


def test_numpy_is_not_needed(monkeypatch):
    model, args = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), (torch.ones(3, 2),)
    expected = amp.audit(model, args).saved_bytes
    monkeypatch.setitem(sys.modules, "numpy.random", None)
    assert amp.audit(model, args).saved_bytes == expected
