import copy
import functools
import pickle
import random
from pathlib import Path

import accelerate
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.normalization import RMSNorm
from monai.networks.blocks import SABlock
from torch import nn

import modelkit
from modelkit import amp
from modelkit._modules.patterns import lineage
from modelkit.amp._cast.steps import cast_steps
from modelkit.amp._debug.calls import repeated_call
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import steps_of
from modelkit.amp._steps.functional import Functional
from tests.amp.architectures import ARCHITECTURES
from tests.amp.models import Block, Net, batch, run
from tests.audit.models import (
    HELPED,
    Apply,
    Decoder,
    Normed,
    activations,
    llama,
    mlp,
    records,
    slow,
)
from tests.marks import needs_simulation
from tests.precision import Meter, outputs_of, without_onednn
from tests.releases.test_promises import stored

BF16, F32 = torch.bfloat16, torch.float32


def follow(advice, model):
    exec(f"import modelkit\n{advice}", {"model": model})


def optimize_call(model):
    return str(repeated_call(model))


def check_advice(model, args, **options):
    """Follow the advice, check its promise and that none is left, and return it."""
    audit = functools.partial(amp.audit, model, args, **{"dtype": BF16, **options})
    steps = [steps_of(module) for module in model.modules()]
    before = audit()
    assert steps == [steps_of(module) for module in model.modules()]
    assert before.advised_bytes <= 0.95 * activations(before)
    follow(before.advice, model)
    after = audit()
    assert activations(after) == before.advised_bytes
    assert (after.advice, after.advised_bytes) == (None, None)
    return before.advice


def freed_with_the_graph(model, args):
    """By the tests' own meter, which shares no code with the audit."""
    torch.manual_seed(0)
    with Meter() as meter:
        outputs = outputs_of(run(model, *(arg.clone() for arg in args)))
        nodes = [output.grad_fn for output in outputs]
        del outputs
    held = meter.held()
    del nodes
    return held - meter.held()


FAST = "MONAI DiffusionModelUNet", "MONAI UNet", "diffusers AutoencoderKL"


@pytest.mark.parametrize("name", [name if name in FAST else slow(name) for name in HELPED])
def test_the_promise_holds_and_the_model_still_trains(name):
    model, args = HELPED[name]()
    stock = freed_with_the_graph(model, args)
    check_advice(model, args)
    assert freed_with_the_graph(model, args) < stock
    with without_onednn():
        sum(output.float().mean() for output in outputs_of(run(model, *args))).backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


@needs_simulation
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("MONAI DiffusionModelUNet", "adapters.monai"),
        slow("diffusers AutoencoderKL", "adapters.diffusers"),
        slow("MONAI DynUNet", "amp"),
    ],
)
def test_the_promise_holds_in_a_simulation(name, package):
    advice = check_advice(*HELPED[name](), simulate="cuda", dtype=torch.float16)
    assert advice == f"modelkit.{package}.optimize(model, recompute=True)"


def test_a_call_that_saves_nothing_is_not_advised():
    model = nn.Sequential(nn.GroupNorm(1, 1).requires_grad_(False), nn.Conv2d(1, 1, 1))
    x = torch.randn(2, 1, 8, 8)
    report = amp.audit(model, x)
    assert report.advice is None
    assert activations(amp.audit(amp.optimize(model, recompute=True), x)) == activations(report)


@pytest.mark.parametrize(("ballast", "is_advised"), [(25_000, True), (25_400, False)])
def test_the_saving_has_to_be_five_percent(ballast, is_advised):
    def forward(self, x, other):
        return self.net(x), other.sin()

    net, (x,) = mlp()
    other = torch.ones(ballast // 4, requires_grad=True)
    report = amp.audit(Apply(forward, net=net), (x, other))
    # Alone it keeps 1,840 bytes, of which 1,360 can be saved. That is 5% of 27,200.
    assert activations(report) == 1840 + ballast
    assert report.advised_bytes == (480 + ballast if is_advised else None)


def test_an_option_that_adds_nothing_is_left_out():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2))
    assert check_advice(model, batch()) == "modelkit.amp.optimize(model)"


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (Decoder, ("blocks.*",)),
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Normed(), nn.SiLU()), ("1",)),
        (
            lambda: Apply(
                lambda s, x: F.group_norm(s.inner(s.conv(x)), 1).sin(),
                conv=nn.Conv2d(4, 4, 1),
                inner=Normed(),
            ),
            ("",),
        ),
    ],
)
def test_modules_that_call_a_function_are_named(build, names):
    advice = check_advice(build(), torch.randn(2, 4, 8, 8))
    assert advice == f"modelkit.amp.optimize(model, recompute=True, functional={names!r})"


