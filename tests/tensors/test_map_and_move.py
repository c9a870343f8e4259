import copy
import dataclasses
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import accelerate
import pytest
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d import UNet2DOutput
from monai.data import MetaTensor, list_data_collate
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding, BatchFeature
from transformers.modeling_outputs import CausalLMOutput

from modelkit import ModelOutput, map_tensors, module_dtype, move_to
from tests.marks import needs_newer_compile
from tests.samples import Out, Rich, assert_output
from tests.tensors.batches import Point
from tests.tensors.records import RECORDS, Frozen


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, name, items):
        self.name, self._items = name, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def first(container):
    return next(iter(container))


def item(container):
    return container["x"]


def attribute(container):
    return container.x


def subclass(base):
    return type("Subclass", (base,), {})


SEQUENCES = list, tuple, set, frozenset, deque
# name: (how to put a tensor in, and each way to get it out)
CONTAINERS = {
    **{cls.__name__: (lambda x, cls=cls: cls([x]), first) for cls in SEQUENCES},
    **{f"{cls.__name__} subclass": (lambda x, c=cls: subclass(c)([x]), first) for cls in SEQUENCES},
    **{cls.__name__: (lambda x, cls=cls: cls([x]), first) for cls in (UserList, immutable_list)},
    **{
        cls.__name__: (lambda x, cls=cls: cls({"x": x}), item)
        for cls in (dict, OrderedDict, UserDict, ChainMap, MappingProxyType, immutable_dict)
    },
    **{
        cls.__name__: (lambda x, cls=cls: cls({"x": x}), item, attribute)
        for cls in (BatchEncoding, BatchFeature, FrozenDict)
    },
    "defaultdict": (lambda x: defaultdict(list, x=x), item),
    "AttributeDict": (lambda x: AttributeDict(x=x), item, attribute),
    "ReadOnly": (lambda x: ReadOnly("name", {"x": x}), item),
    "namedtuple": (lambda x: Point(x, "label"), first, attribute),
    "return type": (lambda x: torch.return_types.max((x, 1)), first, lambda out: out.values),
    **{name: (make, attribute) for name, make in RECORDS.items()},
    "namespace": (lambda x: SimpleNamespace(x=x), attribute),
    "modelkit": (Out, lambda out: out.sample, lambda out: out["sample"]),
    "diffusers": (UNet2DOutput, lambda out: out.sample, lambda out: out["sample"]),
    "transformers": (
        lambda x: CausalLMOutput(logits=x),
        lambda out: out.logits,
        lambda out: out[0],
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container_keeps_its_type_and_is_not_changed(name):
    make, *getters = CONTAINERS[name]
    old, new, calls = torch.zeros(1), torch.ones(1), []
    container = make(old)
    (result,) = map_tensors(lambda tensor: calls.append(tensor) or new, [container])
    assert type(result) is type(container)
    assert len(calls) == 1
    for get in getters:
        assert get(result) is new
        assert get(container) is old


@pytest.mark.parametrize(
    "name",
    [
        *["list", "tuple", "dict", "namedtuple", "modelkit"],
        *(
            pytest.param(name, marks=needs_newer_compile)
            for name in ["OrderedDict", "frozen dataclass"]
        ),
    ],
)
@pytest.mark.slow
def test_inside_a_compiled_function(name):
    make, get, *_ = CONTAINERS[name]
    model = nn.Linear(1, 1).double()

    def place(data):
        return move_to(data, model, dtype=module_dtype(model))

    result = torch.compile(place, fullgraph=True, backend="eager")(make(torch.ones(1)))
    assert type(result) is type(make(torch.ones(1)))
    assert get(result).dtype == torch.float64


def test_what_a_container_holds_beside_its_items():
    x = torch.ones(1)
    data = defaultdict(list, x=x), deque([x], 3), ReadOnly("name", {"x": x}), AttributeDict(x=x)
    table, queue, named, attributes = map_tensors(torch.neg, data)
    attributes.y = 1
    assert (table.default_factory, queue.maxlen, named.name, attributes["y"]) == (
        list,
        3,
        "name",
        1,
    )
    state = nn.BatchNorm1d(1).state_dict()
    state.move_to_end("weight")
    mapped = map_tensors(torch.neg, state)
    assert (list(mapped), mapped._metadata) == (list(state), state._metadata)


def test_other_values_are_the_same_objects():
    others = ["text", b"x", None, range(2), torch.Size([1]), nn.Linear(1, 1), Frozen, Frozen([1])]
    others += [
        Out("text"),
        MappingProxyType({"x": 1}),
        iter([torch.ones(1)]),
        torch.ones(1).numpy(),
    ]
    *passed, _ = map_tensors(torch.neg, [*others, torch.ones(1)])
    assert [id(value) for value in passed] == [id(value) for value in others]


def test_post_init_does_not_run_again():
    @dataclasses.dataclass
    class Scaled:
        x: torch.Tensor

        def __post_init__(self):
            self.x = self.x * 2
            self.derived = self.x + 1

    class ScaledOutput(ModelOutput):
        x: torch.Tensor

        def __post_init__(self):
            self.x = self.x * 2

    plain, output = map_tensors(torch.neg, (Scaled(torch.ones(())), ScaledOutput(torch.ones(()))))
    assert (plain.x, plain.derived, output.x) == (-2, -3, -2)


def test_outputs():
    def rich(x):
        return Rich(x, Out(x, x), extras={"a": [x]})

    x = torch.ones(2)
    assert_output(map_tensors(torch.neg, rich(x)), rich(-x))
    assert list(map_tensors(lambda _: None, Out(x, x))) == ["sample"]
    control = map_tensors(torch.neg, ControlNetOutput((x, x), x))
    torch.testing.assert_close(control.to_tuple(), ((-x, -x), -x))
    # diffusers leaves a field that is set later out of the keys.
    late = UNet2DOutput(None)
    late.sample = x
    torch.testing.assert_close(map_tensors(torch.neg, late).sample, -x)


def test_meta_tensors_keep_their_metadata():
    affine = torch.diag(torch.tensor([2.0, 3, 4, 1], dtype=torch.float64))
    image = MetaTensor(torch.ones(1, 2, 2, 2), affine, meta={"name": "scan"})
    image.push_applied_operation({"class": "Flip"})
    for data in {"image": image}, list_data_collate([{"image": image}] * 2):
        before = copy.deepcopy(data["image"])
        after = move_to(data, "cpu", dtype=torch.bfloat16)["image"]
        assert (type(after), after.dtype) == (MetaTensor, torch.bfloat16)
        torch.testing.assert_close(after.affine, before.affine)
        assert after.meta["name"] == before.meta["name"]
        assert after.applied_operations == before.applied_operations
        assert after.is_batch == before.is_batch


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    assert [part.device.type for part in move_to(packed, "meta")] == ["meta", "cpu", "meta", "meta"]


def test_moves_to_the_compute_device_and_casts_nothing():
    model = nn.Linear(1, 1).bfloat16()
    batch = {"step": torch.tensor([750.0])}
    assert move_to(batch, model)["step"] is batch["step"]
    assert move_to(batch, model, dtype=module_dtype(model))["step"] == 752
    assert move_to(batch, accelerate.cpu_offload(model, "cpu"))["step"].device.type == "cpu"
    for target in nn.Linear(1, 1, device="meta"), "meta", torch.device("meta"):
        assert move_to(batch, target)["step"].is_meta


@pytest.mark.parametrize(
    ("dtype", "complex_becomes"),
    [(torch.bfloat16, torch.complex128), (torch.complex64, torch.complex64)],
)
def test_casts_only_floating_tensors(dtype, complex_becomes):
    before = torch.float64, torch.complex128, torch.int64, torch.bool
    moved = move_to([torch.ones(1, dtype=kind) for kind in before], "cpu", dtype=dtype)
    assert [tensor.dtype for tensor in moved] == [dtype, complex_becomes, torch.int64, torch.bool]


def test_gradients_flow():
    x = torch.ones(1, requires_grad=True)
    move_to(Out(x), "cpu", dtype=torch.float64).sample.mul(3).backward()
    assert x.grad == 3


def test_non_blocking_is_passed_on():
    class Spy(torch.Tensor):
        def to(self, device, dtype, non_blocking):
            return non_blocking

    spy = torch.ones(1).as_subclass(Spy)
    assert [move_to(spy, "cpu"), move_to(spy, "cpu", non_blocking=True)] == [False, True]


@pytest.mark.cuda
def test_to_a_gpu():
    for target in 0, nn.Linear(1, 1).cuda():
        assert move_to(Out(torch.ones(1).pin_memory()), target, non_blocking=True).sample.is_cuda


def test_bad_input():
    class Computed(ReadOnly):
        def __getitem__(self, key):
            return torch.ones(1)

    x, loop = torch.ones(1), []
    loop.append({"loop": loop})
    for call, error, message in [
        (lambda: map_tensors([x], torch.neg), TypeError, r"map_tensors\(fn, data\)"),
        (lambda: map_tensors(torch.neg, loop), ValueError, "list in the data contains itself"),
        (lambda: map_tensors(torch.neg, Computed("", "x")), TypeError, r"Pass dict\(mapping\)"),
        (lambda: move_to(x, torch.float16), TypeError, "pass a dtype by keyword"),
        (lambda: move_to(x, None), TypeError, "module or a device"),
        (lambda: move_to(x, nn.ReLU()), ValueError, "ReLU holds no tensor.*Pass a device"),
        (lambda: move_to(x, "cpu", dtype=torch.int64), TypeError, "floating torch.dtype"),
        (lambda: move_to(x, "cpu", dtype="float16"), TypeError, "floating torch.dtype"),
        (lambda: move_to(nn.Linear(1, 1), "cpu"), TypeError, r"model\.to\(device\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
