import copy
import functools
import pickle

import pytest
import torch
from accelerate import cpu_offload
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import (
    AutoencoderKlMaisi,
    MaisiGroupNorm3D,
)
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.data import MetaTensor
from monai.networks.blocks import CrossAttentionBlock, SABlock
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from monai.networks.nets.swin_unetr import WindowAttention
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from modelkit import amp
from modelkit.adapters.monai import optimize
from tests import workloads
from tests.amp.architectures import MONAI, Called, image
from tests.amp.models import gradients, kept, run
from tests.marks import mostly_slow
from tests.precision import distance, errors, outputs_of, simulated_peak, wake
from tests.replicas import run_replicated
from tests.workloads import noised

pytestmark = pytest.mark.usefixtures("as_on_cuda")
lean = functools.partial(optimize, recompute=True)

MAISI = {"num_channels": (8, 16), "attention_levels": (False, True), "norm_num_groups": 4}
MAISI |= {"num_res_blocks": (1, 1)}
NETWORKS = {
    **MONAI,
    "DiffusionModelUNetMaisi": lambda: (
        Called(
            DiffusionModelUNetMaisi(3, 1, 1, include_spacing_input=True, **MAISI), "spacing_tensor"
        ),
        (*noised(2, 1, 8, 8, 8), torch.randn(2, 3)),
    ),
    "ControlNetMaisi": lambda: (
        ControlNetMaisi(3, 1, conditioning_embedding_num_channels=(8,), **MAISI),
        (*noised(2, 1, 8, 8, 8), *image(1, 8, 8, 8)),
    ),
    "AutoencoderKlMaisi": lambda: (
        AutoencoderKlMaisi(3, 1, 1, num_splits=1, **MAISI).decoder,
        image(3, 4, 4, 4),
    ),
}
DENOISERS = [name for name in NETWORKS if "Diffusion" in name or "ControlNet" in name]


class TestNetworks:
    @pytest.mark.parametrize("name", mostly_slow(NETWORKS, "AutoencoderKlMaisi", "ViT"))
    def test_error_is_close_to_stock_autocasts(self, name, half):
        # UNETR's gradient error varies twofold between draws, for stock autocast too.
        draws = [NETWORKS[name]() for _ in range(4 if name == "UNETR" else 1)]
        stock = sum(torch.tensor(errors(wake(model), args, half)) for model, args in draws)
        ours = sum(torch.tensor(errors(model, args, half, lean)) for model, args in draws)
        assert ours[0] < 1.5 * stock[0]
        assert ours[1] < 1.5 * stock[1]

    @pytest.mark.parametrize("name", mostly_slow(DENOISERS, "DiffusionModelUNet, conditioned"))
    def test_nothing_changes_without_autocast_or_after_restore(self, name):
        model, args = NETWORKS[name]()
        prepare = functools.partial(lean, upcast_embeddings=True, upcast_attention=True)
        assert errors(wake(model), args, torch.float32, prepare) == [0, 0]
        before = pickle.dumps(list(model.state_dict())), [list(vars(m)) for m in model.modules()]
        size = kept(model, *args)
        assert kept(prepare(model), *args) < size
        amp.restore(model)
        assert before == (
            pickle.dumps(list(model.state_dict())),
            [list(vars(m)) for m in model.modules()],
        )

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "workload", [workloads.monai_3d, workloads.monai_2d, workloads.segresnet]
    )
    def test_memory_targets(self, workload):
        stock = simulated_peak(workload, amp.restore)
        for prepare, target in zip((optimize, lean), workloads.TARGETS[workload], strict=True):
            assert simulated_peak(workload, prepare) < target * stock

    @pytest.mark.slow
    @pytest.mark.parametrize("workload", [workloads.dynunet, workloads.monai_unet])
    def test_memory_targets_where_only_recompute_helps(self, workload):
        with pytest.warns(UserWarning, match=r"adapters\.monai\.optimize\(model, recompute=True"):
            stock = simulated_peak(workload, optimize)
        assert simulated_peak(workload, lean) < workloads.TARGETS[workload][1] * stock

    def test_maisis_own_norm_and_upsampling(self):
        model, args = NETWORKS["AutoencoderKlMaisi"]()
        core = kept(amp.optimize(model), *args, of=torch.float32)
        assert kept(optimize(model), *args, of=torch.float32) < core / 50
        with pytest.raises(ValueError, match="Expected a 5D tensor"):
            run(model.blocks[-2], torch.ones(1, 8, 2, 2))

    def test_the_core_names_the_adapter_for_a_norm_that_calls_no_function_of_torchs(self):
        norm, x = MaisiGroupNorm3D(2, 4), torch.randn(2, 4, 8, 8, 8).bfloat16().requires_grad_()
        with pytest.warns(UserWarning, match=r"Call modelkit\.adapters\.monai\.optimize\(model\)"):
            size = kept(amp.optimize(norm), x)
        assert kept(optimize(norm), x) < size / 2

    @pytest.mark.slow
    def test_copies_replicas_meta_tensors_and_compile(self, replica_device):
        model, args = NETWORKS["DiffusionModelUNet, conditioned"]()
        lean(wake(model), upcast_embeddings=True).to(replica_device)
        args = [arg.to(replica_device) for arg in args]
        with torch.autocast(replica_device.type, torch.float16):
            expected = model(*args)
            assert torch.equal(pickle.loads(pickle.dumps(model))(*args), expected)
            tagged = model(MetaTensor(args[0], meta={"patient": 7}), *args[1:])
            replicated = run_replicated(model, *args, device=replica_device)
            compiled = torch.compile(model, fullgraph=True, backend="eager")(*args)
        assert tagged.meta["patient"] == 7
        slope = gradients(model, expected)
        for output in tagged, replicated, compiled:
            assert distance(output, expected) < 5e-3
            assert distance(gradients(model, output), slope) < 0.02

    def test_bad_arguments(self):
        with pytest.raises(TypeError, match="upcast_attention must be True or False"):
            optimize(SABlock(8, 1), upcast_attention=torch.float32)
        with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
            optimize(None)
        with pytest.raises(ValueError, match="LayerNorm has no SABlock"):
            optimize(nn.LayerNorm(2), upcast_attention=True)
        with pytest.raises(ValueError, match="SABlock has no time_embed"):
            optimize(SABlock(8, 1), upcast_embeddings=True)


