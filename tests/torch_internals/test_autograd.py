import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from modelkit._torch import autograd
from tests.precision import cuda_rules


class Recording(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def test_no_autocast():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with autograd.no_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("guard", "seen"),
    [(autograd.no_torch_function, []), (autograd.no_subclass_torch_function, [torch.neg])],
)
def test_the_guards_turn_subclasses_off_and_only_one_turns_modes_off(guard, seen):
    x = torch.ones(2).as_subclass(Subclass)
    assert type(torch.neg(x)) is Subclass
    with Recording() as mode, guard():
        assert type(torch.neg(x)) is torch.Tensor
    assert mode.seen == seen


def test_current_function_mode():
    with Recording(), Recording() as inner:
        assert autograd.current_function_mode() is inner
    assert not isinstance(autograd.current_function_mode(), Recording)


def test_forward_mode_and_transforms_are_noticed():
    seen = []

    def note(x):
        seen.append((autograd.is_forward_mode(), autograd.is_transformed()))
        return x * 2

    x = torch.ones(2)
    note(x)
    torch.func.vmap(note)(x)
    torch.func.jvp(note, (x,), (x,))
    with forward_ad.dual_level():
        note(x)
    assert seen == [(False, False), (False, True), (True, True), (True, True)]


def test_can_add_saved_tensor_hooks():
    assert autograd.can_add_saved_tensor_hooks()
    with saved_tensors_hooks(lambda x: x, lambda x: x):
        assert not autograd.can_add_saved_tensor_hooks()
    with disable_saved_tensors_hooks("forbidden"):
        assert not autograd.can_add_saved_tensor_hooks()
    assert autograd.can_add_saved_tensor_hooks()


def test_the_norms_save_their_input_mean_and_reciprocal_deviation():
    x = torch.randn(1, 3, 50, requires_grad=True)
    for output in F.group_norm(x, 3), F.batch_norm(x, None, None, training=True):
        input, mean, scale = (
            autograd.saved_by(output.grad_fn, name) for name in ("input", "result1", "result2")
        )
        torch.testing.assert_close((input - mean.view(3, 1)) * scale.view(3, 1), output)


def test_versions_count_changes_in_place_in_a_graph_too():
    def was_changed(x, change):
        x = x.clone()
        if change:
            x[0].add_(1)
        return x, autograd.version_while_compiling(x) > 0

    compiled = torch.compile(was_changed, backend="eager", fullgraph=True)
    for change in False, True:
        changed, answer = was_changed(torch.ones(2), change)
        assert autograd.version_of(changed) == answer == change
        assert compiled(torch.ones(2), change)[1] == change


def test_has_storage():
    assert autograd.has_storage(torch.ones(2))
    assert not autograd.has_storage(torch.ones(2).to_sparse())


def test_the_copy_on_write_mark_lasts_until_a_write_and_copies_nothing():
    x = torch.ones(4)
    address, alias = x.data_ptr(), x.data
    assert not autograd.is_copy_on_write(x)
    autograd.mark_copy_on_write(x)
    assert x.sum() == 4
    assert autograd.is_copy_on_write(x)
    alias.add_(1)
    assert not autograd.is_copy_on_write(x)
    assert (x.data_ptr(), autograd.version_of(x)) == (address, 0)


def test_a_temporary_subclass_is_shed_when_asked_for_a_parameter_without_gradients():
    class Temporary(autograd.TemporarySubclass, torch.Tensor):
        __slots__ = ()

        def shed(self):
            self.__class__ = torch.Tensor

    x = torch.ones(2).as_subclass(Temporary)
    assert (isinstance(x, torch.nn.Parameter), type(x)) == (False, Temporary)
    with torch.no_grad():
        assert (isinstance(x, torch.nn.Parameter), type(x)) == (False, torch.Tensor)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_avg_pool_backward(rank):
    x = torch.randn(2, 3, *[7] * rank, requires_grad=True)
    pooled = F.interpolate(x, size=3, mode="area")
    grad = torch.randn_like(pooled)
    (expected,) = torch.autograd.grad(pooled, x, grad)
    torch.testing.assert_close(autograd.adaptive_avg_pool_backward(grad, x.shape), expected)


def test_a_fused_rms_norm_comes_with_its_backward():
    assert (torch.__version__ >= "2.9") == autograd.HAS_FUSED_RMS_NORM


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_norm_gives_float32_exactly_where_autocast_has_a_rule_for_it(op, device):
    x, weight = torch.ones(2, 4, device=device).bfloat16(), torch.ones(4, device=device)
    for rules in contextlib.nullcontext(), cuda_rules():
        with rules, torch.autocast(device, torch.bfloat16), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mismatch dtype")
            dtype = getattr(torch, op)(x, [4], weight).dtype
            assert dtype == (torch.float32 if autograd.has_autocast_rule(op, device) else x.dtype)


def test_autocast_rules_of_devices_that_are_not_there():
    assert autograd.has_autocast_rule("layer_norm", "cuda")
    assert not autograd.has_autocast_rule("relu", "cuda")
    for kind in "xpu", "mps", "xla", "hpu", "npu":
        assert autograd.has_autocast_rule("relu", kind) is False


def test_memory_with_an_owner_of_its_own_cannot_be_marked():
    foreign = torch.frombuffer(bytearray(8), dtype=torch.float32)
    assert not autograd.mark_copy_on_write(foreign)
    assert not autograd.is_copy_on_write(foreign)
    assert autograd.mark_copy_on_write(foreign.clone())
