"""Recompute's temporary subclass and its mark on the storage show in no result, and do not stay."""

import copy
import io
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from torch import nn
from torch.overrides import has_torch_function

from modelkit import amp
from modelkit._torch.autograd import is_copy_on_write, no_torch_function
from modelkit.amp._layers import _group_norm
from modelkit.amp._recompute import support
from tests import test_docs
from tests.amp.models import Net, batch, gradients, kept, run
from tests.amp.test_recompute import (
    ACTIVATIONS,
    CHANGES,
    SHAPE,
    Probe,
    compare,
    plain_and_lean,
    then,
)
from tests.marks import mostly_slow, needs_newer_compile
from tests.precision import distance, wake


class Own(torch.Tensor):
    pass


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("cls", [torch.Tensor, MetaTensor, Own])
def test_nothing_is_left_on_a_tensor_that_outlives_the_pass(cls, fails):
    seen = []

    def after(y):
        seen.extend([y, y[1:], F.silu(y)])
        assert all(isinstance(tensor, cls) and has_torch_function((tensor,)) for tensor in seen)
        return y if not fails else y.view(7)

    model = amp.optimize(Probe(after), recompute=True)
    x = torch.randn(SHAPE)
    try:
        run(model, MetaTensor(x) if cls is MetaTensor else x.as_subclass(cls))
    except RuntimeError:
        assert fails
    assert [type(tensor) for tensor in seen] == [cls] * 3
    assert not any(map(is_copy_on_write, seen))


def test_no_mark_is_left_on_a_storage_that_only_an_unseen_alias_holds():
    def after(y):
        with no_torch_function():
            held.append(y.detach())
        return y

    held = []
    run(amp.optimize(Probe(after), recompute=True), torch.randn(SHAPE))
    assert not is_copy_on_write(held[0])


def test_the_work_grows_with_the_norms_and_not_with_the_ops():
    def calls(ops):
        def after(y):
            y = F.silu(y) * 2
            for _ in range(ops):
                y = y.sin()
            return y

        def count(frame, event, _):
            ours.append(
                event == "call" and frame.f_globals.get("__name__", "").startswith("modelkit")
            )

        model, ours = amp.optimize(Probe(after), recompute=True), []
        run(model, torch.randn(SHAPE))
        previous = sys.getprofile()
        sys.setprofile(count)
        try:
            run(model, torch.randn(SHAPE)).sum().backward()
        finally:
            sys.setprofile(previous)
        return sum(ours)

    assert 0 < calls(1) == calls(50)


def test_anothers_hooks_get_an_unmarked_tensor():
    """CUDA's allocator ignores `record_stream` on a marked storage, and offloading relies on it."""
    marks = []

    def pack(tensor):
        marks.append((type(tensor), is_copy_on_write(tensor)))
        return tensor

    def after(y):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return y.sin()

    run(amp.optimize(Probe(after), recompute=True), torch.randn(SHAPE))
    assert marks == [(torch.Tensor, False)]


def test_an_unseen_alias_is_not_swapped_along_with_another_norms_output():
    class Two(Probe):
        def forward(self, x):
            first, second = self.norm(self.stem(x)), self.norm(self.stem(-x.flip(0)))
            alias, writer = (torch.empty(0, dtype=first.dtype) for _ in range(2))
            alias.data = writer.data = first
            writer.mul_(2)
            return second * alias

    compare(Two(None))


@pytest.mark.parametrize("norm", mostly_slow(["group", "layer, pre-norm", "instance"], "group"))
def test_meta_tensors_save_as_much_and_are_checked_as_well(norm):
    x = MetaTensor(torch.randn(SHAPE), meta={"patient": 7})
    for after, dropped in ACTIVATIONS.values():
        assert compare(Probe(after, norm), x) == dropped
    for name in CHANGES.keys() - {"as_subclass"}:
        compare(Probe(CHANGES[name], norm), x)


@pytest.mark.parametrize("first", [True, False])
def test_an_op_with_a_meta_tensor_beside_a_plain_output(first):
    other = MetaTensor(torch.randn(SHAPE).half(), meta={"patient": 7})
    model = Probe(lambda y: other * y if first else y * other)
    compare(model)
    assert run(amp.optimize(model, recompute=True), torch.randn(SHAPE)).meta["patient"] == 7


