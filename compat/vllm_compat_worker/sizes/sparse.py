"""Fit sparse attention to a smaller model, and to short prompts."""

from __future__ import annotations

from ..machine import card_here
from .keys import HEADS, KV_HEADS, WIDTH, Config, first_size, sizes_of

# Fewer than most prompts have, so that the choice matters.
PICKED_TOKENS = 8
PICKED_GROUPS = 4
# A token scores zero if no head likes it, and then it ties with others. This makes that rare.
INDEX_HEADS = 32
MAX_RANK = 128
# Where whole blocks are picked: beside the nearest ones, and how much shorter each becomes.
PICKED_BLOCKS = 2
BLOCK_DIVISOR = 16
# transformers' names for these sizes, and those under "sparse_attention_config", which prevail.
BLOCK_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
}


def fit(full: Config, small: Config) -> Config:
    if sizes_of(full, ("index_topk_blocks",)):
        return _smaller_blocks(full, small)
    if not sizes_of(full, ("index_topk",)) or sizes_of(full, ("index_kpool",)):
        return {}
    is_narrow = first_size(small, WIDTH) < first_size(full, WIDTH)
    # A GPU's kernels take few sizes, and score in FP8, which changes a close choice.
    return {**(_narrower(full) if is_narrow else {}), **({} if card_here() else _choosier(full))}


def _choosier(config: Config) -> Config:
    is_compressed = config.keys() & {"compress_rates", "compress_ratios"}
    limit = PICKED_GROUPS if is_compressed else PICKED_TOKENS
    return {
        "index_topk": min(config["index_topk"], limit),
        **dict.fromkeys(sizes_of(config, ("index_n_heads",)), INDEX_HEADS),
    }


def _narrower(config: Config) -> Config:
    ranks = sizes_of(config, ("q_lora_rank", "o_lora_rank"))
    changes = {key: min(rank, MAX_RANK) for key, rank in ranks.items()}
    if first_size(config, ("o_groups",)) > 1:  # The output is projected by groups of heads.
        changes.update(dict.fromkeys(sizes_of(config, HEADS), 4), o_groups=2)
    return changes


def _smaller_blocks(full: Config, small: Config) -> Config:
    changes: Config = {}
    if full.get("index_n_heads") == first_size(full, KV_HEADS):  # Each key head picks for itself.
        changes["index_n_heads"] = first_size(small, KV_HEADS)
    block, nearest = full.get("index_block_size", 0), full.get("index_local_blocks", 0)
    if block > BLOCK_DIVISOR and not card_here():
        changes["index_block_size"] = block // BLOCK_DIVISOR
        changes["index_topk_blocks"] = min(full["index_topk_blocks"], nearest + PICKED_BLOCKS)
    if nested := small.get("sparse_attention_config"):
        sizes = {BLOCK_KEYS[key]: size for key, size in changes.items()}
        changes["sparse_attention_config"] = {**nested, **sizes}
    return changes
