import itertools

import peft
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from modelkit import named_parameters, register_wrapper, unwrap
from tests.samples import Net
from tests.wrapping import WRAPPERS, nest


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


def test_wrappers_nest_in_any_order(process_group):
    for outer, inner in itertools.permutations(WRAPPERS, 2):
        model = Net()
        assert unwrap(nest(f"{outer}({inner})", model)) is model


def test_fabric_as_its_own_package():
    from lightning_fabric import Fabric

    model = Net()
    assert unwrap(Fabric(accelerator="cpu").setup_module(model)) is model


def test_accelerates_helper_changes_its_argument(process_group):
    from accelerate.utils import extract_model_from_parallel

    wrapped = nest("compile(ddp)", Net())
    unwrap(wrapped)
    assert isinstance(wrapped._orig_mod, nn.parallel.DistributedDataParallel)
    extract_model_from_parallel(wrapped)
    assert isinstance(wrapped._orig_mod, Net)


def test_peft_and_ema_models_stay(wrap):
    for model in (
        peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["head"])),
        AveragedModel(Net()),
    ):
        assert unwrap(wrap(model.requires_grad_())) is model


class TestRegisterWrapper:
    @pytest.fixture
    def cls(self):
        class Holder(nn.Module):
            def __init__(self, held):
                super().__init__()
                self.held = held

        return Holder

    def test_covers_the_class_and_its_subclasses_only(self, cls):
        model = nn.Linear(1, 1, bias=False)
        namesake = type(cls.__name__, (nn.ModuleDict,), {})({"held": model})
        wrapped = type("Subclass", (cls,), {})(cls(model))
        assert unwrap(wrapped) is wrapped
        for _ in range(2):
            register_wrapper(cls, "held")
        assert unwrap(wrapped) is model
        assert list(dict(named_parameters(wrapped, unwrap=True))) == ["weight"]
        assert unwrap(namesake) is namesake

    def test_a_compiled_function_sees_a_later_registration(self, cls):
        wrapped = cls(nn.ReLU())
        run = torch.compile(
            lambda x: x + isinstance(unwrap(wrapped), nn.ReLU), fullgraph=True, backend="eager"
        )
        assert run(torch.zeros(())) == 0
        register_wrapper(cls, "held")
        assert run(torch.zeros(())) == 1

    def test_bad_arguments_register_nothing(self, cls):
        for arguments, error, message in [
            ((cls(None), "held"), TypeError, "an instance of Holder"),
            ((dict, "held"), TypeError, "but got dict"),
            ((nn.Module, "held"), TypeError, "but got Module"),
            ((cls, nn.ReLU()), TypeError, "attribute must be a string"),
            ((cls, "held.inner"), ValueError, "direct child"),
            ((cls, ""), ValueError, "direct child"),
            ((nn.DataParallel, "held"), ValueError, "already registered as .* 'module'"),
        ]:
            with pytest.raises(error, match=message):
                register_wrapper(*arguments)
        wrapped = cls(nn.ReLU())
        assert unwrap(nn.DataParallel(wrapped)) is wrapped

    def test_a_name_that_is_no_child(self, cls):
        register_wrapper(cls, "typo")
        with pytest.raises(ValueError, match=r"Holder\.typo does not lead to a model"):
            unwrap(cls(nn.ReLU()))
