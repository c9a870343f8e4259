"""Every kernel compiles for three families of GPUs, and new shapes do not compile it again."""

import random
import re

import pytest
import torch
from triton.runtime.jit import JITFunction

from modelkit.amp._fused import kernels, launch
from tests.fused.models import channels_last

NAMES = {
    name
    for name, value in vars(kernels).items()
    if isinstance(value, JITFunction) and name[0] != "_"
}


def launch_all(shape, groups, is_last, dtype=torch.float16, kind="silu", weight=None, slope=None):
    x = torch.empty(shape, dtype=dtype, device="meta")
    x = channels_last(x) if is_last else x
    y, statistics = launch.norm(x, weight, weight, slope, groups, 1e-5, kind, 0.0)
    launch.norm_backward(x, y, statistics, slope, groups, kind, 0.0)


@pytest.mark.parametrize("arch", [75, 80, 90])
@pytest.mark.slow
def test_each_kernel_compiles(arch, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    weight = torch.empty(64)
    with stand_ins.not_run(arch) as wanted:
        # Each compile-time branch is taken by one of these, in the one-kernel or three-kernel form.
        launch_all((2, 64, 64, 64), 4, True, torch.bfloat16, "leaky", weight, weight)
        launch_all((2, 64, 64, 64), 4, False, torch.float16, "silu")
        launch_all((2, 64, 16, 16), 4, arch != 80, torch.bfloat16, "relu", weight.bfloat16())
    assert {name for name, _ in wanted} == NAMES
    for (name, _), compile_it in wanted.items():
        compiled = compile_it()
        assert compiled.asm["cubin"]
        assert f".target sm_{arch}" in compiled.asm["ptx"]
        assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
        # The most that every one of these GPUs gives a block.
        assert compiled.metadata.shared <= 48 * 1024
        if name.endswith(("sums", "apply")):
            assert "ld.global.v4" in compiled.asm["ptx"]


@pytest.mark.parametrize("is_last", [False, True])
def test_new_shapes_soon_compile_nothing(is_last, stand_ins):
    generator = random.Random(0)

    def launch_random_shapes():
        for _ in range(500):
            sides = (round(2 ** generator.uniform(1, 9)) for _ in range(2))
            launch_all((generator.randint(1, 64), 64, *sides), 8, is_last)

    with stand_ins.not_run() as wanted:
        launch_random_shapes()
        compiled = len(wanted)
        launch_random_shapes()
    # Each of the eight for positions that are a multiple of 16 and that are not, in up to 3 tiles.
    assert len(wanted) == compiled <= (16 if is_last else 32)
