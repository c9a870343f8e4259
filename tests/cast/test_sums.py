"""A large value that is added to a float16 tensor in place gives the right result, or an error."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from modelkit.amp import cast
from tests.cast.models import error
from tests.marks import mostly_slow, needs_newer_compile, on_old_torch

F16 = torch.float16
OLD_COMPILE = AssertionError, TorchDynamoException
RIGHT = [
    "x += y",
    "x -= -y",
    "x = x.add_(y)",
    "x.add_(y)",
    "x.add_(other=y)",
    "x.add_(y / 2, alpha=2)",
    "x.add_(y / 2).add_(y / 2)",
    "x.add_(y / 1e9).add_(y)",
    "x.add_(y / 2); x.add_(y / 2)",
    "x.add_(y); x[0] = 0",
    "x.mul_(y)",
    "x.addcmul_(y, torch.ones_like(x))",
    "torch.ops.aten.add_.Tensor(x, y)",
    "x.index_add_(0, torch.arange(4), source=y)",
    # No term overflows, but their sum does.
    "x.index_add_(0, torch.arange(4) * 0, y.abs().clamp(max=3e4))",
    "x.scatter_add_(0, torch.zeros(4, 8).long(), y.abs().clamp(max=3e4))",
    "x = x.float(); x.add_(y)",
    "x = x.float(); x[:, :2].add_(y[:, :2])",
    "y.relu_(); x = y",
]
REFUSED = [
    "torch.add(x, y, out=x)",
    "x[:] += y",
    "x[:, :2].add_(y[:, :2])",
    "view = x.view(4, 8); x.add_(y); x = view",
    "self.total.add_(y.detach()[0]); x = x + self.total",
    "torch._foreach_add_([x], [y])",
]
INTO_A_BUFFER = [
    "self.total.add_(y)",
    "self.total += y",
    "self.total[:] = y",
    "self.total[:4].add_(y[:4])",
    "self.total.data.copy_(y)",
    "torch.add(self.total, y, out=self.total)",
    "torch._foreach_add_([self.total], [y])",
]


def summing(code, gain):
    """`x` is a half layer's result, and `y` that of the layer `loud`."""
    lines = "def body(self, given):", "x, y = self.first(given), self.loud(given)", code, "return x"
    exec("\n    ".join(lines), scope := {"torch": torch})

    class Sums(nn.Module):
        _body = scope["body"]

        def forward(self, x):
            return self.norm(self.next(self._body(x)))

    model = Sums()
    model.first, model.loud, model.next = (nn.Linear(8, 8) for _ in range(3))
    model.norm = nn.LayerNorm(8)
    model.loud.weight.data *= gain
    model.register_buffer("total", torch.arange(8.0))
    if "cos" in code:
        model.register_buffer("cos", torch.rand(8))
    return model, torch.randn(4, 8)


def with_gradient(model, x, weight):
    output = model(x)
    return output, torch.autograd.grad((output.float() * x).sum(), weight)[0]


@pytest.mark.parametrize("gain", [1, 1e6])
@pytest.mark.parametrize("start", ["", "x = x * self.cos; "], ids=["half", "float32"])
@pytest.mark.parametrize("code", RIGHT)
def test_a_sum_in_place_differs_only_by_its_rounding(code, start, gain):
    model, x = summing(start + code, gain)
    expected, slope = with_gradient(model, x, model.loud.weight)
    output, gradient = with_gradient(cast(model, F16, float32="loud"), x.half(), model.loud.weight)
    assert (type(output), output.dtype) == (torch.Tensor, F16)
    assert error(output, expected) < 0.005
    assert torch.equal(gradient, slope) or error(gradient, slope) < 0.01


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("code", REFUSED)
def test_a_sum_that_has_to_end_in_float16_is_refused_and_the_advice(code, mode):
    for gain in 1, 1e6:
        model, x = summing(code, gain)
        ours, advised = (cast(copy.deepcopy(model), F16, float32=name) for name in ("loud", ""))
        with mode():
            if gain > 1:
                with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
                    ours(x.half())
            assert error((ours if gain == 1 else advised)(x.half()), model(x)) < 0.005


