import torch
from torch._subclasses import FakeTensorMode

from modelkit._torch.tracing import has_readable_values, is_being_traced


def test_a_mode_and_a_wrapped_tensor_are_seen():
    x, seen = torch.ones(1), []
    assert has_readable_values(x)
    with FakeTensorMode():
        assert is_being_traced()
        fake = torch.ones(1)
    assert not is_being_traced()
    assert not has_readable_values(fake)
    torch.vmap(lambda row: seen.append(has_readable_values(row)) or row)(x)
    assert seen == [False]