def saved_and_loaded(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
    "torch.save": saved_and_loaded,
    "repr": lambda y: repr(y[0, 0, 0, :2]),
    "format": lambda y: f"{y[0, 0, 0, 0]:.2f}",
    "shared memory": lambda y: y.share_memory_().clone(),
    "iteration": lambda y: torch.stack([*y]),
    "as an index": lambda y: y[y > 0],
    "in a dict": lambda y: {y: 1}[y],
    "new": lambda y: y.new_zeros(2),
    "named tuple": lambda y: y.max(0).values,
    "einsum": lambda y: torch.einsum("bchw,bcwk->bchk", [y, y]),
    "reflected": lambda y: 2 - torch.ones(16) / y.exp(),
    "attribute": lambda y: (setattr(y, "note", 1), y.relu(), y.note)[2],
    "hook": lambda y: y.register_hook(lambda grad: grad * 2) and y.retain_grad(),
    "inner gradient": lambda y: torch.autograd.grad(F.silu(y).sum(), y, retain_graph=True)[0],
    "distribution": lambda y: torch.distributions.Normal(y, 1).log_prob(y + 1),
    "scripted": torch.jit.trace(torch.sin, torch.ones(1)),
    "vmap": torch.vmap(torch.sin),
}


@pytest.mark.parametrize("name", USES)
def test_a_watched_output_acts_as_any_tensor(name):
    results = []
    compare(Probe(then(lambda y: results.append(USES[name](y))), "layer"))
    expected, found = results[:2]
    assert type(found) is type(expected)
    assert torch.equal(found, expected) if torch.is_tensor(found) else found == expected


@pytest.mark.parametrize("name", ["mul_", "silu then add_", "function"])
@pytest.mark.parametrize("unseen", [False, True])
def test_another_thread_changes_the_output(name, unseen):
    def after(y):
        view = y[:]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(CHANGES[".data" if unseen else name], view).result()
        return y

    compare(Probe(after))


def test_ops_that_work_in_several_threads_accept_a_marked_storage():
    """torch refuses to remove the mark from within a parallel loop."""
    ops = [F.silu, torch.tanh, torch.clone, lambda y: y.softmax(1), lambda y: y.cumsum(1)]
    ops += [lambda y: F.max_pool2d(y, 2), lambda y: F.pad(y, [1] * 4, "reflect"), lambda y: y @ y]
    ops += [lambda y: F.unfold(y, 2), lambda y: y.sort().values, lambda y: F.pixel_shuffle(y, 2)]
    ops += [lambda y: F.grid_sample(y, y[:, :2].permute(0, 2, 3, 1), align_corners=False)]
    ops += [lambda y: F.scaled_dot_product_attention(y, y, y)]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        compare(Probe(lambda y: y + sum(op(y).mean() for op in ops), "layer"))
    finally:
        torch.set_num_threads(threads)


def with_a_break(y):
    activated = F.silu(y)
    torch._dynamo.graph_break()
    return activated * y


