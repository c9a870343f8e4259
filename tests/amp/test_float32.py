import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

import modelkit  # noqa: F401, for the advice
from modelkit import amp
from tests.amp.models import Block, Net, batch, kept, run
from tests.marks import mostly_slow, on_old_torch
from tests.wrapping import fsdp1, fsdp2


def dtypes(model, dtype=torch.bfloat16):
    """The output dtype of each leaf module."""
    seen = {}
    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, out, n=name: seen.update({n: out.dtype}))
    run(model, dtype=dtype)
    return seen


def wide(model):
    # Upsampling may follow its input, and the head's norms give float32 as stock ones do.
    anyway = "up.0", "head.0", "head.1", "head.3"
    found = dtypes(model).items()
    return [name for name, dtype in found if dtype == torch.float32 and name not in anyway]


FIRST, SECOND = ([f"blocks.{i}.{name}" for name in ("norm", "act", "conv")] for i in (0, 1))


@pytest.mark.parametrize(
    ("float32", "expected"),
    [
        ((), []),
        ("stem", ["stem"]),
        (["stem", "head.4"], ["stem", "head.4"]),
        ("blocks.0", FIRST),
        ("blocks.?.norm", [*FIRST[:2], *SECOND[:2]]),
        (nn.SiLU, [FIRST[1], SECOND[1]]),
        ((Block,), [*FIRST, *SECOND]),
        ({"blocks"}, [*FIRST, *SECOND]),
    ],
    ids=str,
)
def test_names_patterns_and_types(float32, expected):
    assert wide(amp.optimize(Net(), float32=float32)) == expected


def test_the_result_is_exactly_float32(half):
    model = amp.optimize(Net(), float32="head", recompute=True)
    x = torch.randn(4, 16).to(half)
    assert torch.equal(run(model.head, x, dtype=half), model.head(x.float()))
    whole = amp.optimize(Net(), float32=Net)
    assert torch.equal(run(whole, dtype=half), whole(batch()))


def test_it_cures_an_overflow():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    x = torch.randn(2, 4) * 1e6
    assert not run(model, x, dtype=torch.float16).isfinite().all()
    assert run(amp.optimize(model, float32="0"), x, dtype=torch.float16).isfinite().all()


def test_nested_and_keyword_inputs_are_widened_and_others_are_not_touched():
    class Probe(nn.Module):
        def forward(self, pair, log, *, module, call):
            log.append(torch.is_autocast_enabled("cpu"))
            return [tensor.dtype for tensor in (*pair, module["x"], call)]

    x, log = torch.ones(1), [torch.ones(1)]
    with torch.autocast("cpu"):
        found = amp.optimize(Probe(), float32="")(
            (x.half(), x.long()), log, module={"x": x.bfloat16()}, call=x.double()
        )
        assert torch.is_autocast_enabled("cpu")
    assert found == [torch.float32, torch.int64, torch.float32, torch.float64]
    assert log[1:] == [False]


def test_without_autocast_inputs_stay_as_they_are():
    assert amp.optimize(nn.SiLU(), float32="")(torch.ones(1).half()).dtype == torch.float16


def test_a_module_that_is_shared_with_the_rest_is_float32_only_inside():
    model = Net()
    model.blocks[1].act = model.blocks[0].act
    seen = []
    model.blocks[0].act.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    run(amp.optimize(model, float32="blocks.0"))
    assert seen == [torch.float32, torch.bfloat16]
    assert kept(amp.optimize(model, float32="blocks.1.act")) > kept(amp.optimize(model))


@pytest.mark.parametrize("name", ["stem", "module.stem"])
def test_names_with_or_without_wrappers(name):
    model = Net()
    amp.optimize(nn.DataParallel(model), float32=name)
    assert wide(model.cpu()) == ["stem"]


@pytest.mark.parametrize(
    ("float32", "error", "message"),
    [
        ("stme", ValueError, "'stme' matches no module of Net. Did you mean 'stem'"),
        (("stem", "conv"), ValueError, r"Did you mean '\*\.conv'"),
        ("xyz", ValueError, "'xyz' matches no module.*named_modules"),
        (nn.Conv3d, ValueError, "Conv3d matches no module.*named_modules"),
        (3, TypeError, "but got int"),
        (None, TypeError, "but got NoneType"),
        ([nn.ReLU()], TypeError, "but got ReLU"),
        (nn.Sequential(), TypeError, "but got Sequential"),
        (torch.Tensor, TypeError, "module classes"),
        ("head", ValueError, r"head is to run in float32, but has torch.float16 .*amp\.cast"),
    ],
    ids=str,
)
def test_a_bad_request_changes_nothing(float32, error, message):
    model = amp.optimize(Net(), float32="blocks.0")
    model.head[4].half()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(error, match=message):
        amp.optimize(model, float32=float32)
    assert [vars(module) for module in model.modules()] == before
    assert wide(model) == FIRST


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["plain", "autocast"])
def test_casting_to_half_afterwards(dtype):
    model = pickle.loads(pickle.dumps(amp.optimize(Net(), float32="blocks"))).bfloat16()
    with pytest.raises(ValueError, match="blocks is to run in float32") as late:
        run(model, batch().bfloat16(), dtype=dtype)
    with pytest.raises(ValueError, match="blocks is to run in float32") as early:
        amp.optimize(copy.deepcopy(model), float32="blocks")
    assert str(late.value) == str(early.value)
    eval(str(late.value).split("`")[1])
    assert run(model, batch().bfloat16()).isfinite().all()


