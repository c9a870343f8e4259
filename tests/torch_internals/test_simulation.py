from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributions import Normal

from modelkit._torch import fakes, simulation
from tests.marks import can_simulate

needs_fake_gpu = pytest.mark.xfail(not can_simulate, reason="needs torch 2.10", run=False)


def test_a_missing_gpu_can_be_faked_from_2_10():
    assert simulation.can_fake_a_missing_gpu() or torch.__version__ < "2.10"


@needs_fake_gpu
def test_a_fake_tensor_has_a_layout_and_no_values():
    mode, real = simulation.fake_mode(), torch.ones(2, 3).half().t()
    fake = simulation.fake_on_cuda(mode, real)
    assert (fake.is_cuda, fake.dtype, fake.stride()) == (True, real.dtype, real.stride())
    assert fake.untyped_storage().nbytes() == real.nbytes
    weight = simulation.fake_on_cuda(mode, torch.nn.Parameter(real))
    for tensor, is_weight in (fake, False), (weight, True):
        assert isinstance(tensor, torch.nn.Parameter) == tensor.requires_grad == is_weight
    for read in lambda: fake.sum().item(), fake.nonzero:
        with mode, pytest.raises(simulation.NEEDS_VALUES):
            read()


@needs_fake_gpu
@pytest.mark.parametrize("name", ["flash_attention", "efficient_attention", "attention_math"])
def test_attention_can_be_given_a_kernel(name):
    def choose(q, k, v):
        chosen.append(name)
        extra = (None, True) if name == "efficient_attention" else ()
        return simulation.attention_kernel(name)(q, k, v, *extra)[0]

    mode, chosen = simulation.fake_mode(), []
    x = simulation.fake_on_cuda(mode, torch.ones(1, 2, 8, 16).half())
    with mode, simulation.as_with_a_gpu(choose, print), ThreadPoolExecutor(1) as other_thread:
        attend = torch.nn.functional.scaled_dot_product_attention
        assert attend(x, x, x).shape == other_thread.submit(attend, x, x, x).result().shape
    assert chosen == [name]


def test_a_distribution_reads_its_arguments_by_one_function():
    class Trusting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func is simulation.IS_ALL_TRUE or func(*args, **(kwargs or {}))

    with Trusting():
        assert Normal(0.0, -1.0, validate_args=True).scale == -1
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0, validate_args=True)


def test_cuda_autocast_does_as_it_is_asked():
    earlier, unknown = torch.autocast("cuda", enabled=False), []
    methods = dict(vars(torch.autocast))
    with simulation.as_with_a_gpu(print, lambda: unknown.append(None)):
        with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
            assert torch.is_autocast_enabled("cuda")
            assert torch.get_autocast_dtype("cuda") == torch.bfloat16
            with torch.autocast("cuda", enabled=False), torch.autocast("cpu"):
                assert torch.is_autocast_enabled("cpu")
                assert not torch.is_autocast_enabled("cuda")
        assert not unknown
        with earlier:
            assert unknown == [None]
        earlier(print)()
        assert unknown == [None, None]
    assert vars(torch.autocast) == methods


def test_a_fake_tensor_can_take_a_subclass():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {})).double()

    with simulation.fake_mode():
        fake = torch.ones(2)
        both = fakes.fake_as_subclass(fake, Doubling)
        assert (both.sin().dtype, fake.sin().dtype) == (torch.float64, torch.float32)
    assert fakes.is_fake(both)
    assert not fakes.is_fake(torch.ones(2))