def test_a_call_that_would_break_backward_is_not_advised():
    def forward(self, x):
        x = self.conv(x)
        x += self.norm(x).sin()
        return x

    model = Apply(forward, conv=nn.Conv2d(2, 2, 1), norm=nn.GroupNorm(1, 2))
    report = amp.audit(model, batch(), dtype=BF16)
    run(model).sum().backward()
    amp.optimize(model)
    if torch.__version__ < "2.10":
        with pytest.raises(RuntimeError, match="a saved tensor was changed in place"):
            amp.audit(model, batch())
    else:
        assert activations(amp.audit(model, batch())) < 0.9 * activations(report)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(model).sum().backward()
    assert report.advice is None


def test_a_call_that_breaks_the_forward_pass_is_reported():
    def forward(self, x):
        x = self.norm(self.conv(x))
        if x.dtype != F32:
            raise TypeError("float32 only")
        return x.sin()

    model = Apply(forward, conv=nn.Conv2d(2, 2, 1), norm=nn.GroupNorm(1, 2))
    report = amp.audit(model, batch())
    assert report.advice is None
    assert report.notes[0] == (
        "modelkit.amp.optimize(model) is not advised, because trying it raised TypeError: "
        "float32 only"
    )
    assert run(model).dtype == F32


@pytest.mark.parametrize("simulate", [None, pytest.param("cuda", marks=needs_simulation)])
def test_a_warm_cache_is_no_saving(simulate):
    table = functools.cache(lambda device: torch.ones(1000, 1000, device=device))

    def forward(self, x):
        return self.net(x)[0, 0] * table(x.device)

    net, args = mlp()
    report = amp.audit(Apply(forward, net=net), args, simulate=simulate)
    assert report.advice is None or torch.__version__ < "2.10"


def test_graphs_that_a_hook_kept_from_earlier_passes_do_not_count():
    (model, args), seen = mlp(), records()
    expected = amp.audit(model, args)
    hook = model.register_forward_hook(lambda _, __, output: seen().append(output))
    if torch.__version__ < "2.10":
        with pytest.raises(RuntimeError, match=r"have it hold tensor\.detach\(\)"):
            amp.audit(model, args)
        hook.remove()
        model.register_forward_hook(lambda _, __, output: seen().append(output.detach()))
    assert amp.audit(model, args) == expected
    assert len(seen()) > 1


def test_each_pass_drops_the_same_layers():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if random.random() < 0.5 and torch.rand(()) < 0.8 else x
        return x

    random.seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GroupNorm(1, 8)) for _ in range(20))
    check_advice(Apply(forward, layers=layers), torch.randn(4, 8))


def test_a_trial_leaves_no_steps_under_accelerates_wrappers():
    try:
        model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(Net())
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    cells = [cell.cell_contents for cell in model.forward.__wrapped__.model_forward.__closure__]
    amp.audit(model, batch())
    closure = model.forward.__wrapped__.model_forward.__closure__
    assert all(cell.cell_contents is before for cell, before in zip(closure, cells, strict=True))
    check_advice(model, batch())


def test_a_traced_part_does_not_stand_in_the_way():
    model, args = mlp()
    model[0] = torch.jit.trace(model[0], args)
    check_advice(model, args)


