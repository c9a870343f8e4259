"""The audit leaves all that it is given as it was."""

import collections
import dataclasses
import enum
import functools
import gc
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from tensordict import TensorDict
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from modelkit import amp
from modelkit._torch.autograd import is_copy_on_write
from modelkit.amp._debug.audit.real import RealDevice
from modelkit.amp._steps.forward import steps_of
from tests.audit.models import Apply, activations, llama, mlp, records
from tests.marks import fails_in_old_torch, needs_simulation
from tests.wrapping import fsdp1

both_ways = pytest.mark.parametrize(
    "simulate", [None, pytest.param("cuda", marks=needs_simulation)]
)


@fails_in_old_torch
def test_a_static_cache_does_not_grow():
    model, (ids,) = llama()
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    with torch.no_grad(), torch.autocast("cpu"):
        model(ids[:, :8], past_key_values=cache)
    keys = cache.layers[0].keys.clone()
    report = amp.audit(model, ids[:, 8:16], {"past_key_values": cache}, dtype=torch.bfloat16)
    assert activations(report) > keys.nbytes
    assert cache.get_seq_length() == 8
    assert torch.equal(cache.layers[0].keys, keys)


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


class Box:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read only")


class Attributes(dict):
    def __init__(self, item):
        self.__dict__ = self
        self.item = item


class Forwarding:
    def __init__(self, item):
        self.inner = Box(item)

    def __getattr__(self, name):
        return getattr(self.inner, name)


Pair = collections.namedtuple("Pair", ["item", "other"])
# How to put a value into a holder, and how to get it out.
HOLDERS = [
    (lambda x: [x], lambda h: h[0]),
    (lambda x: (1, x), lambda h: h[1]),
    (lambda x: {"k": x}, lambda h: h["k"]),
    (lambda x: ReadOnly(k=x), lambda h: h["k"]),
    (lambda x: collections.OrderedDict(k=x), lambda h: h["k"]),
    (lambda x: collections.defaultdict(list, k=x), lambda h: h["missing"] or h["k"]),
    (lambda x: collections.deque([x], maxlen=1), lambda h: h[h.maxlen - 1]),
    (lambda x: collections.UserDict(k=x), lambda h: h["k"]),
    (lambda x: {Box(x)}, lambda h: next(iter(h)).item),
    (lambda x: {Box(x): 1}, lambda h: next(iter(h)).item),
    (lambda x: types.SimpleNamespace(item=x), lambda h: h.item),
    (lambda x: Pair(x, 1), lambda h: h.item),
    (lambda x: torch.return_types.max([x, 1]), lambda h: h.values),
    (Attributes, lambda h: h.item if vars(h) is h else None),
    (Forwarding, lambda h: h.item),
    (Frozen, lambda h: h.item),
    (Slotted, lambda h: h.item),
    (lambda x: [box := Box(x), box.get], lambda h: h[1]() if h[0].item is h[1]() else None),
    (lambda x: [box := Box(x), weakref.ref(box)], lambda h: h[1]().item),
    (lambda x: [x, lambda: x], lambda h: h[1]()),
    (lambda x: [x, lambda y=x: y], lambda h: h[1]()),
    (lambda x: [x, functools.partial(lambda *, y: y, y=x)], lambda h: h[1]()),
    (lambda x: [Apply(None, held=[x])], lambda h: h[0].held[0]),
]


@both_ways
@pytest.mark.parametrize("seed", range(len(HOLDERS)))
def test_state_in_any_nesting_of_holders(seed, simulate):
    draw = random.Random(seed)
    path = [HOLDERS[seed], *draw.choices(HOLDERS, k=3)]
    draw.shuffle(path)

    def nest():
        leaf = [torch.zeros(2), numpy.zeros(2), []]
        return leaf, functools.reduce(lambda value, holder: holder[0](value), path, leaf)

    def forward(self, x, given):
        for outer in self.state, given:
            tensor, array, log = functools.reduce(lambda v, holder: holder[1](v), path[::-1], outer)
            tensor += 1
            array += 1
            log.append(x)
        return self.net(x)

    (own, state), (passed, given) = nest(), nest()
    net, (x,) = mlp()
    model = Apply(forward, net=net, state=state)
    assert amp.audit(model, (x, given), simulate=simulate).advice
    for tensor, array, log in own, passed:
        assert (tensor.tolist(), array.tolist(), log) == ([0, 0], [0, 0], [])
    model(x, given)
    assert own[0].tolist() == passed[0].tolist() == [1, 1]


