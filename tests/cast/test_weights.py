"""Which tensors are cast, which are kept, and that they stay so."""

import copy
import re

import accelerate
import diffusers
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from modelkit import module_dtype
from modelkit.amp import cast, restore
from tests.cast.models import add_lora, error, llama, t5, unet, wide_names
from tests.checkpoint.models import advised, assert_same, refused, snapshot
from tests.modules import setups
from tests.wrapping import WRAPPERS, data_parallel, fsdp1, fsdp2


def net():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model.scale = nn.Parameter(torch.randn(4))
    model.register_buffer("offset", torch.arange(4.0))
    model.register_buffer("freqs_cis", torch.randn(4, dtype=torch.complex64))
    return model


BUFFERS = {"offset", "1.running_mean", "1.running_var"}


def test_in_place_with_ties_identity_and_keys(half):
    model = net()
    model[3].weight = model[2].weight
    model[0].weight = nn.Parameter(model[2].weight.t())
    model[2].register_buffer("offset", model.offset)
    model(torch.randn(3, 4)).sum().backward()
    before, parameters = snapshot(model), list(model.parameters())
    assert cast(model, half) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model[0].weight.data_ptr() == model[3].weight.data_ptr()
    assert model[2].offset is model.offset
    assert model[2].weight.grad.dtype == half
    casts = {k for k, v in before.items() if v.is_floating_point()} - BUFFERS - {"2.offset"}
    assert_same(model.state_dict(), {k: v.to(half) if k in casts else v for k, v in before.items()})


@pytest.mark.parametrize(
    ("float32", "names"),
    [
        ("2", {"2.weight", "2.bias"}),
        (("scale", "offset"), {"scale", "offset"}),
        ("[02].w*", {"0.weight", "2.weight"}),
        (nn.BatchNorm1d, {"1.weight", "1.bias"}),
    ],
)
def test_what_float32_matches(float32, names, half):
    model = cast(data_parallel(net()), half, float32=float32).module
    assert wide_names(model) == BUFFERS | names
    assert module_dtype(model) == module_dtype(model, kind="storage") == half


CHANGES = [
    lambda model: model.half(),
    lambda model: model.to(torch.bfloat16),
    lambda model: model.to("cpu", torch.float16),
    lambda model: model.to(torch.ones(1).half()),
    lambda model: nn.Sequential(model).bfloat16(),
    lambda model: model[2].half(),
    lambda model: model.double().half(),
    lambda model: model.float().half(),
    lambda model: model.share_memory().half(),
    lambda model: cast(nn.Sequential(model), torch.bfloat16),
]


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_kept_stays_kept_bit_for_bit(change, half):
    model = net()
    model(torch.randn(3, 4)).sum().backward()
    names = [*BUFFERS, "freqs_cis", "2.weight", "2.bias"]
    before, grad = snapshot(model), model[2].weight.grad.clone()
    change(cast(model, half, float32="2"))
    assert_same({name: model.state_dict()[name] for name in names}, {n: before[n] for n in names})
    assert torch.equal(model[2].weight.grad, grad)
    assert model(torch.randn(3, 4, dtype=module_dtype(model))).isfinite().all()


def test_a_pipeline_cannot_round_it_either():
    model = cast(setups.unet(), torch.float16, float32="conv_out")
    before = model.conv_out.weight.clone()
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).to(torch.bfloat16)
    assert model.conv_in.weight.dtype == torch.bfloat16
    assert torch.equal(model.conv_out.weight, before)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_moves_still_work(device, dtype):
    model = cast(net(), torch.float16, float32="2").to(device, dtype)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert wide_names(model) == BUFFERS | {"2.weight", "2.bias"}


def test_restore_takes_all_off_and_leaves_the_weights(half):
    model = net()
    attributes = [set(vars(module)) for module in model.modules()]
    rounded = snapshot(cast(model, half, float32=("2", "scale")))
    assert [set(vars(module)) for module in restore(model).modules()] == attributes
    assert_same(model.state_dict(), rounded)
    assert not wide_names(model.half())
    with pytest.raises(ValueError, match=r"restore\(model\)\.float\(\)"):
        cast(model := cast(net(), half), torch.float32)
    assert restore(model).float()(torch.ones(2, 4)).dtype == torch.float32


def test_an_overflow_and_the_advice():
    model, x = net().eval(), torch.randn(3, 4)
    with torch.no_grad():
        model[2].weight[0, 0] = 1e6
        model.scale.copy_(torch.tensor([-1e5, 0, torch.inf, 0]))
    model.unbounded = nn.Parameter(torch.tensor([-torch.inf, 1]))
    expected, attributes = model(x), set(vars(model[1]))
    with refused(model, r"scale, 2\.weight would overflow in torch\.float16", ValueError) as caught:
        cast(model, torch.float16)
    assert set(vars(model[1])) == attributes
    cast(model, torch.float16, float32=advised(caught.value, "float32")[0])
    assert error(model(x.half()), expected) < 0.01


@pytest.mark.parametrize(
    ("options", "kind", "match"),
    [
        ({"float32": "scal"}, ValueError, "no module, parameter or buffer.*Did you mean 'scale'"),
        ({"float32": 3}, TypeError, "float32 takes"),
        ({"dtype": "float16"}, ValueError, "dtype must be"),
    ],
)
def test_bad_arguments(options, kind, match):
    with refused(model := net(), match, kind):
        cast(model, **{"dtype": torch.float16, **options})


