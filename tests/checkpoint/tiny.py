"""A small model of any type of transformers', with every option but the sizes at its default."""

import sys

import pytest
import transformers

SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_attention_heads num_key_value_heads num_heads n_head n_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_topk moe_k "
    "num_conv_pos_embedding_groups",
    1: "n_group topk_group first_k_dense_replace",
    # Over ten, so that the order of the experts' numbers is not that of their names.
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "rotary_dim",
    16: "hidden_size d_model n_embd dim embed_dim embedding_size projection_dim",
    24: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim hidden_dim intermediate_size_mlp shared_intermediate_size",
    32: "vocab_size decoder_vocab_size",
    64: "max_position_embeddings n_positions",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
SIZE_OF = {option: size for size, options in SIZES.items() for option in options.split()}


def small_options(config):
    options = {}
    for option, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[option] = type(value)(**small_options(value))
        elif option in SIZE_OF and type(value) is int:
            options[option] = SIZE_OF[option]
    return options


def tiny(name, **options):
    """The model of the class with this name."""
    if sys.version_info < (3, 11) and not hasattr(transformers, name):
        pytest.xfail("needs a newer transformers than Python 3.10 gets")
    cls = getattr(transformers, name)
    return cls(cls.config_class(**small_options(cls.config_class()) | options)).eval()
