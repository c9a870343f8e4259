"""Each fault is shown without the patch, and the right value with it."""

import ast
import copy
import dataclasses
import importlib
import inspect
import pickle
import re
import sys
from collections import OrderedDict
from pathlib import Path

import diffusers
import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState
from diffusers import DDPMPipeline, DDPMScheduler, ModelMixin, UNet2DModel
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models import modeling_utils
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.modeling_utils import get_parameter_device, get_parameter_dtype
from diffusers.models.unets.unet_2d import UNet2DOutput
from diffusers.utils import BaseOutput
from torch import nn
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from modelkit import ModelOutput
from modelkit.adapters.diffusers import patch, unpatch
from tests.amp.architectures import BLOCKS, DIFFUSERS
from tests.precision import distance, wake
from tests.replicas import run_replicated
from tests.workloads import noised


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    unpatch()


def unet():
    types = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(sample_size=8, **BLOCKS, **types)


@pytest.mark.parametrize("return_dict", [True, False])
def test_data_parallel(replica_device, return_dict):
    model = unet().to(replica_device)
    x, steps = (tensor.to(replica_device) for tensor in noised(4, 3, 8, 8))
    if sys.version_info < (3, 14):  # The error comes from an annotation, which 3.14 does not run.
        with pytest.raises(UnboundLocalError):
            run_replicated(model, x, steps, device=replica_device)
    else:
        assert inspect.isgenerator(run_replicated(model, x, steps, device=replica_device).sample)
    patch()
    output = run_replicated(model, x, steps, None, return_dict, device=replica_device)
    assert type(output) is (UNet2DOutput if return_dict else tuple)
    assert distance(output.sample if return_dict else output[0], model(x, steps).sample) < 1e-3
    output[0].sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_strings_that_data_parallel_would_destroy_are_refused(replica_device):
    patch()
    parts = [DecoderOutput(torch.ones(1, device=replica_device), [name]) for name in "ab"]
    with pytest.raises(TypeError, match=r"cannot gather strings.*DecoderOutput\.commit_loss"):
        nn.parallel.gather(parts, 0)


def test_a_replica_with_a_buffer_also_by_the_helpers_imported_before(replica_device):
    model = unet().to(replica_device, torch.float16)
    model.register_buffer("table", torch.ones(1, device=replica_device))
    replica = nn.parallel.replicate(model, [0, 0])[1]
    assert replica.dtype == get_parameter_dtype(replica) == torch.float32
    patch()
    assert replica.dtype == get_parameter_dtype(replica) == torch.float16
    assert get_parameter_dtype(parameter=replica.time_embedding) == torch.float16
    assert replica.device == get_parameter_device(replica) == replica_device


def test_a_replica_without_a_floating_tensor_keeps_diffusers_answer(replica_device):
    model = diffusers.ModelMixin()
    model.register_buffer("steps", torch.arange(2, device=replica_device))
    replica = nn.parallel.replicate(model, [0, 0])[1]
    before = replica.dtype
    patch()
    assert replica.dtype == before == torch.int64


def test_other_models_keep_the_answers_that_pipelines_rely_on():
    model = cpu_offload(unet(), torch.device("cpu"))
    before = model.device, model.dtype
    patch()
    assert (model.device, model.dtype) == before == (torch.device("meta"), torch.float32)


def output_classes():
    """Every output class that diffusers ships, rebuilt from its source if it cannot be imported."""
    root = Path(diffusers.__file__).parent
    found = []
    for path in sorted(root.rglob("*.py")):
        if names := re.findall(r"^class (\w+)\(\w*Output\):", path.read_text(), re.M):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            try:
                module = importlib.import_module(name.removesuffix(".__init__"))
            except (ImportError, RuntimeError):
                found += [from_source(path, name) for name in names]
            else:
                found += [getattr(module, name) for name in names]
    found = [cls for cls in found if cls is not None and issubclass(cls, BaseOutput)]
    # An alias whose deprecation has expired cannot be built at all.
    return [cls for cls in found if "deprecate" not in getattr(code(cls), "co_names", ())]


def code(cls):
    return getattr(cls.__init__, "__code__", None)


def from_source(path, name):
    for node in ast.parse(path.read_text()).body:
        if getattr(node, "name", None) == name and ast.unparse(node.bases[0]) == "BaseOutput":
            scope = {"BaseOutput": BaseOutput, "dataclass": dataclasses.dataclass}
            scope |= {"flax": None, "__name__": __name__}
            node.decorator_list = [ast.Name("dataclass", ast.Load())] if node.decorator_list else []
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", scope)
            return scope[name]
    return None