COMPILED = {
    "silu": lambda y: F.silu(y),
    "in place": lambda y: y.mul_(2),
    "view": lambda y: y.transpose(2, 3),
    "matmul": lambda y: y @ y,
    "no gradient": lambda y: y.detach() @ y.detach(),
    "graph break": with_a_break,
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *itertools.product(COMPILED, ["eager", "aot_eager"]),
        pytest.param("matmul", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_function_is_given_the_output(name, backend, request):
    if name != "graph break":
        request.applymarker(needs_newer_compile)
    compiled = torch.compile(COMPILED[name], backend=backend, fullgraph=name != "graph break")
    plain, lean = plain_and_lean(Probe(lambda y: compiled(y)))
    x = torch.randn(SHAPE)
    output = run(lean, x)
    assert type(output) is torch.Tensor
    assert distance(gradients(lean, output), gradients(plain, run(plain, x))) < 0.01
    # Only a graph's first run takes the class off, so what follows a break is compiled twice.
    run(lean, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(lean, x), output)


def test_a_compiled_function_keeps_a_subclass():
    compiled, types = torch.compile(lambda y: y.sin(), backend="eager"), []
    model = Probe(then(lambda y: types.append(type(compiled(y)))))
    for candidate in plain_and_lean(model):
        run(candidate, torch.randn(SHAPE).as_subclass(Own))
    assert types == [Own, Own]


@pytest.mark.slow
def test_a_compiled_model_with_a_graph_break():
    model = Net()
    model.blocks[0].act.forward = torch.compiler.disable(lambda y: F.silu(y))
    expected = gradients(model, run(amp.optimize(model), dtype=torch.float16))
    compiled = torch.compile(amp.optimize(model, recompute=True), backend="aot_eager")
    for _ in range(2):
        output = run(compiled, dtype=torch.float16)
        assert type(output) is torch.Tensor
        assert distance(gradients(model, output), expected) < 5e-3


@pytest.mark.parametrize("float32", [(), "0", "1", "1.weight", "2", "3", "4", "5", "7.bias"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda channels: nn.GroupNorm(2, channels)])
def test_a_model_that_was_cast(float32, norm, half, device):
    class Residual(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * x + x

    layers = nn.Conv2d(2, 4, 1), norm(4), nn.PReLU(), Residual(4, 4, 1), nn.LayerNorm(8)
    model = wake(nn.Sequential(*layers, nn.Linear(8, 8), nn.SiLU(), nn.Conv2d(4, 2, 1)))
    plain = amp.optimize(amp.cast(model.to(device), half, float32=float32))
    lean, x = amp.optimize(copy.deepcopy(plain), recompute=True), batch(16).to(device, half)
    expected, output = run(plain, x, dtype=half), run(lean, x, dtype=half)
    assert type(output) is torch.Tensor
    assert torch.equal(output, expected)
    assert torch.equal(gradients(lean, output), gradients(plain, expected))
    assert kept(lean, x, dtype=half) < kept(plain, x, dtype=half)


@pytest.mark.parametrize("way", ["refuses", "copies"])
def test_memory_that_cannot_be_marked_is_kept(way, monkeypatch):
    clone, foreign, calls = torch._lazy_clone, torch.from_numpy(np.ones(1)), []

    def lazy_clone(tensor):
        calls.append(tensor)
        return clone(foreign) if way == "refuses" else tensor.clone()

    monkeypatch.setattr(torch, "_lazy_clone", lazy_clone)
    with pytest.warns(UserWarning, match="cannot mark this allocator's memory"):
        assert compare(Probe(nn.SiLU())) == 0
    calls.clear()
    with pytest.warns(UserWarning, match="cannot mark"):
        run(amp.optimize(Net(), recompute=True))
    assert len(calls) == 1


def test_tensors_are_kept_on_a_device_whose_writes_cannot_all_be_seen(monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cuda",))
    with pytest.warns(UserWarning, match="cannot see every write to a tensor on cpu"):
        assert compare(Probe(nn.SiLU())) == 0


@pytest.mark.parametrize("name", ["_lazy_clone", "_C._is_cow_tensor", "_C._has_storage"])
def test_tensors_are_kept_if_a_private_part_is_missing(name, monkeypatch):
    model = Net()
    expected = gradients(model, run(amp.optimize(model)))
    monkeypatch.delattr(f"torch.{name}")
    with pytest.warns(UserWarning, match=f"this version of torch has no torch.{name}"):
        output = run(amp.optimize(model, recompute=True))
    assert torch.equal(gradients(model, output), expected)


def test_tensors_are_kept_if_a_node_has_renamed_what_it_saves(monkeypatch):
    monkeypatch.setattr(_group_norm, "saved_by", lambda node, name: getattr(node, f"_old_{name}"))
    with pytest.warns(UserWarning, match="stores them differently .*_old_weight"):
        assert compare(Probe(nn.SiLU())) == 0


@pytest.mark.cuda
def test_cuda_malloc_async(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    script = """
from tests.amp.test_recompute import *
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
print(compare(Probe(nn.SiLU()).cuda(), torch.randn(SHAPE, device="cuda")))
"""
    assert test_docs.run("-c", script, cwd=test_docs.ROOT) == "2\n"


def test_a_custom_op_that_writes_without_declaring_it():
    def double(x):
        with torch.no_grad():
            x.data.mul_(2)

    def after(y):
        torch.ops.modelkit_tests.double(y)
        return y

    with torch.library._scoped_library("modelkit_tests", "DEF") as library:
        library.define("double(Tensor x) -> ()")
        library.impl("double", double, "CompositeImplicitAutograd")
        assert compare(Probe(after)) == 0