@pytest.mark.parametrize("code", INTO_A_BUFFER)
@torch.no_grad()
def test_a_large_value_in_a_buffer_does_not_overflow_in_the_next_pass(code):
    model, x = summing(f"x = x + self.total; y = y[0]; {code}", 1e6)

    def cast_inside_another(dtype, *names):
        parent = nn.Sequential(nn.Identity(), copy.deepcopy(model), nn.Linear(8, 8))
        return cast(parent, dtype, float32=("1.loud", *names))[:2]

    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        cast_inside_another(F16)(x.half())
    cases = [(F16, "1"), (F16, "1.total"), (torch.bfloat16,)]
    models = [(cast_inside_another(*case), case[0]) for case in cases]
    for _ in range(2):
        expected = model(x)
        for ours, dtype in models:
            assert error(ours(x.to(dtype)), expected) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("held", [F16, torch.float32], ids=str)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=on_old_torch(OLD_COMPILE))])
@torch.no_grad()
def test_a_buffer_of_either_dtype_takes_small_values_and_refuses_large_ones(held, compiles):
    def run(gain, float32):
        model, x = summing("self.total.add_(y[0]); x = x + self.total", gain)
        ours = copy.deepcopy(model)
        ours.total = ours.total.to(held)
        cast(ours, F16, float32=float32)
        call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
        assert error(call(x.half()), model(x)) < 0.005
        assert error(ours.total, model.total) < 0.005

    run(1, "loud")
    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        run(1e6, "loud")
    run(1e6, "")


@torch.no_grad()
def test_a_float32_module_may_write_large_values_to_its_own_buffer():
    inner, x = summing("x = x + self.total; self.total.add_(given[0])", 1)
    model = nn.Sequential(nn.Linear(8, 8), inner, nn.Linear(8, 8))
    model[0].weight.data *= 1e6
    ours = cast(copy.deepcopy(model), F16, float32=("0", "1"))
    for _ in range(2):
        assert error(ours(x.half()), model(x)) < 0.005


@pytest.mark.parametrize("code", ["torch.add(x, y, out=x)", "torch._foreach_add_([x], [y])"])
@torch.no_grad()
def test_a_float32_value_is_large_after_any_kind_of_write(code):
    model, x = summing(f"x = x * self.cos; {code}", 1e6)
    expected = model(x)
    assert error(cast(model, F16, float32="loud")(x.half()), expected) < 0.005


@torch.no_grad()
def test_a_sum_into_the_callers_own_tensor():
    model, x = summing("given.add_(y)", 1e6)
    given = x.half()
    model(x)
    cast(model, F16, float32="loud")(given)
    assert error(given, x) < 0.005


@torch.no_grad()
def test_a_sum_into_a_part_of_the_callers_tensor_is_refused_and_the_advice():
    model, x = summing("given[:2].add_(y[:2])", 1e6)
    ours, advised = (cast(copy.deepcopy(model), F16, float32=name) for name in ("loud", ""))
    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        ours(x.half())
    given = x.half()
    advised(given)
    model(x)
    assert error(given, x) < 0.005


@on_old_torch(OLD_COMPILE)
@pytest.mark.parametrize(
    ("target", "kept"),
    [
        ("given", "loud"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("given[:]", "loud"), ("self.sum", "loud"), ("given", "")]
        ),
    ],
)
@torch.no_grad()
def test_a_graph_refuses_a_sum_that_outlives_it_and_the_advice(target, kept):
    def compiled(code, gain):
        model, x = summing(code, gain)
        model.sum = torch.zeros(4, 8).half()
        expected = model(x.clone())
        cast(model, F16, float32=kept)
        return torch.compile(model, fullgraph=True, backend="aot_eager"), x.half(), expected

    model, x, expected = compiled(f"{target}.add_(y)", 1)
    assert error(model(x), expected) < 0.005
    model, x, _ = compiled(f"{target}.add_(y)", 1e6)
    with pytest.raises(RuntimeError, match=r"x = x \+ y"):
        model(x)
    model, x, expected = compiled(f"x = {target} + y", 1e6)
    assert error(model(x), expected) < 0.005