def test_every_output_class():
    classes = output_classes()
    assert len(classes) > 150
    patch()
    for cls in classes:
        is_dataclass = dataclasses.is_dataclass(cls)
        names = [f.name for f in dataclasses.fields(cls)] if is_dataclass else cls.__annotations__
        values = {name: torch.full((1,), index) for index, name in enumerate(names)}
        first = dict([*values.items()][:1])
        for items in values, first:
            for given in items, items.items(), [*items.items()], iter(items.items()):
                output = cls(given)
                assert type(output) is cls
                assert all(output[k] is getattr(output, k) is items[k] for k in items), cls
                assert list(cls(output)) == list(output.copy()) == list(output), cls
        assert list(cls(values)) == list(values), cls
        collated = default_collate([cls(values)] * 2)
        assert all(getattr(collated, name).shape == (2, 1) for name in names), cls


def test_pairs_nest_without_the_patch():
    pairs = (pair for pair in [("sample", 1)])
    assert UNet2DOutput(pairs).sample is pairs


@pytest.mark.parametrize("value", [[], [1, 2], [("other", 1)], ("ab", "cd"), torch.ones(2, 2)])
def test_a_first_field_by_position_is_still_a_value(value):
    patch()
    assert UNet2DOutput(value).sample is value
    assert list(UNet2DOutput(iter([1, 2])).sample) == [1, 2]


def test_other_dicts_and_extra_keys_are_treated_as_before():
    before = [*UNet2DOutput({"a": 1}).items()], [*UNet2DOutput(sample={"a": 1}).items()]
    patch()
    assert ([*UNet2DOutput({"a": 1}).items()], [*UNet2DOutput(sample={"a": 1}).items()]) == before
    output = UNet2DOutput(iter([("sample", 1), ("extra", 2)]))
    output.update(more=3)
    assert dict(output) == {"sample": 1, "extra": 2, "more": 3}
    assert not ControlNetOutput({})


def test_classes_that_are_defined_while_patched():
    with patch():

        @dataclasses.dataclass
        class Later(BaseOutput):
            a: int
            b: int
            c: list = dataclasses.field(default_factory=list)

        class Inherits(Later):
            pass

        assert Inherits([("b", 2), ("a", 1)]).to_tuple() == (1, 2, [])
        output = Later({"c": [3]})
        output.a = 1
        assert dict(output) == {"a": 1, "c": [3]}
        assert dict(Later({"b": 2})) == {"b": 2, "c": []}
    assert Later(1, 2).to_tuple() == Inherits(1, 2).to_tuple() == (1, 2, [])
    assert "__init__" not in vars(Inherits)
    with pytest.raises(TypeError):
        Later({"a": 1, "b": 2})


def test_controlnet_under_accelerate():
    model, args = DIFFUSERS["ControlNetModel"]()
    expected = wake(model)(*args)
    try:
        prepared = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(TypeError, match="mid_block_res_sample"):
        prepared(*args)
    patch()
    output = prepared(*args)
    assert type(output) is ControlNetOutput
    assert output.mid_block_res_sample.dtype == output[0][0].dtype == torch.float32
    assert distance(output.mid_block_res_sample, expected.mid_block_res_sample) < 0.03


def test_collate_and_copy():
    output = ControlNetOutput([torch.ones(1)], torch.zeros(1))
    with pytest.raises(Exception, match="cannot use ``update``"):
        default_collate([output, output])
    with pytest.raises(TypeError):
        output.copy()
    patch()
    batch, twin = default_collate([output, output]), output.copy()
    assert (type(batch), type(twin)) == (ControlNetOutput, ControlNetOutput)
    assert batch.down_block_res_samples[0].shape == batch["mid_block_res_sample"].shape == (2, 1)
    twin.mid_block_res_sample = 1
    assert output[1].shape == output.mid_block_res_sample.shape == (1,)
    for clone in copy.deepcopy(twin), pickle.loads(pickle.dumps(twin)):
        assert (type(clone), clone[1], list(clone)) == (ControlNetOutput, 1, list(output))


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_pin_memory(is_real, monkeypatch):
    if not is_real:
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self.clone())
    output = UNet2DOutput(torch.ones(1))
    with pytest.raises(Exception, match="cannot use ``update``"):
        pin_memory(output)
    patch()
    pinned = pin_memory(output)
    assert type(pinned) is UNet2DOutput
    assert pinned.sample is pinned["sample"] is not output.sample