class TestEarlierOptions:
    def test_a_pattern_that_was_given_to_a_part(self):
        model = nn.Sequential(*(mlp()[0][:3] for _ in range(3)))
        model[1][0], model[2][0] = nn.Linear(16, 16), nn.Linear(16, 16)
        amp.optimize(model[2], float32="0")
        advice = check_advice(model, torch.randn(10, 8))
        assert advice == "modelkit.amp.optimize(model, float32=('2.0',), recompute=True)"
        x = torch.ones(16, dtype=BF16)
        assert run(model[2][0], x).dtype == F32
        assert run(model[0][0], x[:8]).dtype == run(model[1][0], x).dtype == BF16

    def test_a_class_becomes_names(self):
        model = amp.optimize(Net(), float32=[nn.SiLU, "ste?"])
        assert "float32=('stem', 'blocks.*.act')" in check_advice(model, batch())

    def test_functional_is_kept_and_extended(self):
        model = Decoder()
        amp.optimize(model.blocks, functional="0")
        advice = check_advice(model, torch.randn(2, 4, 8, 8))
        assert advice == "modelkit.amp.optimize(model, recompute=True, functional=('blocks.*',))"

    @pytest.mark.parametrize("simulate", [None, pytest.param("cuda", marks=needs_simulation)])
    def test_fused_is_kept(self, simulate):
        def forward(self, x):
            return self.decoder(self.block(self.stem(x)))

        model = Apply(forward, stem=nn.Conv2d(2, 4, 1), block=Block(), decoder=Decoder())
        advice = check_advice(amp.optimize(model, fused=True), batch(), simulate=simulate)
        assert advice.endswith("functional=('decoder.blocks.*',), fused=True)")

    @pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
    def test_a_stored_model_has_no_options_and_gets_no_call_that_would_lose_them(self, version):
        model, args, *_ = stored(version)["models"]["core"]
        model.append(nn.Sequential(nn.Conv2d(4, 4, 1), Normed(), Normed()))
        assert amp.audit(model, args, dtype=BF16).advice is None
        amp.optimize(model, float32="0", recompute=True)
        assert "float32=('0',), recompute=True, functional=" in check_advice(model, args)

    def test_options_survive_copies_and_go_with_restore(self):
        model = amp.optimize(Net(), float32="ste?", recompute=True)
        call = "modelkit.amp.optimize(model, float32=('stem',), recompute=True)"
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert optimize_call(other) == call
        assert optimize_call(amp.optimize(model)) == "modelkit.amp.optimize(model)"
        amp.restore(model)
        assert [list(vars(m)) for m in model.modules()] == [list(vars(m)) for m in Net().modules()]

    def test_parts_that_two_adapters_optimised_get_no_call(self):
        model = nn.Sequential(RMSNorm(8, 1e-6), SABlock(8, 1))
        modelkit.adapters.diffusers.optimize(model[0])
        modelkit.adapters.monai.optimize(model[1])
        assert repeated_call(model) is None

    def test_a_part_repeats_only_the_flags_that_it_can_take(self):
        model, _ = HELPED["MONAI DiffusionModelUNet"]()
        modelkit.adapters.monai.optimize(model, upcast_embeddings=True, upcast_attention=True)
        assert optimize_call(model.out) == "modelkit.adapters.monai.optimize(model)"
        assert optimize_call(model.down_blocks[0]).endswith("(model, upcast_embeddings=True)")

    def test_an_adapters_flags(self):
        model, args = HELPED["MONAI DiffusionModelUNet"]()
        modelkit.adapters.monai.optimize(model, upcast_embeddings=True, upcast_attention=True)
        assert check_advice(model, args) == (
            "modelkit.adapters.monai.optimize(model, recompute=True, upcast_attention=True, "
            "upcast_embeddings=True)"
        )

    def test_what_an_adapter_chose_is_named_only_if_it_would_be_lost(self):
        model, _ = ARCHITECTURES["diffusers DiTTransformer2DModel"]()
        model._keep_in_fp32_modules = ["pos_embed", "ff"]
        modelkit.adapters.diffusers.optimize(model, float32="proj_out_?")
        call = "modelkit.adapters.diffusers.optimize(model, float32=('proj_out_1', 'proj_out_2'))"
        assert optimize_call(model) == call
        assert "float32=('ff',)" in optimize_call(model.transformer_blocks[0])

    def test_a_model_of_two_frameworks_gets_the_adapter_that_keeps_less(self):
        def forward(self, x, tokens):
            return self.norm(self.stem(x)).sin(), self.attention(tokens)

        layers = {"stem": nn.Linear(8, 8), "norm": RMSNorm(8, 1e-6), "attention": SABlock(8, 1)}
        for rows, length, name in (512, 2, "diffusers"), (2, 512, "monai"):
            report = amp.audit(
                Apply(forward, **layers), (torch.ones(rows, 8), torch.ones(1, length, 8))
            )
            assert report.advice.startswith(f"modelkit.adapters.{name}.")

    @pytest.mark.parametrize("simulate", [None, pytest.param("cuda", marks=needs_simulation)])
    def test_a_cast_keeps_its_steps(self, simulate):
        model, x = amp.cast(Net(), BF16, float32="blocks.0.conv"), batch().to(BF16)
        steps, output = [cast_steps(module) for module in model.modules()], model(x)
        check_advice(model, x, simulate=simulate)
        assert any(steps)
        assert steps == [cast_steps(module) for module in model.modules()]
        assert torch.equal(model(x), output)

    @pytest.mark.parametrize("seed", range(60))
    @pytest.mark.filterwarnings("ignore:.*nothing to optimise")
    def test_the_repeated_call_reaches_the_same_modules(self, seed):
        """Whichever parts of a random tree were optimised, and whichever part is then asked."""
        draw, shared = random.Random(seed), nn.SiLU()

        def tree(depth):
            if depth == 0:
                return draw.choice([shared, nn.Linear(1, 1), nn.LayerNorm(1), Normed()])
            children = [tree(draw.randrange(depth)) for _ in range(draw.randint(2, 3))]
            named = dict(zip(["a", "a[0]", "*"], children, strict=False))
            return draw.choice(
                [nn.Sequential, lambda *c: nn.ModuleList(c), lambda *_: Apply(None, **named)]
            )(*children)

        def reached(part, kind):
            """The places at or below a module that has this kind of step."""
            named = dict(part.named_modules(remove_duplicate=False))
            stepped = {m for m in named.values() if kind in map(type, steps_of(m))}
            leaves = [name for name, module in named.items() if not list(module.children())]
            return [name for name in leaves if any(named[up] in stepped for up in lineage(name))]

        model = tree(3)
        parts = [module for module in model.modules() if list(module.children())]
        for part in draw.choices(parts, k=2):
            named = list(part.named_modules())[1:]
            patterns = [
                draw.choice([name, type(m), f"*{name[-1]}"]) for name, m in draw.choices(named, k=2)
            ]
            amp.optimize(part, float32=patterns[0], functional=patterns[1])
        part = draw.choice([model, draw.choice(parts)])
        before = reached(part, Float32), reached(part, Functional)
        follow(optimize_call(part), part)
        assert (reached(part, Float32), reached(part, Functional)) == before