TRANSFORMS = {
    "vmap": lambda model, x: torch.func.vmap(model)(torch.stack([x * 0, x]))[1],
    "grad": lambda model, x: torch.func.grad(lambda x: (y := model(x), y.sum())[::-1], 0, True)(x)[
        1
    ],
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x * 0,))[0],
    "vmap of vjp": lambda model, x: torch.func.vmap(lambda x: torch.func.vjp(model, x)[0])(x[None])[
        0
    ],
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_transforms_of_torch_func_refuse_too(transform):
    for gain in 1, 1e6:
        model, x = summing("x[:, :2] = y[:, :2]", gain)
        ours, advised = (cast(copy.deepcopy(model), F16, float32=name) for name in ("loud", ""))
        if gain > 1:
            with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
                transform(ours, x.half())
        assert error(transform(ours if gain == 1 else advised, x.half()), model(x)) < 0.005


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_float32_module_that_writes_to_its_argument(mode):
    class Writer(nn.Linear):
        def forward(self, x, out):
            out[:] = super().forward(x) * 1e6

    model, x = summing("self.writer(given, out=x)", 1)
    model.writer = Writer(8, 8)
    expected = model(x)
    cast(model, F16, float32="writer")
    with mode():
        assert error(model(x.half()), expected) < 0.005


def test_a_write_through_another_view_counts():
    model, x = summing("view = x[:, :4]; x.add_(y); view.zero_()", 1)
    expected = model(x)
    assert error(cast(model, F16, float32="loud")(x.half()), expected) < 0.005


COMPILED = ["x.add_(y)", "x += y", RIGHT[8], RIGHT[14], "x = x * self.cos; x.add_(y)", *RIGHT[16:]]


@needs_newer_compile
@pytest.mark.parametrize("code", mostly_slow(COMPILED, "x.add_(y)"))
def test_a_sum_in_a_graph(code):
    model, x = summing(code, 1e6)
    expected = model(x)
    cast(model, F16, float32="loud")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for runner in compiled, torch.export.export(model, (x.half(),)).module():
        assert error(runner(x.half()), expected) < 0.005


@on_old_torch(AttributeError)  # It lacks the option below.
@pytest.mark.slow
def test_a_sum_before_a_graph_break():
    model, x = summing("x.add_(y); torch._dynamo.graph_break()", 1e6)
    expected = model(x)
    compiled = torch.compile(cast(model, F16, float32="loud"), backend="aot_eager")
    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        assert error(compiled(x.half()), expected) < 0.005


@on_old_torch(AssertionError)  # The compiler's own error comes first.
@pytest.mark.parametrize("code", mostly_slow(REFUSED[1:-1], REFUSED[2]))
def test_a_graph_refuses_too(code):
    model, x = summing(code, 1e6)
    compiled = torch.compile(cast(model, F16, float32="loud"), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="Add the module whose forward does that"):
        compiled(x.half())


@pytest.mark.parametrize("gain", [1, 1e6])
@pytest.mark.parametrize("code", ["x += y", "x.add_(y)", "x = x + y.to(x.dtype)"])
def test_a_private_method_that_is_called_directly_or_again_in_backward(code, gain):
    model, x = summing(code, gain)
    expected = model(x)
    cast(model, F16, float32="loud")
    assert error(model.norm(model.next(model._body(x.half()))), expected) < 0.005
    body = model._body
    model._body = lambda x: checkpoint(lambda x: body(x).abs(), x, use_reentrant=False)
    gradient = with_gradient(model, x.half(), model.loud.weight)[1]
    model._body = lambda x: body(x).abs()
    assert torch.equal(gradient, with_gradient(model, x.half(), model.loud.weight)[1])
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    "code", ["x += y", RIGHT[14], "x[:] = y", "x = y.to(x.dtype)", "x = self.norm(y)"]
)
def test_a_forward_pass_reads_no_value_on_the_host(code):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in func.tags
            return func(*args, **kwargs or {})

    model, x = summing(code, 1)
    expected = model(x)
    cast(model, F16, float32=("loud", "norm"))
    with Reads():
        output = model(x.half())
    assert error(output, expected) < 0.005