@pytest.mark.parametrize("memory", ["own", "shared", "numpy"])
@pytest.mark.parametrize("error", [None, KeyError])
def test_weights_that_share_a_storage(memory, error):
    def forward(self, x):
        with torch.no_grad():
            self.first.add_(1)
            self.second.detach().numpy()[:] *= 2
        seen().append(self.second.tolist())
        if error:
            raise error
        return x * self.first * self.untouched

    flat = torch.from_numpy(numpy.ones(6, "float32")) if memory == "numpy" else torch.ones(6)
    flat = flat.share_memory_() if memory == "shared" else flat
    weights = {"first": flat[:4], "second": flat[2:], "untouched": torch.ones(4)}
    model, seen = Apply(forward, **{k: nn.Parameter(v) for k, v in weights.items()}), records()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    if error:
        # The error is held, and with it the frames that refer to the stand-ins.
        with pytest.raises(error) as _held:
            amp.audit(model, torch.ones(4))
    else:
        amp.audit(model, torch.ones(4))
    assert seen()[0] == [4, 4, 2, 2]
    assert flat.tolist() == [1] * 6
    assert not any(map(is_copy_on_write, model.parameters()))
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_weights_that_are_only_read_are_never_copied(dtype, monkeypatch):
    def end_pass(self):
        # A stand-in that outlived its pass would have to be given data of its own.
        alive.extend(clone() is not None for clone in self.clones.values())
        original(self)

    (model, args), alive, is_shared, original = mlp(), [], records(), RealDevice.end_pass
    monkeypatch.setattr(RealDevice, "end_pass", end_pass)
    model.register_forward_hook(
        lambda m, *_: is_shared().extend(map(is_copy_on_write, m.parameters()))
    )
    amp.audit(model, args, dtype=dtype)
    assert is_shared()
    assert all(is_shared())
    assert alive
    assert not any(alive)


@both_ways
@pytest.mark.parametrize(
    "container",
    [types.MappingProxyType, transformers.BatchEncoding, TensorDict, collections.ChainMap],
)
def test_a_batch_in_any_container(container, simulate):
    net, (x,) = mlp()
    model, before = Apply(lambda self, batch: self.net(batch["x"].mul_(2)), net=net), x.clone()
    report = amp.audit(model, (container({"x": x}),), simulate=simulate)
    assert report.saved_bytes == amp.audit(net, x, simulate=simulate).saved_bytes
    assert torch.equal(x, before)


def test_a_graph_from_before_the_audit_can_still_run_backward():
    model = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Linear(4, 1))
    loss = (model[0].weight * model[0].weight).sum()
    amp.audit(model, torch.arange(4))
    loss.backward()
    assert torch.equal(model[0].weight.grad, 2 * model[0].weight)


def test_what_cannot_be_copied_is_shared():
    class Handle:
        def __del__(self):
            closed.append(True)

    def forward(self, x):
        now = [*self.things, self.pool]
        assert all(new is old for new, old in zip(now, [*originals(), F.max_pool2d], strict=True))
        return self.net(x)

    closed, (net, args) = [], mlp()
    loader = torch.utils.data.DataLoader([1])
    optimizer = torch.optim.SGD(net.parameters())
    things = threading.Lock(), Handle(), object(), enum.Enum("Kind", "A").A, loader, optimizer
    # The audit does not look into a cache, so this gives the same objects in each pass.
    originals = functools.cache(lambda: things)
    model = Apply(forward, net=net, things=list(things), pool=F.max_pool2d)
    assert amp.audit(model, args).advice
    assert not closed


def test_cycles_and_a_long_chain_of_modules():
    model, args = mlp()
    model.chain = functools.reduce(lambda inner, _: [Apply(inner)], range(1000), [])
    model.chain.append(model.chain)
    assert amp.audit(model, args).advice


