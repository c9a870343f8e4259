import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from modelkit._torch.autograd import no_subclass_torch_function
from modelkit._torch.mixing import (
    are_subclasses_on,
    assert_on_device,
    function_modes,
    is_in_backward,
    memory_of,
)


def test_the_modes_that_are_on():
    with BaseTorchFunctionMode() as outer, BaseTorchFunctionMode() as inner:
        assert function_modes()[-2:] == [outer, inner]
        assert are_subclasses_on()
        with no_subclass_torch_function():
            assert not are_subclasses_on()


def test_being_in_backward():
    x, seen = torch.ones((), requires_grad=True), [is_in_backward()]
    x.register_hook(lambda _: seen.append(is_in_backward()))
    (x * 2).backward()
    assert seen == [False, True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_have_one_memory(mode):
    with mode():
        x = torch.ones(2)
        assert memory_of(x[:1]) is memory_of(x) is not memory_of(x.clone())


def test_an_assertion_has_our_message():
    assert_on_device(torch.tensor(True), "ours")
    with pytest.raises(RuntimeError, match="ours"):
        assert_on_device(torch.tensor(False), "ours")