TOKENS = 64
MASK = (torch.arange(TOKENS) % 3 > torch.tensor([[0], [1]])).float()
POSITIONS = {"rel_pos_embedding": "decomposed", "input_size": (8, 8)}
CAUSAL = {"causal": True, "sequence_length": TOKENS + 5}
# Options, the second argument, and whether the fused kernel computes the same thing.
CASES = {
    "self": (SABlock, {}, None, True),
    "split, no fc": (SABlock, {"use_combined_linear": False, "include_fc": False}, None, True),
    "dropout in eval": (SABlock, {"dropout_rate": 0.5}, None, True),
    "float mask": (SABlock, {}, MASK, True),
    "integer mask": (SABlock, {}, MASK.long() * 2, True),
    "causal": (SABlock, CAUSAL, None, True),
    "save_attn": (SABlock, {"save_attn": True}, MASK, False),
    "positions": (SABlock, POSITIONS | CAUSAL, None, False),
    "flash": (SABlock, {"use_flash_attention": True}, MASK[:, None, None], True),
    "causal flash": (SABlock, {"use_flash_attention": True, **CAUSAL}, None, True),
    "cross": (CrossAttentionBlock, {"dropout_rate": 0.5}, torch.randn(2, 50, 16), True),
    "cross, no context": (CrossAttentionBlock, {}, None, True),
    "cross, causal": (CrossAttentionBlock, CAUSAL, torch.randn(2, 50, 16), True),
    "cross, save_attn": (CrossAttentionBlock, {"save_attn": True}, torch.randn(2, 50, 16), False),
    "cross, positions": (CrossAttentionBlock, POSITIONS, None, False),
    "cross, flash": (CrossAttentionBlock, {"use_flash_attention": True}, None, True),
}


