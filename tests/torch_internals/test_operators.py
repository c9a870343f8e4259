import pytest
import torch
from torch import nn

from modelkit._torch import operators
from modelkit._torch.mixing import is_in_backward
from modelkit._torch.operators import OpMode, schema_of

aten = torch.ops.aten


class Recording(OpMode):
    """Notes each op that it runs whole, with what `probe` says meanwhile."""

    def __init__(self, probe=lambda: None):
        super().__init__()
        self.probe, self.seen = probe, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if schema_of(func).is_composite and self.can_decompose(func, tensors):
            return self.decompose(func, args, kwargs or {}, tensors)
        self.seen[schema_of(func).name] = self.probe()
        return self.run_whole(func, args, kwargs or {})


def test_what_ops_declare():
    assert schema_of(aten.add_.Tensor).written == ((0, "self"),)
    assert schema_of(aten.add.out).written == ((3, "out"),)
    assert schema_of(aten.add.Tensor) == ("add", "aten", False, False, False, False, None, (), ())
    views = aten.view.default, aten.t_.default, aten._unsafe_view.default
    assert all(schema_of(op).is_view for op in views)
    assert schema_of(aten.native_dropout.default).is_random
    assert schema_of(aten.linear.default).is_composite
    assert not schema_of(torch.ops.prim.device.default).is_composite
    assert schema_of(torch.ops.higher_order.cond).name == "cond"


@pytest.mark.parametrize("op", [aten.native_batch_norm, aten.cudnn_batch_norm])
def test_batch_norm_does_not_declare_that_it_writes_its_statistics(op):
    assert schema_of(op.default).statistics == ((3, "running_mean"), (4, "running_var"))
    assert not schema_of(op.default).written


def test_the_kernels_that_call_autocast_ops_exist():
    for names in operators._CALLERS_OF_AUTOCAST_OPS.items():
        assert all(map(operators._is_registered, names))


def test_in_inference_mode_a_mode_sees_the_same_parts_with_the_same_autocast():
    x, seen = torch.randn(2, 2), []
    for context in torch.no_grad, torch.inference_mode:
        with context(), torch.autocast("cpu"), Recording() as mode:
            assert torch.tensordot(x, x, 1).dtype == torch.bfloat16
            assert torch.linalg.matrix_rank(x) == 2
            assert torch.is_autocast_enabled("cpu")
        seen.append(set(mode.seen))
    assert seen[0] == seen[1] >= {"mm", "_to_copy"}
    assert torch._C._len_torch_dispatch_stack() == 0


def test_an_op_with_a_kernel_for_the_device_is_not_decomposed():
    x = torch.ones(2)
    assert schema_of(aten.silu_backward.default).is_composite
    assert not Recording().can_decompose(aten.silu_backward.default, [x, x])
    assert not Recording().can_decompose(aten.matmul.default, [x.to_sparse(), x])


def test_a_kernel_keeps_autocast_and_conjugation():
    x = torch.randn(2, 2)
    z = torch.complex(x, x.T)

    def results():
        with torch.autocast("cpu"):
            return nn.functional.bilinear(x, x, x.expand(2, 2, 2)), torch.linalg.pinv(z)

    expected = results()
    with Recording():
        torch.testing.assert_close(results(), expected, atol=0, rtol=0)


def test_the_callers_autocast_is_hidden_from_a_mode_but_can_be_asked_for():
    def probe():
        return torch.is_autocast_enabled("cpu"), operators.is_caller_autocasting(x.device)

    x = torch.ones(1)
    with Recording(probe) as mode:
        x.neg()
        with torch.autocast("cpu"):
            x.abs()
    assert mode.seen == {"neg": (False, False), "abs": (False, True)}


def test_backward_and_its_start():
    class Starts(Recording):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.ones_like.default:
                starts.append(operators.starts_backward(args[0], kwargs))
            return super().__torch_dispatch__(func, types, args, kwargs)

    x, starts = torch.ones((), requires_grad=True), []
    with Starts(is_in_backward) as mode:
        torch.ones_like(x)
        x.sin().backward()
        torch.autograd.grad(x.sin(), x)
    assert starts == [False, True, True]
    assert mode.seen["cos"]
    assert not mode.seen["sin"]


def test_ops_can_be_hidden_from_modes():
    with Recording() as mode, operators.no_dispatch_modes():
        torch.ones(1)
    assert not mode.seen


def test_a_hook_after_each_forward_sees_the_keywords_and_leaves_nothing():
    seen, layer = [], nn.Flatten(0)
    with operators.after_each_forward(lambda *given: seen.append(given)):
        output = layer(input=torch.ones(1))
        with pytest.raises(AttributeError):
            layer(2)
    assert seen == [(layer, (), {"input": output}, output), (layer, (2,), None)]
    assert not nn.modules.module._global_forward_hooks_with_kwargs


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested tensors")
def test_stored_values():
    x = torch.tensor([[0.0, 3]])
    jagged = torch.nested.nested_tensor([x[0, 1:]], layout=torch.jagged)
    for tensor in x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x[0, 1:]]), jagged:
        assert operators.stored_values(tensor)[0].tolist() == [3]


def test_only_the_innermost_mode_pauses():
    x = torch.ones(1)
    with Recording() as outer:
        with Recording():
            outer.pause()
            x.abs()
        outer.pause()
        x.neg()
        outer.resume()
        x.exp()
    assert list(outer.seen) == ["abs", "exp"]


def test_virtual_zeros():
    assert operators.is_virtual_zero(torch._efficientzerotensor(2))
    assert not operators.is_virtual_zero(torch.zeros(2))
