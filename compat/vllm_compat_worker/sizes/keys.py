"""The names that configs give to their sizes."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

LAYERS: tuple[str, ...] = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
LAYERS += ("encoder_layers", "decoder_layers", "num_decoder_layers")
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim")
HEADS: tuple[str, ...] = ("num_attention_heads", "n_head", "n_heads", "num_heads")
HEADS += ("encoder_attention_heads", "decoder_attention_heads")
KV_HEADS: tuple[str, ...] = ("num_key_value_heads", "num_kv_heads", "n_head_kv")
KV_HEADS += ("multi_query_group_num", "num_attention_groups")
# The heads of some layers, which keep their proportion to the others'.
OTHER_HEADS = ("swa_num_attention_heads", "num_sliding_attention_heads")
OTHER_KV_HEADS = ("swa_num_key_value_heads", "num_global_key_value_heads")
# Further names for the width, where they have its value.
SAME_AS_WIDTH: tuple[str, ...] = ("word_embed_proj_dim", "embedding_size", "pooler_hidden_size")
SAME_AS_WIDTH += ("block_dim", "conv_dim", "conv_dim_out", "ple_embed_dim")
SAME_AS_WIDTH += ("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels")
SAME_AS_WIDTH += ("depthwise_seperable_out_channel",)
HEAD_SIZE = ("head_dim", "kv_channels")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN: tuple[str, ...] = ("num_experts_per_tok", "num_experts_per_token", "moe_k")
EXPERTS_PER_TOKEN += ("experts_per_token", "moe_topk", "moe_top_k", "top_k_experts")
INNER_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "ffn_dim",
    "ffn_hidden_size",
    "hidden_dim",
    "n_inner",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "dense_intermediate_size",
    "first_dense_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "moe_hidden_size",
    "expert_hidden_dim",
    "expert_ffn_hidden_size",
    "routed_expert_hidden_size",
    "share_expert_dim",
    "share_expert_dims",
    "block_ff_dim",
    "d_ff",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
)


def sizes_of(config: Config, names: tuple[str, ...]) -> dict[str, int]:
    return {
        name: config[name] for name in names if type(config.get(name)) is int and config[name] > 0
    }


def first_size(config: Config, names: tuple[str, ...]) -> int:
    return next(iter(sizes_of(config, names).values()), 0)