@both_ways
def test_a_hook_that_hands_features_to_its_model(simulate):
    net, args = mlp()
    model = Apply(lambda self, x: self.net(x).sum() + self.taps.pop("norm").sum(), net=net, taps={})
    taps = model.taps
    net[1].register_forward_hook(lambda _, __, output: taps.update(norm=output))
    assert amp.audit(model, args, simulate=simulate).advice
    assert taps == {}


def test_a_hooks_own_records_are_left_alone():
    def hook(module, args, output):
        nonlocal calls
        calls += 1
        dtypes.append(output.dtype)

    (model, args), dtypes, calls = mlp(), [], 0
    model[1].register_forward_hook(hook)
    assert amp.audit(model, args).advice
    assert (dtypes, calls) == ([], 0)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@both_ways
@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_another_thread_sees_the_model_and_torch_as_they_were(simulate, monkeypatch):
    def look():
        with torch.autocast("cuda"):
            is_on = torch.is_autocast_enabled("cuda")
        with pytest.raises(ValueError, match="scale"):
            torch.distributions.Normal(0.0, -1.0)
        net = original()
        return is_on, [*map(id, net.parameters())], [*map(steps_of, net)], net(x).tolist()

    def forward(self, x):
        seen().append(in_another_thread(outside()))
        return self.net(x)

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    (net, (x,)), seen = mlp(), records()
    original, outside = functools.cache(lambda: net), functools.cache(lambda: look)
    assert amp.audit(Apply(forward, net=net), x, simulate=simulate).advice
    assert len(seen()) >= 3
    assert all(view == look() for view in seen())


@both_ways
@pytest.mark.parametrize("way", ["calls it", "looks it up"])
def test_a_model_that_reaches_the_original_from_outside(way, simulate):
    def forward(self, x):
        return (next(iter(table())) if way == "calls it" else self.net)(x) * table()[self.net]

    net, args = mlp()
    net.append(nn.BatchNorm1d(4))
    table = functools.cache(lambda: {net: 1})
    report = amp.audit(Apply(forward, net=net), args, simulate=simulate)
    assert report.advised_bytes == amp.audit(net, args, simulate=simulate).advised_bytes > 0
    assert net[-1].num_batches_tracked == 0
    assert not any(map(steps_of, net))


def test_no_copy_of_a_module_runs_its_finaliser():
    class Closing(nn.Sequential):
        def __del__(self):
            closed().append(True)

    (net, args), closed = mlp(), records()
    model = Closing(*net)
    assert amp.audit(model, args).advice
    gc.collect()
    assert not closed()


def test_a_hook_that_removes_itself_is_still_there():
    model, args = mlp()
    model.handle = model.register_forward_hook(lambda module, *_: module.handle.remove())
    amp.audit(model, args)
    assert len(model._forward_hooks) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantised_weights_are_shared_and_left_as_they_were(dtype):
    model, (x,) = mlp()
    quantize_(model.to(dtype), Int8WeightOnlyConfig())
    x = x.to(dtype).requires_grad_()
    weights, expected = [(type(w), w.dtype) for w in model.parameters()], model(x)
    assert amp.audit(model, x, dtype=torch.bfloat16).advice
    assert [(type(w), w.dtype) for w in model.parameters()] == weights
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("options", [{"recompute": True}, {"float32": "1"}], ids=str)
def test_the_steps_of_an_optimised_model_run_on_the_copy(options):
    model = amp.optimize(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), **options)
    assert activations(amp.audit(model, torch.randn(8, 4)))
    assert model[1].num_batches_tracked == 0


def test_a_scripted_model():
    model = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1), nn.BatchNorm1d(4))
    model = torch.jit.script(model)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert activations(amp.audit(model, torch.arange(4)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.usefixtures("process_group")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_keeps_its_weights(use_orig_params):
    def clip(layer, args):
        layer.weight.data.clamp_(-0.1, 0.1)

    net, args = mlp()
    net[0].register_forward_pre_hook(clip)
    model = fsdp1(net, use_orig_params=use_orig_params)
    before = [weight.detach().clone() for weight in model.parameters()]
    assert amp.audit(model, args).advice
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    model(*args).square().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