def test_weights_that_a_module_reads_from_its_child():
    attention = amp.optimize(nn.MultiheadAttention(4, 1), float32=nn.MultiheadAttention)
    attention._modules = {"absent": None, **attention._modules}
    attention.out_proj.half()
    with pytest.raises(ValueError, match="MultiheadAttention is to run in float32"):
        run(attention, *[torch.ones(1, 4)] * 3)


@pytest.mark.usefixtures("process_group")
def test_a_policy_that_casts_the_weights():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    sharded = fsdp1(Net(), mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    for model in sharded, fsdp2(Net(), mp_policy=policy):
        with pytest.raises(ValueError, match=r"stem is to run in float32.*policy"):
            amp.optimize(model, float32="stem")
    model = Net()
    fsdp2(model.stem)
    assert wide(amp.optimize(fsdp2(model, mp_policy=policy), float32="stem")) == ["stem"]


def test_a_scripted_module_is_refused():
    model = Net()
    model.head = torch.jit.script(model.head)
    with pytest.raises(ValueError, match="head is scripted"):
        amp.optimize(model, float32="head")
    assert run(amp.optimize(model, recompute=True)).isfinite().all()


@pytest.mark.parametrize("alias_first", [False, True])
def test_a_member_of_a_list_that_has_a_second_name(alias_first):
    model, last = nn.Module(), nn.Sequential(nn.Linear(2, 2))
    if alias_first:
        model.last = last
    model.heads = nn.ModuleList([nn.Linear(2, 2), nn.ModuleDict({"deep": last})])
    model.last, model.other = last, nn.Linear(2, 2)
    amp.optimize(model, float32="heads")
    x = torch.randn(1, 2)
    for head in model.heads[0], model.last:
        assert torch.equal(run(head, x), head(x))
    assert run(model.other, x).dtype == torch.bfloat16


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(3.0))

    def forward(self, x, same, *, state):
        x[0].mul_(self.gain)
        state["cache"][0].add_(1)
        state["cache"].append(same + 0)
        del state["stale"]
        return state["untouched"] * 2


@pytest.mark.parametrize(
    "mode",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
    ],
)
@pytest.mark.parametrize("backend", mostly_slow([None, "eager", "aot_eager"], None, "eager"))
def test_writes_to_half_arguments_reach_the_caller(mode, backend, request):
    if backend and mode is torch.inference_mode:
        request.applymarker(on_old_torch(AssertionError))  # It writes the same values back.
    module = amp.optimize(Writes(), float32="")
    call = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    untouched = torch.ones(2, dtype=torch.bfloat16)
    with mode(), torch.autocast("cpu"):
        x, entry = torch.ones(2, 2).bfloat16(), torch.zeros(2).bfloat16()
        cache = [entry]
        state = {"cache": cache, "stale": 1, "untouched": untouched}
        assert call(x, x, state=state).dtype == torch.float32
    assert x.tolist() == cache[1].tolist() == [[3, 3], [1, 1]]
    assert entry.tolist() == [1, 1]
    assert list(state) == ["cache", "untouched"]
    assert (state["cache"] is cache, cache[0] is entry, state["untouched"] is untouched) == (
        1,
        1,
        1,
    )
    assert untouched._version == 0
    if mode is torch.enable_grad:
        assert torch.autograd.grad(x.sum(), module.gain)[0] == 2


def test_a_write_without_gradients_to_a_leaf():
    class Clamps(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                x.clamp_(max=1)
            return x * 2

    x = torch.full((2,), 5.0, dtype=torch.bfloat16, requires_grad=True)
    run(amp.optimize(Clamps(), float32=""), x).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 1], [2, 2])


def test_a_layer_that_attention_reads_without_calling_it():
    model, x = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 1)}), torch.randn(3, 4)
    expected = model.attention(x, x, x)[0]
    amp.optimize(model, float32="*.out_proj")
    assert torch.equal(run(model.attention, x, x, x)[0], expected)
