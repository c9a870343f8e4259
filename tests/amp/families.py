"""Small models of transformers, timm and torchvision: name -> a function that builds one."""

import timm
import torchvision
import transformers

from tests.amp.architectures import Called, image, tokens

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
PAIR = {"vocab_size": 50, "d_model": 32, "pad_token_id": 1, "decoder_start_token_id": 2}
for side in "encoder", "decoder":
    PAIR |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
OPT = TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}
VISION = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
VISION |= {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
SWIN |= {"window_size": 4}
SPEECH = TEXT | {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
STAGES = {"image_size": 32, "hidden_sizes": [16, 32], "depths": [2, 2]}


def family(kind, options):
    def build():
        config = transformers.AutoConfig.for_model(kind, **options)
        model = transformers.AutoModel.from_config(config).eval()
        if config.is_encoder_decoder:
            return Called(model, "decoder_input_ids", pick=0), tokens() + tokens()
        if "conv_dim" in options:
            return Called(model, pick=0), image(800)
        return Called(model, pick=0), image(3, 32, 32) if "image_size" in options else tokens()

    return build


_TEXT_KINDS = (
    *("bert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "openai-gpt", "xlm-roberta"),
    *(
        "roformer",
        "convbert",
        "megatron-bert",
        "ernie",
        "bloom",
        "gpt2",
        "gpt_neox",
        "falcon",
        "phi",
    ),
)
TRANSFORMERS = {
    **{kind: family(kind, TEXT) for kind in _TEXT_KINDS},
    **{kind: family(kind, PAIR) for kind in ("bart", "mbart", "pegasus")},
    **{kind: family(kind, VISION) for kind in ("vit", "beit", "dinov2", "clip_vision_model")},
    **{kind: family(kind, SWIN) for kind in ("swin", "swinv2")},
    **{kind: family(kind, SPEECH) for kind in ("wav2vec2", "hubert")},
    "convnext": family("convnext", STAGES | {"num_stages": 2}),
    "poolformer": family("poolformer", STAGES | {"num_encoder_blocks": 2}),
    "modernbert": family("modernbert", TEXT | {"cls_token_id": 0, "sep_token_id": 2}),
    "distilbert": family("distilbert", {"vocab_size": 50, "dim": 32, "n_heads": 2, "n_layers": 4}),
    "xlm": family("xlm", {"vocab_size": 50, "emb_dim": 32, "n_layers": 4, "n_heads": 2}),
    "opt": family("opt", OPT),
    "opt, post-norm": family("opt", OPT | {"do_layer_norm_before": False}),
}


def from_timm(name, size=64, **options):
    return lambda: (timm.create_model(name, **options), image(3, size, size))


def from_torchvision(name, size=64):
    return lambda: (torchvision.models.get_model(name), image(3, size, size))


def torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 4, 2, 32, 64), image(3, 32, 32)


def torchvision_swin_v2():
    """swin_v2_t, with windows that need no padding. That would be NaN under stock float16 too."""
    swin = torchvision.models.swin_transformer
    parts = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    model = swin.SwinTransformer([4, 4], 24, [2, 2, 6, 2], [3, 6, 12, 24], [2, 2], **parts)
    return model, image(3, 64, 64)


VISION_FAMILIES = {
    **{
        name: from_timm(name)
        for name in (
            *("test_efficientnet", "test_efficientnet_gn", "test_efficientnet_ln", "test_convnext"),
            *("test_byobnet", "test_mambaout", "mobilenetv3_small_050", "regnetx_002"),
            *("convnextv2_atto", "pvt_v2_b2", "poolformer_s12", "edgenext_xx_small"),
            *("mobilevitv2_050", "xcit_nano_12_p16_224"),
        )
    },
    "test_vit": from_timm("test_vit", img_size=64),
    "vit_base_patch32_clip_224": from_timm("vit_base_patch32_clip_224", img_size=64, embed_dim=48),
    "gmlp_ti16_224": from_timm("gmlp_ti16_224", img_size=64),
    "swin_tiny_patch4_window7_224": from_timm(
        "swin_tiny_patch4_window7_224", img_size=64, embed_dim=24
    ),
    **{
        f"torchvision's {name}": from_torchvision(name)
        for name in ("convnext_tiny", "resnet18", "mobilenet_v3_small")
    },
    "torchvision's ViT": torchvision_vit,
    "torchvision's SwinV2": torchvision_swin_v2,
}
