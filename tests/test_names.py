"""Renaming a model's classes and attributes, or respelling its sums, changes no result.

Each seed stands for one network. It is written to a file twice, in other words, and imported.
The names that keep more in float32 are the documented exception, and have the last test.
"""

import random
import runpy

import pytest
import torch
from torch import nn

from modelkit import amp, module_device, module_dtype
from tests.cast.models import error, wide_names
from tests.precision import cuda_rules

F16, WIDTH = torch.float16, 8

CLASSES = """
Denormalize NormalMapHead Rescale LayerNorm RMSNorm Linear Dropout Identity Block PreNorm PostNorm
Residual Embedding DataParallel OptimizedModule MultiheadAttention Quantize Softmax T5LayerNorm Head
"""
ATTRIBUTES = """
loss_weight temperature weight bias in_proj_weight scale norm norm1 final_norm dropout module model
_orig_mod residual shortcut attn mlp wo gate weights std mean embed_tokens base_layer head output
"""
SUMS = [
    "{x} + {y}",
    "{y} + {x}",
    "torch.add({x}, {y})",
    "torch.add({x}, other={y})",
    "{x}.add({y})",
    "{x} - -{y}",
    "sum([{x}, {y}])",
    "plus({x}, {y})",
    "torch.addcmul({x}, {y}, torch.ones_like({y}))",
    "torch.ops.aten.add.Tensor({x}, {y})",
]

HEADER = """
import torch
from torch import nn

def plus(a, b):
    return a + b
"""
# Each is a class with a layer's job. {A} is its name, and {a} and {b} are its attributes'.
NORMS = [
    "class {A}(nn.LayerNorm):\n    pass",
    "class {A}(nn.RMSNorm):\n    pass",
    """
class {A}(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, self.bias)
""",
    """
class {A}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.{a} = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        scale = x.float().pow(2).mean(-1, keepdim=True).rsqrt()
        return self.{a} * (x * scale).to(self.{a}.dtype)
""",
]
LAYERS = [
    """
class {A}(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.weight.data *= {gain}
""",
    """
class {A}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.{a} = nn.Parameter(torch.rand(width) * {gain} / 4)
        self.{b} = nn.Linear(width, width)

    def forward(self, x):
        return self.{b}(x) * self.{a}
""",
    """
class {A}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("{a}", torch.rand(width) * {gain} / 4)

    def forward(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:]) * self.{a}
""",
]
BLOCK = """
class {A}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.{a} = nn.Parameter(torch.rand(width))
        self.{b}, self.{c} = {norm}(width), {layer}(width)
        self.{d} = nn.Linear(width, width)

    def forward(self, x):
{body}
        return self.{d}(x * self.{a})
"""
BODIES = [
    ["y = self.{c}(self.{b}(x))", "x = {sum}"],
    ["y = self.{c}(x)", "x = self.{b}({sum})"],
    ["x = self.{b}(x)", "y = self.{c}(x)", "x = {sum}"],
]


def network(seed, wording, folder, gain=1):
    """The network of `seed` in the words of `wording`, and the paths of its blocks' parts."""
    shape, words = random.Random(seed), random.Random(f"{seed} {wording}")
    classes = iter(words.sample(CLASSES.split(), 9))
    source, blocks, parts = [HEADER], [], []
    for index in range(1, 4):
        norm, layer, block = next(classes), next(classes), next(classes)
        for name, templates in (norm, NORMS), (layer, LAYERS):
            a, b = words.sample(ATTRIBUTES.split(), 2)
            source.append(shape.choice(templates).format(A=name, a=a, b=b, gain=gain))
        a, b, c, d = words.sample(ATTRIBUTES.split(), 4)
        total = words.choice(SUMS).format(x="x", y="y")
        body = "\n".join(" " * 8 + line for line in shape.choice(BODIES))
        body = body.format(b=b, c=c, sum=total)
        names = {"A": block, "a": a, "b": b, "c": c, "d": d, "norm": norm, "layer": layer}
        source.append(BLOCK.format(body=body, **names))
        blocks.append(block)
        parts.append({"loose": f"{index}.{a}", "norm": f"{index}.{b}", "layer": f"{index}.{c}"})
    (file := folder / f"network_{wording}.py").write_text("\n".join(source))
    defined = runpy.run_path(str(file))
    torch.manual_seed(seed)
    ends = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(ends[0], *(defined[name](WIDTH) for name in blocks), *ends[1:]), parts


def some(parts, seed, kinds):
    rng = random.Random(seed)
    return [part[kind] for part in parts for kind in kinds if rng.random() < 0.4]


def results(model, dtype, autocast=None):
    """The output, and then the gradients in the parameters' order."""
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        output = model(x.to(dtype))
    return [output, *torch.autograd.grad((output.float() * x).sum(), list(model.parameters()))]


def assert_all_the_same(found):
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


SEEDS = range(12)
WORDINGS = range(3)


