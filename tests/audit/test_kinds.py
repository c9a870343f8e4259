"""Outputs of any kind, no autocast, a model's own autocast, and what a simulation refuses."""

import functools

import pytest
import torch
import torch.distributions as D
from torch import nn

from modelkit import amp
from tests.audit.models import Apply, activations, mlp, slow, switch
from tests.audit.test_isolation import Box, Slotted, both_ways
from tests.cast import models as cast_models
from tests.marks import needs_simulation

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
OUTPUTS = {
    "Independent": lambda self, y: D.Independent(D.Normal(y, 1), 1),
    "nested objects": lambda self, y: [Box({"b": Box(Slotted(frozenset([y])))})],
    "a closure": lambda self, y: lambda: y,
    "an attribute": lambda self, y: setattr(self, "loss", y),
}


@both_ways
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_graph_is_found_in_any_output(kind, simulate, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", True)
    net, args = mlp()
    model = Apply(lambda self, x: OUTPUTS[kind](self, self.net(x)), net=net)
    expected = amp.audit(net, args, simulate=simulate).saved_bytes
    assert expected
    assert amp.audit(model, args, simulate=simulate).saved_bytes == expected


def test_a_loss_that_is_left_in_the_batch():
    net, (x,) = mlp()
    model, batch = Apply(lambda self, b: b.update(loss=self.net(b["x"])), net=net), {"x": x}
    assert amp.audit(model, (batch,)).saved_bytes == amp.audit(net, x).saved_bytes
    assert list(batch) == ["x"]


class TestWithoutAutocast:
    @both_ways
    def test_each_figure(self, simulate):
        model, args = mlp()
        with torch.autocast("cpu"):
            report = amp.audit(model, args, dtype=F32, simulate=simulate)
        # The input, what each of three layers is given, and two statistics for each row.
        assert report.saved_bytes == {F32: 4 * 10 * (8 + 3 * 16 + 2)}
        assert (report.dtype, report.upcasts, report.advice) == (F32, [], None)
        assert str(report).startswith("Sequential without autocast on ")
        assert "CPU autocast" not in str(report)

    @both_ways
    def test_a_cast_model_keeps_half_as_much(self, simulate):
        model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4))
        audit = functools.partial(amp.audit, model, dtype=F32, simulate=simulate)
        whole = activations(audit(torch.ones(10, 8)))
        amp.cast(model, BF16)
        assert audit(torch.ones(10, 8, dtype=BF16)).saved_bytes == {BF16: whole // 2}

    @needs_simulation
    @pytest.mark.parametrize("name", ["llama", slow("vae"), slow("t5")])
    def test_a_simulation_follows_what_cast_kept(self, name):
        model, ids = getattr(cast_models, name)(), torch.randint(64, (2, 16))
        kept = "decoder.up_blocks.0.resnets.0" if name == "vae" else ()
        args = {"llama": (ids,), "vae": (torch.randn(1, 3, 8, 8).half(),), "t5": (ids, None, ids)}
        amp.cast(model, F16, float32=kept)
        real, fake = (amp.audit(model, args[name], dtype=F32, simulate=s) for s in (None, "cuda"))
        assert real.saved_bytes.keys() >= {F16, F32}
        for place, sizes in real.saved_bytes_by_module.items():
            # Attention has other kernels on a GPU.
            if "Attention" not in real.module_types[place]:
                assert fake.saved_bytes_by_module[place] == sizes, place

    def test_a_model_that_enters_autocast_itself_gets_advice(self):
        net, args = mlp()
        model = Apply(torch.autocast("cpu", F16)(lambda self, x: self.net(x)), net=net)
        assert amp.audit(model, args, dtype=F32).advised_bytes == amp.audit(net, args).advised_bytes


@needs_simulation
@pytest.mark.filterwarnings("ignore:.*Disabling")
class TestItsOwnCudaAutocast:
    @pytest.mark.parametrize("outer", [F16, F32])
    @pytest.mark.parametrize("inner", [F16, BF16, F32])
    def test_a_with_block_is_followed(self, outer, inner):
        def forward(self, x):
            with torch.autocast("cuda", None if inner == F32 else inner, enabled=inner != F32):
                return self.net(x)

        net, args = mlp()
        found = amp.audit(Apply(forward, net=net), args, dtype=outer, simulate="cuda")
        expected = amp.audit(net, args, dtype=inner, simulate="cuda")
        assert inner in found.saved_bytes
        assert found.saved_bytes == expected.saved_bytes
        assert found.advised_bytes == expected.advised_bytes

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test_a_decorator_that_turns_it_off_needs_a_gpu_or_the_advice(self):
        def with_block(self, x):
            with torch.autocast("cuda", enabled=False):
                return self.net(x)

        @torch.autocast("cuda", enabled=False)
        def forward(self, x):
            return older_spelling(self, x)

        @torch.cuda.amp.autocast(False)
        def older_spelling(self, x):
            return self.net(x)

        net, args = mlp()
        model = Apply(forward, net=net)
        if not torch.cuda.is_available():
            with pytest.raises(RuntimeError, match=r"such as a decorator.*`with` block"):
                amp.audit(model, args, simulate="cuda")
            model.function = with_block
        assert list(amp.audit(model, args, simulate="cuda").saved_bytes) == [F32]

    def test_a_decorator_that_torch_has_switched_off_is_refused_and_the_advice(self):
        def with_block(self, x):
            with torch.autocast("cuda", BF16):
                return self.net(x)

        net, args = mlp()
        decorated = torch.autocast("cuda", BF16)(lambda self, x: self.net(x))
        model = nn.Sequential(Apply(decorated, net=net))
        if not torch.cuda.is_available():
            with pytest.raises(RuntimeError, match=r"^0 \(Apply\) enters a torch.*`with` block"):
                amp.audit(model, args, simulate="cuda")
            model[0].function = with_block
        report = amp.audit(model, args, simulate="cuda")
        assert BF16 in report.saved_bytes
        assert not report.notes


@needs_simulation
class TestRefusals:
    @pytest.mark.slow
    def test_switch_transformers(self):
        model, args = switch()
        with pytest.raises(RuntimeError, match=r"^encoder.block.*mlp.* leave simulate out"):
            amp.audit(model, args, simulate="cuda")
        assert activations(amp.audit(model, args, dtype=BF16))

    def test_values_that_were_made_on_the_cpu_can_be_read(self):
        def forward(self, x):
            is_kept = torch.rand(()) < torch.linspace(1, 2, 2).tolist()[1]
            return self.net(x) if is_kept else x

        net, args = mlp()
        audit = functools.partial(amp.audit, args=args, simulate="cuda")
        assert audit(Apply(forward, net=net)).saved_bytes == audit(net).saved_bytes

    def test_a_sparse_tensor(self):
        model = Apply(lambda self, x: self.graph @ x, graph=torch.eye(4).to_sparse())
        x = torch.ones(4, 4, requires_grad=True)
        with pytest.raises(RuntimeError, match=r"^Apply holds or is given a sparse.*simulate out"):
            amp.audit(model, x, simulate="cuda")
        assert amp.audit(model, x, dtype=F32).model == "Apply"

    def test_an_error_from_an_op_is_quoted(self):
        model, _ = mlp()
        with pytest.raises(
            RuntimeError, match=r'^0 \(Linear\).*linear raised ".*model or its inputs'
        ):
            amp.audit(model, torch.ones(3, 3), simulate="cuda")

    def test_the_models_own_error_passes_through(self):
        def forward(self):
            raise RuntimeError("mine")

        with pytest.raises(RuntimeError, match=r"^mine$"):
            amp.audit(Apply(forward), simulate="cuda")