def test_a_field_that_is_set_later():
    output = DecoderOutput(1)
    output.commit_loss = 2
    assert list(output) == ["sample"]
    patch()
    output = DecoderOutput(None, 2)
    output.sample, output.note = 1, "not a field"
    assert (output.to_tuple(), list(output)) == ((1, 2), ["sample", "commit_loss"])
    output.sample, output.commit_loss = 3, None
    assert (dict(output), output.commit_loss) == ({"sample": 3}, None)


def snapshot():
    classes = BaseOutput, ModelMixin, UNet2DOutput, DecoderOutput, ControlNetOutput
    helpers = get_parameter_dtype, get_parameter_device
    state = [{k: v for k, v in vars(cls).items() if k != "__slotnames__"} for cls in classes]
    return state, [(helper.__code__, helper.__kwdefaults__) for helper in helpers]


def test_patching_twice_nesting_and_putting_back():
    before = snapshot()
    with patch():
        ControlNetOutput({"mid_block_res_sample": 1})
        patched = snapshot()
        with patch():
            patch()
        assert snapshot() == patched != before
    assert snapshot() == before
    with pytest.raises(KeyError), patch():
        raise KeyError
    patch(), unpatch(), unpatch()
    assert snapshot() == before
    assert UNet2DOutput(sample=1).sample == UNet2DOutput(1).sample == 1


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (modeling_utils, "get_parameter_device", lambda module, strict: None, "plain function"),
        (modeling_utils, "get_parameter_device", None, "AttributeError"),
        (ModelMixin, "dtype", property(lambda self: torch.float32), "bypasses"),
        (BaseOutput, "__new__", staticmethod(lambda cls, *_, **__: dict.__new__(cls)), "__new__"),
        (BaseOutput, "to_tuple", lambda self: (), "another way"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_diffusers_is_not_half_patched(owner, name, value, message, monkeypatch):
    with monkeypatch.context() as change:
        change.setattr(owner, name, value, raising=False)
        before = snapshot()
        with pytest.raises(RuntimeError, match=f"{diffusers.__version__}, so nothing.*{message}"):
            patch()
        assert snapshot() == before
    with patch():
        assert UNet2DOutput([("sample", 1)]).sample == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["UNet2DConditionModel", "ControlNetModel"])
def test_a_patched_model_compiles(name):
    model, args = DIFFUSERS[name]()
    expected = wake(model)(*args)
    patch()
    output = torch.compile(model, fullgraph=True, backend="eager")(*args)
    assert (type(output), list(output)) == (type(expected), list(expected))
    assert torch.equal(output[-1], expected[-1])


def test_rebuilding_inside_a_compiled_function():
    def rebuild(x):
        return ControlNetOutput({"down_block_res_samples": [x], "mid_block_res_sample": x + 1})

    patch()
    output = torch.compile(rebuild, fullgraph=True, backend="eager")(torch.ones(1))
    assert output.mid_block_res_sample == output[1] == 2


def sample(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipeline(2, generator, num_inference_steps=3, output_type="np").images


def test_a_pipeline_runs_saves_and_loads_unchanged(tmp_path):
    pipeline = DDPMPipeline(unet(), DDPMScheduler())
    expected = sample(pipeline)
    with patch():
        assert (sample(pipeline) == expected).all()
        pipeline.save_pretrained(tmp_path)
        assert (sample(DDPMPipeline.from_pretrained(tmp_path)) == expected).all()
        stored = pickle.dumps(UNet2DOutput([("sample", 1)]))
    assert b"modelkit" not in stored
    assert pickle.loads(stored) == UNet2DOutput(1)


def test_a_model_output_needs_no_patch():
    class Prediction(ModelOutput):
        sample: torch.Tensor

    class Denoiser(ModelMixin, ConfigMixin):
        @register_to_config
        def __init__(self, sample_size=8, in_channels=3):
            super().__init__()
            self.inner = inner

        def forward(self, x, step):
            return Prediction(sample=self.inner(x, step).sample)

    inner = unet()
    assert BaseOutput.copy is OrderedDict.copy
    expected = sample(DDPMPipeline(inner, DDPMScheduler()))
    assert (sample(DDPMPipeline(Denoiser(), DDPMScheduler())) == expected).all()