@pytest.mark.parametrize("seed", SEEDS)
def test_cast(seed, half, tmp_path):
    found = []
    for wording in WORDINGS:
        model, parts = network(seed, wording, tmp_path, gain=1e6)
        expected = results(model, torch.float32)[0]
        loud = [part["layer"] for part in parts]
        amp.cast(model, half, float32=[*loud, *some(parts, seed, ("norm", "loose"))])
        found.append(results(model, half))
        assert error(found[-1][0], expected) < 20 * torch.finfo(half).eps
        assert module_dtype(model) == half
    assert_all_the_same(found)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_optimize(seed, recompute, tmp_path):
    found = []
    for wording in WORDINGS:
        model, parts = network(seed, wording, tmp_path)
        float32 = some(parts, seed, ["layer"] if seed % 2 else [])
        functional = some(parts, seed + 1, ["layer", "norm"] if seed % 3 else [])
        amp.optimize(model, float32=float32, functional=functional, recompute=recompute)
        found.append(results(model, torch.float32, torch.bfloat16))
        with cuda_rules():
            found[-1] += results(model, torch.float32, F16)
    assert_all_the_same(found)


@pytest.mark.parametrize("seed", SEEDS)
def test_dtype_and_device(seed, tmp_path):
    found = []
    for wording in WORDINGS:
        model, _ = network(seed, wording, tmp_path)
        rng, answers = random.Random(seed), []
        for _ in range(8):
            for module in model.modules():
                for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
                    dtype = rng.choice([F16, torch.bfloat16, torch.float32, torch.float32])
                    new = torch.ones(1, dtype=dtype, device=rng.choice(["cpu", "meta"]))
                    is_parameter = isinstance(tensor, nn.Parameter)
                    setattr(module, key, nn.Parameter(new) if is_parameter else new)
            answers += [
                query(module, kind=kind)
                for module in model.modules()
                for query in (module_dtype, module_device)
                for kind in ("compute", "storage")
            ]
        found.append(answers)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("name", ["temperature", "loss_weight", "weight"])
def test_a_loose_parameter_leaves_the_answer_to_the_layers(name):
    model = nn.Sequential(nn.Linear(2, 2).half())
    model.register_parameter(name, nn.Parameter(torch.ones(())))
    assert module_dtype(model) == module_dtype(model, kind="storage") == F16
    # Unless they are only float32 norms, which take half inputs too.
    model = nn.Sequential(nn.LayerNorm(2))
    model.register_parameter(name, nn.Parameter(torch.ones(2, 2).half()))
    assert module_dtype(model) == F16
    assert module_dtype(model.append(nn.Linear(2, 2))) == torch.float32


def test_a_layer_of_torchs_answers_even_if_it_has_children():
    layer = nn.Linear(2, 2).half()
    layer.down = nn.Linear(2, 1)
    assert module_dtype(layer) == F16


@pytest.mark.parametrize("name", ["Rescale", "Denormalize", "NormalMapHead"])
def test_a_linear_layer_is_no_norm_whatever_it_is_called(name):
    loud = type(name, (nn.Linear,), {})(4, 4)
    loud.weight.data *= 1e6
    model, x = nn.Sequential(loud, nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(8, 4)
    expected = model(x)
    assert error(amp.cast(model, F16, float32="0")(x.half()), expected) < 0.01


@pytest.mark.parametrize("name", ["stretch", "normalize", "softmax", "layer_norm", "stretch_"])
def test_a_function_is_not_torchs_whatever_it_is_called(name):
    def function(x, gain):
        if torch.overrides.has_torch_function((x, gain)):
            return torch.overrides.handle_torch_function(function, (x, gain), x, gain)
        return x * gain

    class Stretch(nn.Linear):
        def forward(self, x):
            return function(x, self.bias * 100)

    function.__name__ = name
    model = nn.Sequential(nn.Linear(4, 4), Stretch(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    model[0].weight.data *= 1e6
    expected = model(x := torch.randn(8, 4))
    assert error(amp.cast(model, F16, float32="0")(x.half()), expected) < 0.01


@pytest.mark.parametrize("size", [1, 1e6])
@pytest.mark.parametrize("name", ["inv_freq", "rope", "cos_cached", "running_scale", "lora_up"])
def test_the_documented_names_only_keep_more_in_float32(name, size):
    class Scale(nn.Module):
        def __init__(self, name):
            super().__init__()
            values = torch.linspace(0.51, 0.97, 4) * size
            self.key = name
            self.register_parameter(name, nn.Parameter(values, requires_grad="lora" in name))

        def forward(self, x):
            return x * getattr(self, self.key)

    def build(name):
        torch.manual_seed(0)
        return nn.Sequential(Scale(name), nn.Linear(4, 4), nn.LayerNorm(4))

    x, model = torch.randn(64, 4).half(), amp.cast(build(name), F16)
    assert wide_names(model) == {f"0.{name}"}
    assert error(model(x), build(name)(x.float())) < 0.005
    if size == 1:
        assert not wide_names(amp.cast(build("table"), F16))
    else:
        assert torch.equal(model(x), amp.cast(build("table"), F16, float32="0.table")(x))
