"""The adapters' blocks and MONAI's MetaTensor on the fused path."""

import copy
from unittest import mock

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiResBlock
from monai.data import MetaTensor, set_track_meta
from monai.networks.blocks import Convolution, ResBlock, UnetBasicBlock, UnetResBlock
from monai.networks.nets.autoencoderkl import AEKLResBlock
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock

import modelkit
from modelkit import amp
from modelkit.adapters import diffusers, monai
from modelkit.adapters.monai._blocks import KNOWN_BLOCKS
from modelkit.amp._fused import launch
from tests import workloads
from tests.amp.models import kept
from tests.fused.models import Net, batch, gradients, loss_of, run
from tests.marks import mostly_slow, needs_simulation
from tests.precision import cuda_rules, distance, errors, train_step, wake


def resnet_block(norm):
    return ResnetBlock2D(in_channels=4, temb_channels=3, groups=2, time_embedding_norm=norm)


# With the activation that each norm's kernel computes.
BLOCKS = {
    "resnet": (lambda: resnet_block("default"), ["silu", "silu"]),
    "resnet, scale_shift": (lambda: resnet_block("scale_shift"), ["silu", "none"]),
    "diffusion": (lambda: DiffusionUNetResnetBlock(2, 4, 3, norm_num_groups=2), ["silu", "silu"]),
    "segresnet": (lambda: ResBlock(2, 4, ("group", {"num_groups": 2})), ["relu", "relu"]),
    "basic": (lambda: UnetBasicBlock(2, 4, 2, 3, 1, "instance"), ["leaky", "leaky"]),
    "residual": (lambda: UnetResBlock(2, 4, 2, 3, 1, "instance"), ["leaky", "none", "none"]),
    "autoencoder": (lambda: AEKLResBlock(2, 4, 2, 1e-6, 4), ["silu", "silu"]),
    "maisi": (lambda: MaisiResBlock(3, 4, 2, 1e-6, 4, 1, 0), ["silu", "silu"]),
    "ADN": (lambda: Convolution(2, 4, 2, dropout=0.0), ["leaky"]),
}


def adapter_for(model):
    return diffusers if type(model).__module__.startswith("diffusers") else monai


def test_each_known_block_is_tested():
    assert KNOWN_BLOCKS.keys() <= {type(make()) for make, _ in BLOCKS.values()}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_known_block_computes_no_output_that_is_thrown_away(name, recompute, device):
    make, kinds = BLOCKS[name]
    block = wake(make()).to(device)
    args = [
        torch.randn(1, 4, *([4, 4, 4] if name == "maisi" else [8, 8])).to(device).half().float()
    ]
    args += [torch.randn(1, 3).to(device)] * name.startswith(("resnet", "diffusion"))
    expected = block(*args)
    expected = expected, gradients(block, loss_of(expected))
    adapter_for(block).optimize(block, fused=True, recompute=recompute)
    with mock.patch.object(launch, "norm", wraps=launch.norm) as norm:
        output = run(lambda x: block(x, *args[1:]), args[0].half())
    assert [call.args[-2] for call in norm.call_args_list] == kinds
    assert max(map(distance, (output, gradients(block, loss_of(output))), expected)) < 4e-3


def test_a_known_block_with_another_activation(device):
    block = UnetBasicBlock(2, 2, 2, 3, 1, "instance").to(device)
    monai.optimize(block, fused=True).lrelu = torch.jit.script(torch.nn.SiLU())
    assert distance(run(block, batch(device, 1)), block(batch(device, 1))) < 3e-3


def test_advice_names_the_adapter_that_knows_the_blocks(device):
    model = monai.optimize(UnetBasicBlock(2, 2, 2, 3, 1, "instance").to(device), fused=True)
    advice = amp.audit(model, batch(device, 1)).advice
    assert advice == "modelkit.adapters.monai.optimize(model, recompute=True, fused=True)"
    assert eval(advice, {"modelkit": modelkit, "model": model}) is model


@pytest.mark.parametrize("is_batch", [False, True])
def test_meta_tensors_reach_the_kernel_and_keep_their_metadata(
    is_batch, recompute, device, launches
):
    model, plain = amp.optimize(Net().to(device), fused=True, recompute=recompute), batch(device, 1)
    x = MetaTensor(plain, affine=2 * torch.eye(4), meta={"patient": 7})
    x.is_batch = is_batch
    expected = run(model, plain)
    wanted, counts = gradients(model, loss_of(expected)), launches.copy()
    output = run(model, x)
    assert torch.equal(gradients(model, loss_of(output)), wanted)
    assert launches == counts + counts
    assert (type(output), output.meta["patient"], output.is_batch) == (MetaTensor, 7, is_batch)
    assert torch.equal(output.affine, x.affine)
    assert torch.equal(output.as_tensor(), expected)
    assert kept(model, x, of=torch.bfloat16) == kept(model, plain, of=torch.bfloat16)


@needs_simulation
def test_a_simulated_audit_of_meta_tensors(recompute):
    model, x = amp.optimize(Net(), fused=True, recompute=recompute), batch("cpu")
    found, expected = (amp.audit(model, each, simulate="cuda") for each in (MetaTensor(x), x))
    ordinary = amp.audit(amp.optimize(model, recompute=recompute), x, simulate="cuda")
    assert found.saved_bytes == expected.saved_bytes != ordinary.saved_bytes


def test_meta_tensors_without_tracking(device):
    model = amp.optimize(torch.nn.InstanceNorm2d(2), fused=True)
    x = MetaTensor(batch(device, 1).half())
    set_track_meta(False)
    try:
        assert type(run(model, x)) is torch.Tensor
    finally:
        set_track_meta(True)


def in_layout(model, args, is_last):
    if is_last:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        model.to(memory_format=formats[args[0].dim()])
    return model


@pytest.mark.parametrize("is_last", [False, True], ids=["contiguous", "channels last"])
@pytest.mark.parametrize(
    "workload",
    mostly_slow(workloads.TARGETS, workloads.segresnet),
    ids=lambda workload: workload.__name__,
)
def test_every_norm_of_a_workload_takes_a_kernel(workload, is_last, stand_ins):
    """Nothing is computed, since the interpreter would take minutes."""
    model, args = workload(small=True)
    adapter_for(model).optimize(in_layout(model, args, is_last), fused=True, recompute=True)
    kinds = torch.nn.GroupNorm, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d
    with stand_ins.not_run(), cuda_rules(), stand_ins.counting() as launches:
        train_step(model, args, torch.bfloat16)
    norms = sum(isinstance(module, kinds) for module in model.modules())
    for way in "forward", "backward":
        assert launches[f"{way}_whole"] + launches[f"{way}_sums"] == norms


def check_error(workload, device, is_last, dtype):
    def fuse(model):
        return adapter_for(model).optimize(model, fused=True, recompute=True)

    model, args = workload(small=True)
    model, args = wake(model).to(device), [arg[:1].to(device) for arg in args]
    model = in_layout(model, args, is_last)
    ours, stock = errors(model, args, dtype, fuse), errors(copy.deepcopy(model), args, dtype)
    assert all(a <= 1.5 * b for a, b in zip(ours, stock, strict=True))


@pytest.mark.usefixtures("interpreter")
def test_the_error_of_a_whole_network():
    check_error(workloads.monai_unet, "cpu", True, torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("is_last", [False, True], ids=["contiguous", "channels last"])
@pytest.mark.parametrize("workload", workloads.TARGETS, ids=lambda workload: workload.__name__)
def test_the_error_of_each_workload(workload, is_last, half):
    check_error(workload, "cuda", is_last, half)
