import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import (
    AlignDevicesHook,
    CpuOffload,
    add_hook_to_module,
    remove_hook_from_module,
)
from diffusers import UNet2DModel
from monai.networks.nets import BasicUNet
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)

from modelkit import module_device, module_dtype
from tests.marks import needs_newer_compile
from tests.replicas import run_replicated
from tests.wrapping import data_parallel, fsdp1, fsdp2

CPU, META = torch.device("cpu"), torch.device("meta")
KINDS = ["compute", "storage"]


def holding(parameter=None, buffer=None, attribute=None):
    module = nn.Module()
    if parameter is not None:
        module.held = nn.Parameter(parameter, requires_grad=False)
    module.register_buffer("buffer", buffer)
    module.attribute = attribute
    return module


def one(dtype, device=CPU):
    return torch.empty(1, dtype=dtype, device=device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_plain_models(kind, dtype):
    model = nn.Sequential(None, nn.ReLU(), nn.Linear(2, 2, dtype=dtype, device=META))
    assert module_dtype(model, kind=kind) == dtype
    assert module_device(model, kind=kind) == META


@pytest.mark.parametrize("kind", KINDS)
def test_through_wrappers(kind, wrap):
    model = wrap(nn.Sequential(None, nn.Linear(2, 2).double()))
    assert module_dtype(model, kind=kind) == torch.float64
    assert module_device(model, kind=kind) == CPU


def test_real_models():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)
    for model in unet, BasicUNet(2, features=[2] * 6):
        assert (module_dtype(model), module_device(model)) == (torch.float32, CPU)
        nn.Module.to(model, META, torch.bfloat16)
        assert (module_dtype(model), module_device(model)) == (torch.bfloat16, META)


WINNER, LOSER = one(torch.float16, META), one(torch.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "children",
    [
        [holding(parameter=WINNER), holding(parameter=LOSER)],
        [nn.Sequential(holding(parameter=WINNER)), holding(parameter=LOSER)],
        [holding(parameter=one(torch.int64)), holding(parameter=WINNER)],
        [holding(buffer=LOSER, attribute=LOSER), holding(parameter=WINNER)],
        [holding(buffer=one(torch.int64), attribute=LOSER), holding(buffer=WINNER)],
        [holding(attribute="text"), holding(attribute=WINNER)],
    ],
)
def test_which_tensor_decides(children, kind):
    model = nn.Sequential(*children)
    assert module_dtype(model, kind=kind) == torch.float16
    assert module_device(model, kind=kind) == META


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_dtype_that_only_stores(dtype):
    model = holding(parameter=one(dtype, META))
    assert module_dtype(model, kind="storage") == dtype
    assert module_device(model) == META
    with pytest.raises(ValueError, match="no floating tensor of 16 bits or more"):
        module_dtype(model)
    model.buffer = model.attribute = one(torch.float32)
    with pytest.raises(ValueError, match=r"but the scales of quantised weights.*Pass default="):
        module_dtype(model)
    assert module_dtype(nn.Sequential(model, holding(buffer=one(torch.half)))) == torch.half


@pytest.mark.parametrize("query", [module_dtype, module_device])
class TestBothQueries:
    @pytest.mark.parametrize("kind", KINDS)
    def test_nothing_to_go_on(self, query, kind):
        assert query(nn.ReLU(), kind=kind, default=None) is None
        assert query(nn.Linear(1, 1), kind=kind, default=None) is not None
        with pytest.raises(ValueError, match=r"ReLU holds no .*Pass default="):
            query(nn.ReLU(), kind=kind)

    def test_bad_arguments(self, query):
        with pytest.raises(ValueError, match='kind must be "compute" or "storage"'):
            query(nn.Linear(1, 1), kind="input", default=None)
        with pytest.raises(TypeError, match="but got Tensor"):
            query(LOSER, default=None)

    def test_spectral_norm_is_not_advanced(self, query):
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
        before = {key: value.clone() for key, value in model.state_dict().items()}
        query(model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_autocast_is_ignored():
    with torch.autocast("cpu", torch.bfloat16):
        assert module_dtype(nn.Linear(1, 1)) == torch.float32


class PlacesItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_module("gap", None)
        self.linear = nn.Linear(2, 2).double()
        self.register_buffer("table", torch.ones(1))

    def forward(self, x):
        return self.linear(x.to(module_device(self), module_dtype(self)))


def test_inside_a_replica(replica_device):
    model, x = PlacesItsInput().to(replica_device), torch.ones(4, 2, device=replica_device)
    with pytest.raises(StopIteration):
        next(nn.parallel.replicate(model, [0, 0])[1].parameters())
    torch.testing.assert_close(run_replicated(model, x, device=replica_device), model(x))


def test_inside_a_compiled_forward():
    counter, x = CompileCounter(), torch.ones(4, 2)
    model = PlacesItsInput()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
    assert counter.frame_count == 1
    model.bfloat16()
    assert compiled(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "place",
    ["buffer", *(pytest.param(p, marks=needs_newer_compile) for p in ["attribute", "nowhere"])],
)
def test_the_later_steps_compile_too(place):
    model = nn.Sequential(holding(**({} if place == "nowhere" else {place: one(torch.float64)})))

    def cast(x):
        return x.to(module_dtype(model, default=torch.float16))

    result = torch.compile(cast, fullgraph=True, backend="eager")(torch.ones(1))
    assert result.dtype == (torch.float16 if place == "nowhere" else torch.float64)


def test_repeated_blocks_share_one_compilation():
    counter, x = CompileCounter(), torch.ones(4, 2)
    for block in [PlacesItsInput() for _ in range(3)]:
        torch.testing.assert_close(
            torch.compile(block, fullgraph=True, backend=counter)(x), block(x)
        )
    assert counter.frame_count == 1


def test_inside_forward_in_many_threads():
    models = [PlacesItsInput().to(dtype) for dtype in [torch.float64, torch.bfloat16] * 4]
    barrier = threading.Barrier(len(models))

    def dtypes(model):
        barrier.wait(timeout=60)
        return {model(torch.ones(1, 2)).dtype for _ in range(200)}

    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(dtypes, models)) == [{torch.float64}, {torch.bfloat16}] * 4


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "shard",
    [
        lambda model: fsdp1(model, mixed_precision=MixedPrecision(torch.bfloat16)),
        lambda model: fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    ],
    ids=["fsdp1", "fsdp2"],
)
def test_inside_a_sharded_forward(shard, compiled, process_group):
    model = PlacesItsInput()
    if compiled:
        model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert shard(model)(torch.ones(4, 2)).dtype == torch.bfloat16


