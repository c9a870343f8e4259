import pytest
import torch
from torch.utils.checkpoint import checkpoint

from modelkit._torch.retention import (
    holders_of,
    lazy_clone,
    packed_by,
    saves_changed_tensor,
    use_count,
)

sees_slots = pytest.mark.xfail(torch.__version__ < "2.10", reason="needs torch 2.10")


@pytest.mark.xfail(
    torch.__version__ < "2.8" and torch.version.cuda is None, reason="has no count", strict=True
)
def test_each_view_is_a_user():
    x = torch.ones(4)
    storage = x.untyped_storage()
    alone = use_count(storage)
    view = x[1:]
    assert use_count(storage) == alone + 1
    del view
    assert use_count(storage) == alone


def test_a_node_that_saves_a_weight_holds_it():
    weight = torch.ones(2)
    alone = holders_of(weight)
    product = torch.ones(2, requires_grad=True) * weight
    assert holders_of(weight) == alone + 1
    del product
    assert holders_of(weight) == alone


def test_the_side_that_writes_first_gets_the_copy():
    x = torch.ones(4)
    address = x.data_ptr()
    clone = lazy_clone(x[2:])
    assert clone.untyped_storage().nbytes() == x.nbytes
    clone.zero_()
    assert (x.tolist(), x.data_ptr()) == ([1] * 4, address)
    # With no other side, a write copies nothing: the clone had the very same data.
    clone = lazy_clone(x)
    del x
    assert clone.data_ptr() == address
    with pytest.raises(RuntimeError):
        lazy_clone(torch.ones(4).share_memory_())


@sees_slots
def test_what_a_node_has_packed():
    x = torch.ones(2, requires_grad=True)
    assert [t.data_ptr() for t in packed_by(x.sin().grad_fn)] == [x.data_ptr()]
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", lambda _: x):
        assert packed_by(x.sin().grad_fn) == ["packed"]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x


@sees_slots
@pytest.mark.parametrize("op", [torch.sin, Square.apply])
def test_a_change_after_saving_is_seen(op):
    x = torch.ones(2, requires_grad=True).clone()
    y = op(x)
    assert not saves_changed_tensor(y.grad_fn)
    x.add_(1)
    assert saves_changed_tensor(y.grad_fn)


def test_looking_recomputes_nothing():
    calls = []
    x = torch.ones(2, requires_grad=True)
    y = checkpoint(lambda x: calls.append(1) or x.sin(), x, use_reentrant=False)
    assert not saves_changed_tensor(y.grad_fn)
    assert calls == [1]