def test_without_advice_it_says_what_holds_the_memory():
    model, args = llama()
    report = amp.audit(model, args, dtype=BF16)
    assert report.advice is None
    by_type = {}
    for name, sizes in report.saved_bytes_by_module.items():
        assert report.module_types[name] == type(model.get_submodule(name)).__name__
        by_type.setdefault(report.module_types[name], {})[name] = sum(sizes.values())
    kind, sizes = max(by_type.items(), key=lambda item: sum(item[1].values()))
    _, first, *_ = str(report).partition("Activations made by")[2].splitlines()
    share = f"{sum(sizes.values()) / activations(report):.0%}"
    assert first.split()[:2] == [kind, str(len(sizes))]
    assert first.split()[-2:] == [share, max(sizes, key=sizes.get)]


def test_a_new_report_names_no_private_file():
    model = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid()).requires_grad_(False)
    report = amp.audit(model, torch.randn(8, 64, requires_grad=True), dtype=BF16)
    assert report.alternatives
    assert b"_debug" not in pickle.dumps(report)
    assert pickle.loads(pickle.dumps(report)) == report


def test_reports_from_0_1_0_open_and_print():
    stored = pickle.loads((Path(__file__).parent / "stored" / "reports.pkl").read_bytes())
    for report, text in stored:
        assert (report.advised_bytes, report.module_types) == (None, None)
        assert str(report).startswith(text)
        assert pickle.loads(pickle.dumps(report)) == report
    assert [bool(report.advice) for report, _ in stored] == [True, False]


def test_a_report_from_0_3_0_keeps_its_alternatives():
    report, text = pickle.loads(
        (Path(__file__).parent / "stored" / "alternatives.pkl").read_bytes()
    )
    assert report.alternatives[0].code == "modelkit.amp.cast(model, torch.bfloat16)"
    assert str(report) == text
