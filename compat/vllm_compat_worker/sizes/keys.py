"""The names that configs give to their sizes."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

LAYERS: tuple[str, ...] = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
LAYERS += ("encoder_layers", "decoder_layers", "num_decoder_layers")
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim")
HEADS: tuple[str, ...] = ("num_attention_heads", "n_head", "n_heads", "num_heads")
HEADS += ("encoder_attention_heads", "decoder_attention_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
HEAD_SIZE = ("head_dim", "kv_channels")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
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