def test_fsdp1_can_evaluate_in_full_precision(process_group, monkeypatch):
    monkeypatch.setenv("FSDP_USE_FULL_PREC_IN_EVAL", "1")
    model = fsdp1(nn.Linear(2, 2), mixed_precision=MixedPrecision(torch.bfloat16))
    for training, dtype in (True, torch.bfloat16), (False, torch.float32):
        assert module_dtype(model.train(training)) == dtype
        assert model(torch.ones(1, 2, dtype=dtype)).dtype == dtype


@pytest.mark.cuda
def test_fsdp_computes_on_the_gpu_while_its_weights_are_on_the_cpu(process_group):
    first = FullyShardedDataParallel(nn.Linear(2, 2), cpu_offload=CPUOffload(True), device_id=0)
    mesh = init_device_mesh("cuda", (1,))
    second = fully_shard(nn.Linear(2, 2), mesh=mesh, offload_policy=CPUOffloadPolicy())
    for model in first, second:
        assert module_device(model) == torch.device("cuda:0")
        assert module_device(model, kind="storage") == CPU


def test_fsdp_is_asked_for_its_device(process_group, monkeypatch):
    """The same without a GPU: "cpu:0" stands for the accelerator."""
    device = torch.device("cpu:0")
    monkeypatch.setattr(torch.cpu, "current_device", lambda: device)
    first = FullyShardedDataParallel(nn.Linear(2, 2), device_id=device)
    second = fsdp2(nn.Linear(2, 2))
    monkeypatch.setattr(fully_shard.state(second), "_device", device)
    for model in first, second:
        assert (module_device(model), module_device(model, kind="storage")) == (device, CPU)


def test_a_submodule_cannot_see_its_parents_policy(process_group):
    model = fsdp2(nn.Sequential(nn.Linear(2, 2)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert (module_dtype(model), module_dtype(model[0])) == (torch.bfloat16, torch.float32)


def test_the_last_hook_of_a_chain_has_the_last_say():
    model = nn.Linear(2, 2)
    for device in "cuda:1", "cuda:2", None:
        hook = AlignDevicesHook() if device is None else CpuOffload(device)
        add_hook_to_module(model, hook, append=True)
    assert module_device(model) == torch.device("cuda:2")
    remove_hook_from_module(model)
    assert module_device(model) == CPU


@pytest.mark.parametrize(
    ("attribute", "patterns"),
    [
        ("_keep_in_fp32_modules", ["block.gate"]),
        ("_keep_in_fp32_modules", "gate"),
        ("_keep_in_fp32_modules_strict", {"block*weight"}),
        ("adapter_layer_names", ("gate",)),
    ],
)
def test_float32_exceptions(attribute, patterns):
    def declaring():
        gate = nn.ModuleDict({"gate": nn.Linear(1, 1, bias=False)})
        module = nn.ModuleDict({"block": data_parallel(gate)})
        setattr(module, attribute, patterns)
        return module

    half = nn.Linear(1, 1).half()
    assert module_dtype(nn.Sequential(declaring(), half)) == torch.float16
    # They decide when there is nothing else, when they are not float32, and outside their scope.
    assert module_dtype(nn.Sequential(declaring(), holding(buffer=WINNER))) == torch.float32
    assert module_dtype(nn.Sequential(declaring().double(), half)) == torch.float64
    outside = nn.ModuleDict({"block": declaring().block})
    assert module_dtype(nn.Sequential(declaring(), outside, half)) == torch.float32


@pytest.mark.parametrize("query", [module_dtype, module_device])
def test_the_search_stops_at_the_first_weight(query):
    class Untouchable(nn.Module):
        def __getattribute__(self, name):
            assert name.startswith("__") or not armed, f"read {name}"
            return super().__getattribute__(name)

    armed = False
    model = nn.Sequential(nn.Linear(1, 1), Untouchable())
    armed = True
    assert query(model) in (torch.float32, CPU)
