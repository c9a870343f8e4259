import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from modelkit import unwrap
from tests.samples import Net


def test_peels_wrappers_and_leaves_them_intact(wrap):
    model = Net()
    wrapped = wrap(model)
    before = list(wrapped.named_modules())
    assert unwrap(wrapped) is model
    assert list(wrapped.named_modules()) == before


def test_a_child_called_module_is_not_a_sign_of_a_wrapper(wrap):
    model = nn.ModuleDict({"module": Net(), "_orig_mod": Net()})
    assert unwrap(model) is model
    assert unwrap(wrap(model)) is model


def test_goes_by_the_real_type():
    class Subclass(nn.DataParallel):
        pass

    class DataParallel(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

    model = Net()
    assert unwrap(Subclass(model)) is model
    for other in DataParallel(model), AveragedModel(model):
        assert unwrap(other) is other


def test_a_model_compiled_in_place_has_no_wrapper():
    model = Net()
    model.compile(backend="eager")
    assert unwrap(model) is model


def test_a_wrapper_without_a_model():
    wrapper = nn.DataParallel(Net())
    for inner in None, wrapper:
        wrapper.module = inner
        with pytest.raises(ValueError, match=r"DataParallel\.module does not lead to a model"):
            unwrap(wrapper)


def test_refuses_what_is_no_module():
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module, but got function"):
        unwrap(torch.compile(lambda x: x, backend="eager"))