@pytest.mark.parametrize(
    "wrap", [WRAPPERS["ddp"], fsdp1, fsdp2, lambda model: accelerate.cpu_offload(model, "cpu")]
)
def test_a_model_that_is_distributed_or_offloaded_and_the_advice(wrap, process_group):
    with pytest.raises(ValueError, match="Cast the model before it is"):
        cast(wrap(setups.net()), torch.bfloat16)
    model, x = setups.net(), torch.randn(2, setups.WIDTH)
    expected = model(x)
    assert error(wrap(cast(model, torch.bfloat16))(x.bfloat16()), expected) < 0.02


@pytest.mark.parametrize("round_it", [nn.Module.half, lambda model: model.bfloat16().float()])
def test_a_table_that_was_rounded_before(round_it):
    with pytest.warns(UserWarning, match=r"rotary_emb\.inv_freq.* its values are lost") as caught:
        cast(round_it(llama()), torch.bfloat16)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("build", [llama, t5, setups.wan], ids=lambda build: build.__name__)
def test_declarations_are_read_as_the_library_reads_them(build, half, tmp_path):
    build().save_pretrained(tmp_path)
    cls = type(build())
    keyword = "dtype" if isinstance(build(), transformers.PreTrainedModel) else "torch_dtype"
    ours = cast(cls.from_pretrained(tmp_path, **{keyword: torch.float32}), half)
    theirs = cls.from_pretrained(tmp_path, **{keyword: half})
    assert wide_names(ours) == wide_names(theirs)
    assert wide_names(ours) or (build is t5 and half == torch.bfloat16)


@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_a_declaration_of_the_users_own(attribute, half):
    layers = {name: nn.Linear(2, 2) for name in ("gate", "gate2", "out")}
    model, x = nn.Sequential(nn.Sequential()), torch.randn(3, 2)
    model[0]._modules.update(layers)
    setattr(model[0], attribute, ["gate"])
    expected = model(x)
    assert wide_names(cast(model, half)) == {"0.gate.weight", "0.gate.bias"}
    assert error(model(x.to(half)), expected) < 0.02


def test_trainable_lora_weights_survive_a_validation_step(half):
    model = add_lora(unet())
    lora = {name for name in wide_names(model) if "lora" in name}
    frozen = copy.deepcopy(model).requires_grad_(False)
    assert wide_names(cast(frozen, half)) == lora
    with torch.inference_mode():
        cast(model, half).to(half)
    assert wide_names(model) == lora
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before, optimizer = copy.deepcopy(trained), torch.optim.AdamW(trained, 1e-5)
    image, words = torch.randn(1, 4, 8, 8).to(half), torch.randn(1, 2, 16).to(half)
    model(image, 1, words).sample.float().square().sum().backward()
    optimizer.step()
    for new, old in zip(trained, before, strict=True):
        assert new.isfinite().all()
        assert (new != old).float().mean() > 0.9


@pytest.mark.parametrize(
    "name", ["torchao_torch.int8", "bnb8", "bnb4_torch.uint8", "quantize_dynamic"]
)
def test_quantised_weights_are_left_alone(name):
    setup = setups.SETUPS[name]
    model = nn.Sequential(setup.build(), setups.linear(setup.dtype))
    x = torch.randn(2, setups.WIDTH)
    expected, held = model(x.to(setup.dtype)), module_dtype(model[0], kind="storage")
    cast(model, torch.bfloat16)
    assert module_dtype(model[0], kind="storage") == held
    assert error(model(x.bfloat16()), expected) < 0.02


def test_meta_lazy_sparse_and_recurrent_modules(half):
    model = nn.ModuleList([nn.Linear(2, 2, device="meta"), nn.LazyLinear(2), nn.LSTM(2, 2)])
    model.register_buffer("graph", torch.eye(2).to_sparse())
    assert wide_names(cast(model, half)) == {"graph"}
    assert model[1](torch.ones(1, 3, dtype=half)).dtype == half


def test_it_needs_no_more_memory_than_the_largest_tensor():
    from torch.multiprocessing.reductions import StorageWeakRef

    class Meter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                note(result)
            peaks.append(sum(size for ref, size in live.items() if not ref.expired()))
            return result

    def note(tensor):
        live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    model, live, peaks = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))), {}, []
    for parameter in model.parameters():
        note(parameter)
    before = sum(live.values())
    with Meter():
        cast(model, torch.float16)
    assert before < max(peaks) <= before + model[0].weight.nbytes


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "mistral",
        "qwen2",
        "gemma2",
        "phi3",
        "gpt_neox",
        "gptj",
        "falcon",
        "olmo2",
        "modernbert",
        "whisper",
        "m2m_100",
        "qwen2_vl",
        "siglip",
        "dinov3_vit",
        "pixtral",
    ],
)
def test_tables_in_transformers_families(name):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    tables = {n for n, b in model.named_buffers() if re.search("freq|embed_positions", n)}
    size = sum(parameter.numel() for parameter in model.parameters())
    kept = wide_names(cast(model, torch.bfloat16))
    assert tables <= kept
    assert sum(p.numel() for n, p in model.named_parameters() if n in kept) <= size * 0.05


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("WanTransformer3DModel", "rope.freqs_cos"),
        ("SanaVideoTransformer3DModel", "rope.freqs_sin"),
        ("CogVideoXTransformer3DModel", "patch_embed.pos_embedding"),
        ("PixArtTransformer2DModel", "pos_embed.pos_embed"),
        ("Kandinsky5Transformer3DModel", "text_rope_embeddings.args"),
        ("UNetMotionModel", "mid_block.motion_modules.0.transformer_blocks.0.pos_embed.pe"),
    ],
)
def test_tables_in_diffusers_families(name, table):
    with torch.device("meta"):
        model = getattr(diffusers, name)()
    before = model.get_buffer(table).dtype
    assert cast(model, torch.bfloat16).half().get_buffer(table).dtype == before
    assert module_dtype(model) == torch.float16