class TestAttention:
    @pytest.mark.parametrize("name", CASES)
    @pytest.mark.parametrize("upcast", [False, True])
    def test_it_computes_the_same_and_is_fused_where_it_can_be(self, name, upcast):
        cls, options, second, is_fused = CASES[name]
        stock = wake(cls(16, 4, **options)).eval()
        block = optimize(copy.deepcopy(stock), upcast_attention=upcast)
        x = torch.randn(2, TOKENS, 16) * 2
        output, expected = run(block, x, second, dtype=torch.float16), stock(x, second)
        assert output.dtype == torch.float16
        assert distance(output, expected) < 3e-3
        assert distance(gradients(block, output), gradients(stock, expected)) < 0.01
        weights = 2 * 4 * TOKENS * TOKENS * 2
        assert (kept(block, x, second) < weights * (1 + upcast)) == is_fused
        if stock.save_attn:
            assert distance(block.att_mat, stock.att_mat) < 0.02

    def test_monais_own_fused_path_is_not_the_same(self):
        x = torch.randn(2, TOKENS, 16)
        for options, mask in ({"dropout_rate": 0.5}, None), ({}, MASK[:1]):
            block = SABlock(16, 4, **options).eval()
            expected, block.use_flash_attention = block(x, mask), True
            assert distance(block(x, mask), expected) > 0.05

    def test_dropout_acts_in_training(self):
        block = SABlock(16, 4, dropout_rate=0.5)
        block.drop_output.p = 0
        x = torch.randn(1, TOKENS, 16).expand(200, -1, -1)
        stock, ours = run(block, x).float(), run(optimize(block), x).float()
        assert ours.std(0).mean().item() == pytest.approx(stock.std(0).mean().item(), rel=0.05)
        assert distance(ours.mean(0), stock.mean(0)) < 0.1

    def test_a_hook_on_the_attention_weights_still_sees_them(self):
        block, shapes = optimize(SABlock(16, 4)), []
        block.drop_weights.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
        run(block, torch.randn(2, TOKENS, 16))
        assert shapes == [(2, 4, TOKENS, TOKENS)]

    def test_monais_errors_stay(self):
        block = optimize(SABlock(16, 4, **CAUSAL), upcast_attention=True)
        with pytest.raises(ValueError, match="Causal attention does not support"):
            run(block, torch.randn(2, TOKENS, 16), MASK)

    @pytest.mark.parametrize("cls", [SABlock, CrossAttentionBlock])
    @pytest.mark.parametrize("path", ["plain", "use_flash_attention", "save_attn"])
    @pytest.mark.parametrize("how", ["attention_dtype", "upcast_attention"])
    def test_float32_attention_is_float32(self, cls, path, how, monkeypatch):
        options = {} if path == "plain" else {path: True}
        block = cls(64, 1, attention_dtype=torch.float32, **options)
        x = torch.randn(1, 16, 64) * 300
        if path != "use_flash_attention":
            assert not run(block, x, dtype=torch.float16).isfinite().all()
        expected = block(x)
        if how == "upcast_attention":
            block.attention_dtype = None
        optimize(block, upcast_attention=how == "upcast_attention")

        # A half kernel would not overflow here either, so look at what it is given.
        def spy(q, k, v, *args, **kwargs):
            seen.append((q.dtype, v.dtype, torch.is_autocast_enabled("cpu")))
            return fused(q, k, v, *args, **kwargs)

        seen, fused = [], torch.nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
        assert distance(run(block, x, dtype=torch.float16), expected) < 2e-3
        assert seen == ([] if path == "save_attn" else [(torch.float32, torch.float32, False)])
        assert distance(block.half()(x.half()), expected) < 2e-3

    def test_half_relative_positions_with_float32_attention(self):
        block = wake(SABlock(16, 4, **POSITIONS))
        x = torch.randn(2, TOKENS, 16)
        expected = block(x)
        output = run(optimize(block.half(), upcast_attention=True), x, dtype=torch.float16)
        assert distance(output, expected) < 3e-3

    def test_a_forward_of_its_own_is_kept_and_named(self):
        class Silent(SABlock):
            def forward(self, x):
                return x * 0

        blocks = nn.ModuleList([Silent(8, 1), SABlock(8, 1), nn.LayerNorm(8)])
        cpu_offload(blocks[1], torch.device("cpu"))
        with pytest.raises(ValueError, match=r"cannot change 0, .* add '0' to float32="):
            optimize(blocks, upcast_attention=True)
        optimize(blocks, upcast_attention=True, float32="0")
        assert run(blocks[0], torch.ones(1, 2, 8).bfloat16()).dtype == torch.float32
        assert not run(blocks[0], torch.ones(1, 2, 8)).any()
        x = torch.randn(1, 16, 8) * 1000
        assert run(blocks[1], x, dtype=torch.float16).isfinite().all()
        assert not run(amp.restore(blocks[1]), x, dtype=torch.float16).isfinite().all()


