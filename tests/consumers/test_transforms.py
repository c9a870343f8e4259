"""pytree, and the transforms and tracers that take an output apart."""

import json
import subprocess
import sys

import onnxruntime
import pytest
import torch
from monai.data import decollate_batch
from monai.inferers import sliding_window_inference
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from modelkit import ModelOutput, named_tensors
from tests.samples import Net, Out, Pair, Rich, assert_output, batch


def test_pytree_round_trip_and_key_paths():
    out = Rich(1, Out(2, 3), extras={"a": 4}, scale=None)
    leaves, spec = pytree.tree_flatten(out)
    assert leaves == [1, 2, 3, 4, None]
    assert_output(pytree.tree_unflatten(leaves, spec), out)
    paths, keyed_spec = pytree.tree_flatten_with_path(out)
    assert keyed_spec == spec
    assert [pytree.key_get(out, path) for path, _ in paths] == leaves
    assert [pytree.keystr(path) for path, _ in paths[:2]] == ["['sample']", "['hidden']['sample']"]


def test_the_stored_form_of_a_tree_spec():
    """Exported programs hold this name and context."""
    spec = pytree.tree_structure(Out(1, 2))
    text = pytree.treespec_dumps(spec)
    node = json.loads(text)[1]
    assert (node["type"], node["context"]) == ("tests.samples.Out", '["sample", "loss"]')
    assert pytree.treespec_loads(text) == spec


def test_unflatten_skips_post_init():
    class Checked(ModelOutput):
        sample: torch.Tensor

        def __post_init__(self):
            assert self.sample.ndim == 2

    assert pytree.tree_map(len, Checked(batch())).sample == 4


def test_a_leaf_mapped_to_none_follows_the_rule_for_keys():
    assert_output(pytree.tree_map(lambda _: None, Out(1, 2)), Out(None))


def test_vmap():
    def per_row(inputs):
        return Out(inputs.sample * 2, inputs.sample @ inputs.hidden)

    x, weights = batch(), torch.ones(3)
    expected = Out(x * 2, x.sum(1))
    assert_output(torch.vmap(per_row)(Pair(x, torch.ones(4, 3))), expected)
    assert_output(torch.vmap(per_row, in_dims=(Pair(0, None),))(Pair(x, weights)), expected)


def test_grad():
    gradient = torch.func.grad(lambda o: (o.sample * o.hidden).sum())(Pair(batch(), batch() + 1))
    assert_output(gradient, Pair(batch() + 1, batch()))


def test_non_reentrant_checkpointing():
    plain, checkpointed = Net(), Net()
    expected = plain(batch())
    actual = checkpoint(lambda o: checkpointed(o.sample), Out(batch()), use_reentrant=False)
    assert_output(actual, expected)
    expected.loss.sum().backward()
    actual.loss.sum().backward()
    torch.testing.assert_close(checkpointed.body.weight.grad, plain.body.weight.grad)


class TakesAnOutput(Net):
    def forward(self, inputs):
        return super().forward(inputs.sample + inputs.loss)


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(strict, tmp_path):
    model, size = TakesAnOutput(), torch.export.Dim("size")
    program = torch.export.export(
        model, (Out(batch(), batch()),), dynamic_shapes=([{0: size}, {0: size}],), strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = Out(batch(6), batch(6, seed=2))
    with torch.serialization.safe_globals([Out]):
        loaded = torch.export.load(tmp_path / "model.pt2")
    assert_output(program.module()(inputs), model(inputs))
    assert_output(loaded.module()(inputs), model(inputs))


def test_an_exported_program_refuses_other_keys():
    class Model(nn.Module):
        def forward(self, inputs):
            return inputs.sample + inputs.mask

    module = torch.export.export(Model(), (Pair(batch(), batch(), mask=batch()),)).module()
    with pytest.raises(ValueError, match="tree spec"):
        module(Pair(batch(), batch(), loss=batch()))


@pytest.mark.slow
def test_an_exported_program_loads_in_another_process(tmp_path, pytestconfig):
    torch.export.save(torch.export.export(Net(), (batch(),)), tmp_path / "model.pt2")
    script = (
        "import sys, torch; from tests.samples import batch;"
        "torch.save(torch.export.load(sys.argv[1]).module()(batch()), sys.argv[2])"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt2", tmp_path / "out.pt"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    assert_output(torch.load(tmp_path / "out.pt", weights_only=False), Net()(batch()))


class Nested(Net):
    def forward(self, x):
        output = super().forward(x)
        return output | {"hidden": (output.hidden, x + 1)}


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    model, path = Nested().eval(), str(tmp_path / "model.onnx")
    expected = model(batch(seed=2))
    names = [name for name, _ in named_tensors(expected)]
    assert names == ["sample", "hidden.0", "hidden.1", "loss"]
    torch.onnx.export(model, (batch(),), path, input_names=["x"], output_names=names, dynamo=dynamo)
    session = onnxruntime.InferenceSession(path)
    for name, tensor in named_tensors(expected):
        (array,) = session.run([name], {"x": batch(seed=2).numpy()})
        torch.testing.assert_close(torch.from_numpy(array), tensor)


def test_jit_trace_gives_a_plain_dict():
    model = Net()
    actual = torch.jit.trace(model, batch(), strict=False)(batch(seed=2))
    assert type(actual) is dict
    assert list(actual) == ["sample", "hidden", "loss"]
    torch.testing.assert_close(actual, dict(model(batch(seed=2))))


@pytest.mark.parametrize("container", [dict, Out])
class TestLimitsOfAnyDict:
    """The limits that docs/outputs.md lists."""

    @pytest.fixture
    def model(self, container):
        class Model(nn.Module):
            def forward(self, x):
                return container(sample=x * 2)

        return Model()

    def test_reentrant_checkpointing_detaches(self, model):
        x = batch().requires_grad_()
        assert not checkpoint(model, x, use_reentrant=True)["sample"].requires_grad
        (sample,) = checkpoint(lambda x: tuple(model(x).values()), x, use_reentrant=True)
        assert sample.requires_grad

    def test_full_backward_hooks_are_not_called(self, model):
        calls = []
        model.register_full_backward_hook(lambda *args: calls.append(args))
        with pytest.warns(UserWarning, match="should be a Tensor or a tuple"):
            out = model(batch().requires_grad_())
        out["sample"].sum().backward()
        assert calls == []

    def test_fx_returns_a_plain_dict(self, model):
        out = torch.fx.symbolic_trace(model)(batch())
        assert type(out) is dict
        torch.testing.assert_close(out, {"sample": batch() * 2})

    def test_monai_returns_plain_dicts(self, model):
        image = torch.ones(1, 1, 4, 4)
        result = sliding_window_inference(image, (2, 2), 1, model)
        assert type(result) is type(decollate_batch(model(image))[0]) is dict
        assert_output(Out(result), Out(image * 2))

    def test_unpacking_gives_keys(self, model):
        (first,) = model(batch())
        assert first == "sample"