def find(model, name):
    return [module for path, module in model.named_modules() if path.endswith(name)]


def record(modules):
    seen = []
    for module in modules:
        module.register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    return seen


class TestEmbeddings:
    @pytest.mark.parametrize("name", mostly_slow(DENOISERS, "DiffusionModelUNet, conditioned"))
    def test_float32_from_start_to_finish(self, name, half):
        model, args = NETWORKS[name]()
        embedded = record(find(wake(model), "time_embed"))
        projected = record(find(model, "time_emb_proj")[:1])
        model(*args)
        args = args[0].to(half), *args[1:]
        run(model, *args, dtype=half)
        normed = record(find(model, "norm2"))
        output = run(optimize(model, upcast_embeddings=True), *args, dtype=half)
        exact, stock, ours = embedded
        assert not torch.equal(stock[0].float(), exact[0])
        assert torch.equal(ours[1], exact[1])
        # MAISI appends an embedding of the spacing, which runs under autocast.
        assert torch.equal(projected[2][1], projected[0][1].to(half)) or "UNetMaisi" in name
        assert {pair[0].dtype for pair in normed} == {outputs_of(output)[0].dtype} == {half}

    def test_half_time_embed_is_refused(self):
        model, args = NETWORKS["DiffusionModelUNet 2D"]()
        with pytest.raises(ValueError, match=r"^time_embed is to run in float32"):
            optimize(copy.deepcopy(model).half(), upcast_embeddings=True)
        with pytest.raises(ValueError, match=r"^time_embed is to run in float32"):
            run(optimize(model, upcast_embeddings=True).half(), *args)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["plain", "autocast"])
    @pytest.mark.parametrize("wide", ["time_embed", ("time_embed", "time_emb_proj")], ids=str)
    def test_a_half_model_with_a_float32_embedding(self, dtype, wide):
        model, (x, steps) = NETWORKS["DiffusionModelUNet 2D"]()
        expected = wake(model)(x, steps)
        for module in find(model.half(), wide):
            module.float()
        optimize(model, upcast_embeddings=True)
        output = run(lambda x: model(x=x, timesteps=steps), x.half(), dtype=dtype)
        assert output.dtype == torch.float16
        assert distance(output, expected) < 0.01

    def test_a_users_network_from_the_same_blocks(self, half):
        class Own(nn.Module):
            def __init__(self):
                super().__init__()
                self.time_embed = nn.Linear(1, 8)
                self.block = DiffusionUNetResnetBlock(2, 4, 8, norm_num_groups=2)

            def forward(self, x, steps):
                return self.block(x, self.time_embed(steps[:, None].float()))

        model = optimize(wake(Own()), upcast_embeddings=True)
        embedded, normed = record([model.time_embed]), record([model.block.norm2])
        x, steps = noised(2, 4, 8, 8)
        assert run(model, x.to(half), steps, dtype=half).dtype == half
        assert (embedded[0][1].dtype, normed[0][0].dtype) == (torch.float32, half)


@pytest.mark.parametrize("name", ["SABlock", "CrossAttentionBlock", "WindowAttention"])
def test_a_gradient_penalty_with_torchs_plain_attention(name):
    """Fused attention has no second derivative. This follows docs/monai.md."""

    def penalty_slopes(dtype):
        with sdpa_kernel(SDPBackend.MATH):
            score = run(block, x, *mask, dtype=dtype).float().square().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    block = {"SABlock": SABlock, "CrossAttentionBlock": CrossAttentionBlock}.get(name)
    block, mask = (block(16, 2), []) if block else (WindowAttention(16, 2, (2, 4)), [None])
    if mask:
        # Otherwise a CPU would not fuse it.
        block.relative_position_bias_table.requires_grad_(False)
    x = torch.randn(2, 8, 16, requires_grad=True)
    weight = next(w for w in block.parameters() if w.requires_grad and w.dim() == 2)
    expected = penalty_slopes(torch.float32)
    optimize(block, recompute=True)
    assert distance(penalty_slopes(torch.float16), expected) < 0.01
